"""The compiler's passes. Each returns a new graph, and `compiler.py` lists them in order."""
