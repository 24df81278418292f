"""Tools for the author of a rule: see, check, compare and publish it."""
