"""Write a rule as one file that needs only torch, or only torch and Triton."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache, partial
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2

from symstep.codegen.compiler import require_choice
from symstep.codegen.emit.naming import Namespace, identifier
from symstep.rules.language import Rule, Trace
from symstep.rules.language.rule import require_rule
from symstep.workbench.settings import read_shapes

from . import excerpts
from .callees import Callees
from .constructor import Constructor
from .equations import Equations
from .kernels import Kernels
from .literals import quoted
from .variants import Explorer
from .verification import verify
from .whole_tensor import RESERVED, parameter_names

BACKENDS = ("torch", "triton")
DTYPES = ("float32", "float64", "bfloat16", "float16")
USUAL_RANKS = range(6)

_IMPORTS = """
import math
from contextlib import contextmanager
from copy import deepcopy
from typing import NamedTuple
import torch
import triton
import triton.language as tl
from torch import Tensor
"""
_OWN_NAMES = (
    "state_layout",
    "program_for",
    "hyperparameters",
    "check_ranges",
    "Job",
    "BLOCK",
    "MODEL_WIDE",
    "PROGRAM",
)


def export(
    rule: Rule,
    file: str | PathLike[str] | None = None,
    /,
    *,
    backend: str = "torch",
    shapes: Iterable[Sequence[int]] = (),
    dtype: Any = None,
    **settings: Any,
) -> str:
    """The source of a module with one `torch.optim.Optimizer`, also written to `file` if given.

    The module is run first, and refused unless it steps as the rule does.

    Args:
        backend: "torch" for plain tensor operations, or "triton" for the fused kernels.
        shapes: The parameters' shapes. Needed by a rule that reads `w.shape` or uses matrices.
        dtype: That of the parameters that Triton kernels are for; float32 if not given.
        **settings: The rule's keywords. Numbers become the defaults, and options are fixed.
    """
    require_rule(rule)
    require_choice("backend", backend, BACKENDS)
    if dtype is not None and backend == "torch":
        raise ValueError("`dtype` is for the triton back end. A torch file takes any.")
    dtype = str(dtype or "float32").removeprefix("torch.")
    require_choice("dtype", dtype, DTYPES)
    text = _source(rule, backend, dtype, list(dict.fromkeys(read_shapes(shapes, 0))), settings)
    if file is not None:
        Path(file).write_text(text, encoding="utf-8")
    return text


def _source(
    rule: Rule, backend: str, dtype: str, shapes: list[tuple[int, ...]], settings: dict[str, Any]
) -> str:
    is_fused, keywords = backend == "triton", Constructor(rule, settings)
    libraries = [files("symstep.runtime.backends.torch") / f for f in ("linalg.py", "library.py")]
    if is_fused:
        libraries[:0] = [files(__package__) / "launcher.py"]
        libraries += [files("symstep.runtime.backends.triton") / "library.py"]
    sources = [library.read_text(encoding="utf-8") for library in libraries] + [_IMPORTS]
    taken = {*RESERVED, *_OWN_NAMES}.union(*map(excerpts.names_defined, sources))
    namespace, callees = Namespace(taken), Callees(taken)
    stem = identifier(rule.name)

    dtypes = [dtype] if is_fused else DTYPES[:2]
    explorer = Explorer(rule, keywords.binding, dtypes, allows_matrices=not is_fused)
    tree = explorer.explore([] if is_fused and shapes else USUAL_RANKS, shapes)
    equations = Equations(tree, callees)
    traces = [variant.trace for variant in equations.variants]
    names, kernels = parameter_names(traces[0]), Kernels(equations) if is_fused else None
    uses_noise = any(trace.uses_noise for trace in traces)
    has_seed = uses_noise or dtype in DTYPES[2:]
    title = namespace.claim("".join(word[0].upper() + word[1:] for word in stem.split("_")))
    code = _template().render(
        title=title,
        summary=_escaped((rule.__doc__ or f"The rule {rule.name}.").partition("\n")[0]),
        function=namespace.claim(f"{stem}_step"),
        names=names,
        step=None if is_fused else equations.step(),
        views=[
            {"name": name, "function": namespace.claim(f"{name}_view"), "lines": lines}
            for name, lines in equations.views().items()
        ],
        layout=equations.layout(),
        noises=equations.noises,
        kernels=kernels,
        dtype=dtype,
        options=keywords.fixed,
        inputs=rule.inputs,
        settable=keywords.settable + ["seed"] * has_seed,
        signature=[*keywords.signature(), *["seed=0"] * has_seed],
        reading=keywords.reading(names),
        checks=list(keywords.checks(names)),
        uses_noise=uses_noise,
        has_seed=has_seed,
        has_model_reductions=equations.has_model_reductions,
        model_wide=equations.model_wide_state,
        agreeing=equations.model_wide_hyperparameters,
    )
    options = "".join(f"    {quoted(name)}: {value},\n" for name, value in keywords.fixed.items())
    fixed = [f"# Fixed when this file was written.\nOPTIONS = {{\n{options}}}"] * bool(options)
    own = [*fixed, *callees.definitions, *(kernels.definitions if kernels else ()), code.strip()]
    descriptions = kernels.descriptions if kernels else []
    imports, support = _support(sources, "\n".join(own + descriptions))
    heading = _heading(rule, explorer.example, title, is_fused, dtype)
    heading += "\n\n" + excerpts.import_block(imports + callees.imports)
    divider = f"# {' Support ':-^98}"
    text = "\n\n\n".join([heading, *own, divider, *support, *descriptions]) + "\n"
    verify(text, title, rule, settings, equations.variants, callees.originals, is_fused)
    return text


def _support(sources: Sequence[str], code: str) -> tuple[list[str], list[str]]:
    """The imports and the definitions that the code needs. A source may need later ones."""
    imports: list[str] = []
    definitions: list[str] = []
    for source in sources:
        found = excerpts.excerpt(source, excerpts.names_read("\n".join([code, *definitions])))
        imports += [line for line in found.imports if not line.startswith("from symstep")]
        definitions[:0] = found.definitions
    return imports, definitions


def _heading(rule: Rule, trace: Trace, title: str, is_fused: bool, dtype: str) -> str:
    about = "\n".join(map(_escaped, (rule.__doc__ or "").splitlines())).strip()
    equations = (
        textwrap.fill(_escaped(line), 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for line in trace.describe()
    )
    conditions = [f"{q} {'!=' if answer else '=='} 0" for q, answer in trace.answers.items()]
    if trace.shape is not None or trace.rank is not None:
        conditions.append(f"rank {trace.rank}" if trace.shape is None else f"shape {trace.shape}")
    case = f", for {' and '.join(conditions)}" * bool(conditions)
    notes = f"It needs only torch{' and Triton' * is_fused}. " + (
        f"The kernels are for {dtype} parameters."
        if is_fused
        else "16-bit parameters are stepped in float32 and rounded to the nearest."
    )
    paragraphs = [
        f"{title}: the rule {_escaped(rule.name)}, as a torch optimizer.",
        about,
        textwrap.fill(f"With the weight w, its gradient g and the step t{_escaped(case)}:", 100),
        "\n".join(equations),
        textwrap.fill(f"Written by symstep. {notes}", 100),
    ]
    return '"""' + "\n\n".join(filter(None, paragraphs)) + '\n"""'


def _escaped(text: str) -> str:
    """Make a line of a user's text safe inside a docstring."""
    escaped = "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)
    return re.sub(r'"(?="|$)', r'\\"', escaped)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        quoted=quoted,
        listed=lambda items: f"[{', '.join(map(quoted, items))}]",
        prefixed=partial(str.format, ", {}"),
        block=lambda lines, depth: ("\n" + " " * depth).join(lines),
    )
    template = files(__package__) / "optimizer.py.j2"
    return environment.from_string(template.read_text(encoding="utf-8"))
