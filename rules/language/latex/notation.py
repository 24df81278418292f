"""How the names in a rule are written in LaTeX: letters, accents and time indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sympy import Symbol

from symstep.rules.language.errors import suggestion
from symstep.rules.language.trace import Trace

_GREEK_NAMES = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
"""
_GREEK = {name: f"\\{name}" for name in _GREEK_NAMES.split()}
_GREEK |= {"eps": r"\epsilon"} | dict.fromkeys(("lam", "lamda", "lambd", "lambda_"), r"\lambda")
_ACCENTS = ("hat", "bar", "tilde")
_CUSTOMARY = {
    "lr": r"\eta",
    "weight_decay": r"\lambda",
    "momentum": r"\mu",
    "momentum_buffer": "b",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "square_avg": "v",
}
"""The letters that papers use for torch's names. One is used only if the rule leaves it free."""
_IN_MATH = {c: f"\\{c}" for c in "_#$%&{} "} | {
    "\\": r"{\backslash}",
    "^": r"{\wedge}",
    "~": r"{\sim}",
    "'": r"\text{'}",
    "-": r"\text{-}",
}
_IN_TEXT = {c: f"\\{c}" for c in "_#$%&{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
}
_TEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))


def _greek(character: str) -> str | None:
    found = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if not found:
        return None
    name = found[2].lower().replace("lamda", "lambda")
    return _GREEK.get(name if found[1] == "SMALL" else name.title())


def escape(text: str) -> str:
    """Any text, as ASCII that LaTeX prints and does not obey."""

    def spell(character: str) -> str:
        if character in _IN_TEXT or " " <= character <= "~":
            return _IN_TEXT.get(character, character)
        if letter := _greek(character):
            return f"${letter}$"
        base, *marks = list(unicodedata.normalize("NFD", character))
        if base.isascii() and len(marks) == 1 and marks[0] in _TEX_ACCENTS:
            return f"\\{_TEX_ACCENTS[marks[0]]}{{{base}}}"
        return f"U+{ord(character):04X}"  # pdfLaTeX stops at a character that it has no glyph for.

    spelt = "".join(map(spell, re.sub(r"\s+", " ", text)))
    return re.sub(r'(?<!\\)"(.*?)(?<!\\)"', r"``\1''", spelt)


def word(text: str, font: str = "mathrm") -> str:
    """Any text, for use in a formula. MathJax reads no escapes in `\\text`, so it is avoided."""

    def spell(character: str) -> str:
        if " " <= character <= "~":
            return _IN_MATH.get(character, character)
        letter = _greek(character)
        return f"{{{letter}}}" if letter else f"\\text{{{escape(character)}}}"

    return f"\\{font}{{{''.join(map(spell, text))}}}"


def _letter(name: str) -> str | None:
    if len(name) == 1:
        return name if name.isascii() and name.isalpha() else _greek(name)
    return _GREEK.get(name)


@dataclass(frozen=True)
class Glyph:
    """A name in LaTeX. The time index joins its subscripts."""

    stem: str
    subscripts: tuple[str, ...] = ()
    lag: int | None = None
    """0 for this step's value, 1 for the last step's, None for a constant."""
    version: int | None = None
    """Which assignment this is, for all but the last of a name that has several."""

    @classmethod
    def of(cls, name: str) -> "Glyph":
        """`m_hat` gets a hat, `beta1` and `g_norm` a subscript, and other words stand upright."""
        rest, _, accent = name.rpartition("_")
        if rest and accent in _ACCENTS:
            base = cls.of(rest)
            wide = "overline" if accent == "bar" else f"wide{accent}"
            return replace(base, stem=f"\\{wide if base.is_word else accent}{{{base.stem}}}")
        if numbered := re.fullmatch(r"(.*[^\d_])_?([0-9]+)", name):
            base = cls.of(numbered[1])
            return replace(base, subscripts=(*base.subscripts, numbered[2]))
        head, _, tail = name.partition("_")
        if tail and _letter(head.rstrip("0123456789")):
            base = cls.of(head)
            return replace(base, subscripts=(*base.subscripts, word(tail)))
        return cls(_letter(name) or word(name))

    @property
    def is_word(self) -> bool:
        return r"\mathrm" in self.stem

    def at(self, step: int | None = None) -> str:
        """The LaTeX at step `t`, or at a numbered step."""
        below = list(self.subscripts)
        if self.lag is not None:
            below.append(("t", "t-1")[self.lag] if step is None else str(step - self.lag))
        above = f"^{{({self.version})}}" if self.version else ""
        return self.stem + (f"_{{{','.join(below)}}}" if below else "") + above


class Notation:
    """A glyph for each symbol of a trace. No two symbols look alike."""

    def __init__(self, trace: Trace, inputs: Collection[str], chosen: Mapping[str, str]) -> None:
        names = _names(trace)
        for unknown in sorted(chosen.keys() - names.values()):
            raise ValueError(
                f"Rule {trace.name!r} has nothing called `{unknown}`."
                + suggestion(unknown, names.values())
            )
        self.renamed: dict[str, Glyph] = {}
        """The names that a reader cannot guess from their letters."""
        base = self._choose(list(dict.fromkeys(names.values())), chosen)
        lags: dict[Symbol, Any] = {s: None for s in trace.hyperparameters if s.name not in inputs}
        lags |= dict.fromkeys([trace.weight, *(v.previous for v in trace.state)], 1)
        lags |= dict.fromkeys([trace.step, trace.model_step])
        self.glyphs = {s: replace(base[name], lag=lags.get(s, 0)) for s, name in names.items()}
        at_start = {self.glyphs[v.previous].at(1) for v in trace.state}
        for symbol in trace.hyperparameters:  # As with a constant `d0` beside the state `d`.
            if self.glyphs[symbol].at() in at_start:
                self.glyphs[symbol] = Glyph(word(symbol.name))
        owners = [trace.gradient, trace.new_weight, *(v.final for v in trace.state)]
        owners += [s for s in trace.hyperparameters if s.name in inputs]
        last = {names[a.symbol]: a.symbol for a in trace.assignments}
        last |= {names[symbol]: symbol for symbol in owners}
        versions: Counter[str] = Counter()
        for symbol in (a.symbol for a in trace.assignments):
            if last[names[symbol]] is not symbol:
                versions[names[symbol]] += 1
                self.glyphs[symbol] = replace(self.glyphs[symbol], version=versions[names[symbol]])

    def _choose(self, names: list[str], chosen: Mapping[str, str]) -> dict[str, Glyph]:
        glyphs = {name: Glyph(f"{{{text}}}") for name, text in chosen.items()}
        taken = {Glyph(text) for text in chosen.values()}
        for name in names:
            if name not in glyphs:
                glyph = Glyph.of(name)
                glyphs[name] = Glyph(word(name, "mathsf")) if glyph in taken else glyph
                taken.add(glyph)
        stems = {glyph.stem for glyph in taken}
        for name in names:
            if name not in chosen and name in _CUSTOMARY and _CUSTOMARY[name] not in stems:
                self.renamed[name] = glyphs[name] = Glyph(_CUSTOMARY[name])
                stems.add(_CUSTOMARY[name])
        return glyphs


def _names(trace: Trace) -> dict[Symbol, str]:
    """What each symbol is a value of: `m_prev` and `m_2` are both `m`."""
    given = (trace.weight, trace.gradient, trace.step, trace.model_step, *trace.hyperparameters)
    names = {symbol: symbol.name for symbol in given}
    names |= {a.symbol: a.name for a in trace.assignments} | {trace.new_weight: "w"}
    for variable in trace.state:
        name = "w_kept" if variable.name == "w" else variable.name
        name = "g_kept" if name == "g" else name
        names |= {variable.previous: name, variable.final: name}
    return names
