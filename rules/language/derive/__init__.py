"""Make a rule from another."""
