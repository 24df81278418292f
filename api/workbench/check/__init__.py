"""`symstep.check`: find the equation that gives NaN or loses digits."""
