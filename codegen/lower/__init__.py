"""Lowering: from a traced rule's SymPy equations to the IR."""
