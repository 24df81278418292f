"""The Numba back end at run time: compile and launch."""
