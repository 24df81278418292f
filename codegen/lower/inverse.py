"""Solve a view for the training weight, so that training can go on from a view that was edited."""

from functools import lru_cache

from sympy import Basic, Expr

from symstep.rules.language import Trace


@lru_cache
def training_weight(trace: Trace, view: str) -> Expr | None:
    """An expression in which `w` stands for the view's value. None unless that is linear in `w`."""
    w, stored = trace.weight, {variable.final for variable in trace.state}
    inlined: dict[Basic, Basic] = {}
    for a in trace.assignments:
        if a.symbol not in stored and a.value.free_symbols & {w, *inlined}:
            inlined[a.symbol] = a.value.xreplace(inlined)
    line = trace.views[view].value.xreplace(inlined).as_poly(w)
    if line is None or line.degree() != 1:
        return None
    slope, offset = line.all_coeffs()
    return (w - offset) / slope
