"""Proofs about a rule, which decide how it may be stored and stepped."""
