"""Composite operations in terms of primitive ones. They stay whole until `passes.decompose`."""
