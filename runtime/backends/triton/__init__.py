"""The Triton back end at run time: compile and launch."""
