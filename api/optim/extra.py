"""Optimizers that torch lacks. Each takes its rule's keywords."""

from symstep import rules

from .face import Face


class Lion(Face):
    rule = rules.lion


class LAMB(Face):
    rule = rules.lamb


class LARS(Face):
    rule = rules.lars
