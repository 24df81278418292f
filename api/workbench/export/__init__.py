"""`symstep.export`: write a rule as one file."""
