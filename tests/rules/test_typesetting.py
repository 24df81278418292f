"""Rules as LaTeX. Only the last test needs TeX, and it is skipped without."""

import random
import re
import shutil
import subprocess

import pytest
import sympy
from support import ROOT, python
from sympy import Eq, Rational, sqrt, symbols
from sympy.parsing.sympy_parser import T, parse_expr

import symstep
from symstep import Rule, RuleError, rule, rules, step_input
from symstep.rules import CATALOGUE, adam, graft, lion, sgd
from symstep.rules.language.latex.lines import Typeset
from symstep.rules.language.latex.notation import Glyph

WRAPPERS = {
    name: value
    for name in rules.__all__
    if callable(value := getattr(rules, name)) and name not in (*CATALOGUE, "wrapper")
}
STACKED = [graft(adam, lion), rules.lookahead(rules.ema(rules.clipped(rules.cautious(adam))))]


@rule
def paper(w, g, s, *, alpha=1e-3, betas=(0.9, 0.999), eps=1e-8):
    s.m = g * (1 - betas[0]) + s.m * betas[0]
    s.v = betas[1] * s.v + (1 - betas[1]) * g**2
    s.m_hat = s.m / (1 - betas[0] ** s.t)
    s.v_hat = s.v / (1 - betas[1] ** s.t)
    return w - alpha * s.m_hat / (eps + sqrt(s.v_hat))


@rule
def awkward(w, g, s, *, λ=0.1, needed, loss=step_input()):
    r"""50% of R&D_costs is $5 {x} \undefined é β 中 <a> ~ ^ # "quoted"."""
    setattr(s, r"a}b%\c $", g * λ)
    s.é = loss * needed * symstep.where(symstep.isfinite(g) & ~(g < 0), sympy.tanh(g) ** 2, 0)
    return w - s.é - getattr(s, r"a}b%\c $")


def test_adam_reads_as_in_its_paper():
    assert [" = ".join(line).replace(r" \, ", " ") for line in Typeset(paper.trace()).lines] == [
        r"m_{t} = \beta_{1} m_{t-1} + (1 - \beta_{1}) g_{t}",
        r"v_{t} = \beta_{2} v_{t-1} + (1 - \beta_{2}) g_{t}^{2}",
        r"\hat{m}_{t} = \frac{m_{t}}{1 - \beta_{1}^{t}}",
        r"\hat{v}_{t} = \frac{v_{t}}{1 - \beta_{2}^{t}}",
        r"w_{t} = w_{t-1} - \frac{\alpha \hat{m}_{t}}{\sqrt{\hat{v}_{t}} + \epsilon}",
    ]
    assert paper._repr_latex_().startswith("$$\\begin{aligned}\nm_{t} &= ")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("row_var", r"\mathrm{row\_var}"),
        ("g_norm", r"g_{\mathrm{norm}}"),
        ("beta2_decay", r"\beta_{2,\mathrm{decay}}"),
        ("trust_bar", r"\overline{\mathrm{trust}}"),
        ("λ", r"\lambda"),
        ("_", r"\mathrm{\_}"),
    ],
)
def test_names(name, expected):
    assert Glyph.of(name).at() == expected


def test_no_two_symbols_look_alike():
    @rule
    def twins(w, g, s, *, lr=1.0, eta=1.0, eps=1.0, epsilon=1.0, x1=1.0, x_1=1.0):
        s.g = g * eta
        s.w = w * epsilon
        s.m, s.exp_avg = s.m + s.g, s.exp_avg + eps
        s.m = s.m * x1 * x_1
        return s.w - lr * s.m * s.exp_avg

    for each in (twins, *STACKED, *CATALOGUE.values()):
        shown = [glyph.at() for glyph in Typeset(each.trace()).notation.glyphs.values()]
        assert len(set(shown)) == len(shown), each.name


def test_printed_arithmetic_reads_back_to_the_same_value():
    """Reordering and dropping brackets must not change what a formula means."""
    choose, (w, g, a, b) = random.Random(0).choice, symbols("w g a b")

    def grow(depth):
        if not depth:
            return choose([w, g, a, b, a, g, *map(sympy.S, (2, -3, 0.5, Rational(2, 3)))])
        x, y = grow(depth - 1), grow(choose(range(depth)))
        return choose([x + y, x - y, x * y, -x * y, x / (y**2 + a), x**2, (x**2 + b) ** -a])

    values = {"w": 0.7, "g": -1.3, "a": 0.4, "b": 1.9}
    for value in (grow(3) for _ in range(60)):
        made = Rule("random", [Eq(w, value, evaluate=False)], a=1.0, b=1.0)
        text = Typeset(made.trace()).steps[-1].right
        text = re.sub(r"_\{t(-1)?\}|\\left|\\right", "", text)
        text = re.sub(r"\\,|\\cdot|\\odot|\\times", "*", text).replace("}{", ")/(")
        text = text.replace(r"\frac", "").translate(str.maketrans("{}", "()"))
        read = parse_expr(text, transformations=T[:])
        assert float(read.subs(values)) == pytest.approx(float(value.subs(values))), text


def test_matplotlib_parses_the_catalogues_formulas():
    parser = pytest.importorskip("matplotlib.mathtext").MathTextParser("path")
    for name in ("adamw", "adafactor", "nadam", "sgld", "sm3"):
        for line in Typeset(CATALOGUE[name].trace()).lines:
            parser.parse(f"${line.left} = {line.right}$")


def test_the_algorithm_follows_the_settings_and_the_chosen_symbols():
    text = symstep.latex(sgd, momentum=0.9, nesterov=True, symbols={"w": r"\theta"})
    assert r"$\mu = 0.9$~(\texttt{momentum})" in text
    assert r"\eta \, (g_{t} + \mu \, b_{t})" in text
    assert r"{\theta}_{t} \gets {\theta}_{t-1} - " in text
    assert "dampening" not in text
    with pytest.raises(ValueError, match="Did you mean `lr`"):
        symstep.latex(sgd, symbols={"lrr": "a"})
    with pytest.raises(TypeError, match="Expected a Rule"):
        symstep.latex("sgd")


def test_names_and_docstrings_are_escaped():
    text = symstep.latex(awkward)
    assert r"50\% of R\&D\_costs is \$5 \{x\} \textbackslash{}undefined \'{e} $\beta$" in text
    assert r"\mathrm{a\}b\%{\backslash}c\ \$}" in text
    assert text.isascii()


def test_a_rule_for_another_rank_is_shown_for_that_rank():
    @rule
    def filters(w, g, s):
        if w.ndim != 4:
            raise RuleError("it steps filters.")
        return w - symstep.mean(g, over=(2, 3))

    assert "of rank 4" in symstep.latex(filters)
    assert r"\mathrm{mean}_{\mathrm{axis}\,{2},{3}}" in filters._repr_latex_()


def test_show_needs_no_torch():
    text = python("-X", "importtime", "-m", "symstep", "show", "muon", "--as", "latex")
    assert r"\begin{algorithmic}" in text.stdout
    assert not re.search(r"\| +(torch|matplotlib|numba)$", text.stderr, re.M)


CATALOGUE_PAGE = """\
# The catalogue

This page comes from the rules: `pytest tests/rules/test_typesetting.py --accept` rewrites it.

Each rule is in `symstep.rules`. It is shown at its default settings, for a 256 by 512 matrix;
`symstep show NAME --set KEY=VALUE` gives the other variants. State starts at zero unless a start
is shown. [The workbench](workbench.md#see) explains the notation.

{index}

## Rules

{rules}
## Wrappers

A wrapper makes a rule from a rule, as in `clipped(cautious(adamw))`. Each is shown around plain
`sgd`, with the keywords that it adds.

{wrappers}"""


def section(name, doc, shown, inherited=()):
    keywords = (
        f"`{key}={shown.defaults[key]!r}`" if key in shown.defaults else f"`{key}`"
        for key in shown.keywords
        if key not in inherited
    )
    formulas = Typeset(shown.example(), shown.inputs).display()
    listed = ", ".join(keywords) or "none"
    return f"### {name}\n\n{doc}\n\nKeywords: {listed}\n\n```math\n{formulas}\n```\n"


def test_the_catalogue_page_is_current(request):
    wrapped = {k: wrap(sgd, lion) if wrap is graft else wrap(sgd) for k, wrap in WRAPPERS.items()}
    docs = {
        k: wrap.__doc__.partition("\n\n")[0] + " Here: `graft(sgd, lion)`." * (wrap is graft)
        for k, wrap in WRAPPERS.items()
    }
    page = CATALOGUE_PAGE.format(
        index=", ".join(f"[{name}](#{name})" for name in (*CATALOGUE, *WRAPPERS)),
        rules="\n".join(section(k, each.__doc__, each) for k, each in CATALOGUE.items()),
        wrappers="\n".join(section(k, docs[k], each, sgd.keywords) for k, each in wrapped.items()),
    )
    file = ROOT / "docs/catalogue.md"
    if request.config.getoption("--accept"):
        file.write_text(page, encoding="utf-8")
    assert page == file.read_text(encoding="utf-8"), "If it is intended, run pytest --accept."


def has_tex():
    return (
        shutil.which("pdflatex")
        and not subprocess.run(["kpsewhich", "algpseudocode.sty"], capture_output=True).returncode
    )


@pytest.mark.skipif(not has_tex(), reason="needs pdflatex and algpseudocode")
def test_tex_compiles_every_rule_within_the_margins(tmp_path):
    every = [awkward, adam.subs(eps=0), *STACKED, *CATALOGUE.values()]
    (tmp_path / "all.tex").write_text(
        r"\documentclass{article}\usepackage[margin=1in]{geometry}"
        r"\usepackage{amsmath,algorithm,algpseudocode,xcolor}\begin{document}"
        + "\\clearpage\n".join(symstep.latex(each) + each._repr_latex_() for each in every)
        + symstep.difference(adam, awkward)._repr_latex_()
        + r"\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert not re.search(r"Overfull .hbox .* in paragraph", done.stdout)
