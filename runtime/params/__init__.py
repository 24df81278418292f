"""Parameters: check them, and bind each to a variant of its rule."""
