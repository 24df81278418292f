"""The back ends at run time, one to a folder. Each launches a program's kernels over a batch."""
