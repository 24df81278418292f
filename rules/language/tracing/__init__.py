"""Run a rule's function on symbols, and record what it writes."""
