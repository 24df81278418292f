"""An average of the weights that another optimizer trains."""

from sympy import Expr, Min, floor

from .language import NonNegative, State, rule, where


def _as_float32(x: Expr, s: State) -> Expr:
    """Round a float64 to 24 bits, by Veltkamp's splitting."""
    s.exact = x
    s.spread = (2**29 + 1) * s.exact
    s.excess = s.spread - s.exact
    s.rounded = s.spread - s.excess
    return s.rounded


@rule
def model_average(
    w: Expr,
    g: Expr,
    s: State,
    *,
    average_window_rate: NonNegative = 0.15,
    min_average_window: NonNegative = 10000,
    max_average_window: NonNegative = 10000,
) -> Expr:
    """The mean of the weights over the open block of steps and the last finished one.

    Matches Paddle's ModelAverage, which finds the window from a float32 product.
    """
    share = _as_float32(s.t * _as_float32(average_window_rate, s), s)
    s.total, s.count = s.open_sum + w, s.open_count + 1
    s.closes = (s.count >= min_average_window) & (s.count >= Min(max_average_window, floor(share)))
    s.finished_sum = where(s.closes, s.total, s.finished_sum)
    s.finished_count = where(s.closes, s.count, s.finished_count)
    s.open_sum, s.open_count = where(s.closes, 0, s.total), where(s.closes, 0, s.count)
    s.view(average=(s.open_sum + s.finished_sum) / (s.open_count + s.finished_count))
    return w
