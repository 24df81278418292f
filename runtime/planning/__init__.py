"""Launch plans: building one, and noticing when it no longer fits the optimizer."""
