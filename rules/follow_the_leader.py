"""Follow the regularised leader: the weight is rebuilt from two sums on every step."""

from sympy import Abs, Expr, Rational, sign, sqrt

from .language import Hyper, NonNegative, State, nonzero, rule, where


def _leader(w: Expr, g: Expr, s: State, lr: Hyper, power: Hyper, l1: Hyper, ridge: Hyper) -> Expr:
    before = s.n
    s.n = before + g**2
    s.scale = s.n**power
    if power is Rational(1, 2):  # The same difference, without losing its digits once n is large.
        s.roots = s.scale + sqrt(before)
        s.growth = where(s.roots > 0, g**2 / s.roots, 0)
    else:
        s.growth = s.scale - before**power
    # At a rate of 0 the equations divide by zero. Nothing moves instead.
    s.z = s.z + g - where(lr > 0, 1 / lr, 0) * s.growth * w
    s.leader = where(Abs(s.z) <= l1, 0, (l1 * sign(s.z) - s.z) / (s.scale / lr + ridge))
    return where(lr > 0, s.leader, w)


@rule
def ftrl(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 0.1,
    beta: NonNegative = 1.0,
    l1: NonNegative = 0,
    l2: NonNegative = 0,
) -> Expr:
    """FTRL-Proximal, whose L1 penalty gives exact zeros (McMahan et al., 2013).

    `lr` is the paper's alpha. Matches Paddle's Ftrl, given `(l2 + beta / lr) / 2` as its `l2`.
    """
    return _leader(w, g, s, lr, Rational(1, 2), l1, beta / lr + l2)


@rule
def ftrl_power(
    w: Expr,
    g: Expr,
    s: State,
    *,
    lr: NonNegative = 0.1,
    l1: NonNegative = 0,
    l2: NonNegative = 0,
    lr_power: Hyper = -0.5,
) -> Expr:
    """FTRL with any power of the sum of squares (McMahan et al., 2013). Matches Paddle's Ftrl."""
    power = -lr_power if nonzero(lr_power + 0.5) else Rational(1, 2)
    return _leader(w, g, s, lr, power, l1, 2 * l2)
