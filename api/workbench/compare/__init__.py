"""`symstep.compare`: run rules side by side."""
