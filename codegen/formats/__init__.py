"""Storage formats, one to a module."""
