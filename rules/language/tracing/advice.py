"""What to write instead, for the spellings that a rule may not use."""

import re

from .limits import TOO_DEEP

BRANCHES = (
    "Use `where(condition, a, b)` to choose by value, `&`, `|` and `~` to combine conditions, "
    "`sympy.Max` and `sympy.Min` for extremes, or `if nonzero(x):` for a hyperparameter."
)
LOGIC = (
    "`&`, `|`, `^` and `~` combine conditions, each in its own brackets: `(a > 0) & (b > 0)`. "
    "A power is `**`, and a remainder `%`."
)
NOT_TENSORS = (
    "Values in a rule are SymPy expressions, not tensors: use SymPy's functions and symstep's "
    "`where`, `total`, `mean`, `norm`, `amax`, `size` and matrix functions, or `call`."
)
SUBSCRIPTS = (
    "Read a size from `w.shape` or declare it as `option(8)`. To pick by value, use `where`, or "
    "`gather` and `scatter`."
)

_ATTRIBUTES = {
    "ndim|dim|shape": "Ask the weight itself: `w.ndim`, `w.shape`.",
    "H|mH|t|transpose|adjoint": "Use `x.T`, or `symstep.permute`.",
    "sum": "Use `symstep.total(x)`.",
    "a?max|a?min": "Use `symstep.amax(x)` and `amin(x)`, or `sympy.Max(a, b)` and `Min(a, b)`.",
    "mean|norm|numel|size|matmul|reshape|isfinite|trace|diag|triu|permute|topk|gather|scatter"
    "|quantile|matrix_power|qr|svd": "Use the function `symstep.{name}`.",
    "clamp.*|clip": "Use `sympy.Min(sympy.Max(x, low), high)`.",
    "round": "Use `sympy.floor(x + 0.5)`.",
    "name": "A rule is not told which parameter it steps. Give a group its own rule or option.",
    "is_.*": f"Its value is not known while tracing. {BRANCHES}",
}
_SYMPTOMS = {
    "'Descent'": "`descend` keeps two parts: use its `.update` and `.decay`.",
    "'State'": "State is read and assigned as `s.x`, and started with `s.init(x=...)`.",
    r"operand type\(s\) for @": "`@` takes two arrays of numbers. A number scales one with `*`.",
    r"operand type(\(s\))? for ([&|^]|<<|>>|unary ~)": LOGIC,
    "not subscriptable|item assignment": "To pick or change elements, use `where` or `scatter`.",
    "not iterable|has no len": "Use `total`, `amax` and `amin` to reduce, and `size` for a length.",
    "[Cc]annot round|n't round": _ATTRIBUTES["round"],
    "operand.*(Than|Equality|Unequality|And|Or|Not|Xor)'|Relational cannot": (
        "A condition is not a number: use `where(condition, 1, 0)`."
    ),
}


def for_attribute(name: str) -> str:
    found = (advice for names, advice in _ATTRIBUTES.items() if re.fullmatch(names, name))
    return next(found, NOT_TENSORS).format(name=name)


def for_exception(error: Exception) -> str:
    """The message for an exception that a rule's code raised."""
    if isinstance(error, RecursionError):
        return f"a function calls itself without end, or {TOO_DEEP}"
    text = str(error)
    if "truth value of Relational" in text:
        return f"Python's `if`, `and`, `or`, `max` and `min` need a known value. {BRANCHES}"
    if "Cannot convert" in text or "as an integer" in text or "indices must be" in text:
        return (
            "a symbolic value was passed where Python needs a plain number. Use SymPy's functions "
            "(`sympy.sqrt`, not `math.sqrt`), and declare a loop count as `option(5)`."
        )
    for symptom, advice in _SYMPTOMS.items():
        if re.search(symptom, text):
            return f"{text}. {advice}"
    advice = f" {NOT_TENSORS}" if isinstance(error, TypeError | AttributeError) else ""
    return f"{type(error).__name__}: {text.rstrip('.')}.{advice}"
