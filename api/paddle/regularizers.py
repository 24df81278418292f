"""Paddle's regularizers. Each is a pair of L1 and L2 coefficients, which a checkpoint can hold."""

from typing import Any, Self


class _Regularizer(tuple[Any, Any]):
    _position: int

    def __new__(cls, regularization_coeff: Any = 0.0) -> Self:
        return super().__new__(
            cls, [regularization_coeff if n == cls._position else 0.0 for n in (0, 1)]
        )

    def __getnewargs__(self) -> tuple[Any]:
        return (self[self._position],)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self[self._position]!r})"


class L1Decay(_Regularizer):
    """An L1 penalty: it adds `regularization_coeff * sign(w)` to the gradient."""

    _position = 0


class L2Decay(_Regularizer):
    """An L2 penalty: it adds `regularization_coeff * w` to the gradient."""

    _position = 1
