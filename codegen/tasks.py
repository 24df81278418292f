"""The jobs that a rule can be compiled for."""

from dataclasses import dataclass
from typing import NamedTuple

from sympy import Expr

from symstep.rules.language.nodes import Reduction

from .ir import Ref, Space


class Contribution(NamedTuple):
    """A model reduction over `w` and `g` that another variant needs these tensors to join."""

    rule: str
    reduction: Reduction


class Probe(NamedTuple):
    """A number that a step leaves for each tensor."""

    label: str
    value: Expr

    @property
    def ref(self) -> Ref:
        return Ref(Space.SLOT, self.label)


@dataclass(frozen=True)
class Step:
    contributions: tuple[Contribution, ...] = ()
    skips_nonfinite: bool = False
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True)
class View:
    """Write a view over the weights, and change nothing else."""

    name: str
    is_inverse: bool = False
    """If set, the weights hold the view, and the training weights are written over them."""


@dataclass(frozen=True)
class Start:
    """Give state its computed start in every row, before steps that visit only some."""


Task = Step | View | Start
