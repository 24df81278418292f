"""Typeset a rule in LaTeX."""
