"""Optimizers that torch lacks. Each takes its rule's keywords."""

from symstep import rules

from .rule_optimizer import RuleOptimizer


class Lion(RuleOptimizer):
    rule = rules.lion


class LAMB(RuleOptimizer):
    rule = rules.lamb


class LARS(RuleOptimizer):
    rule = rules.lars
