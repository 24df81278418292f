"""Typeset a rule."""
