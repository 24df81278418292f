"""Show each value of a stage to an observer, as the `WATCHED` dialect asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

Watch = Callable[[int, Any], None]
"""Is shown the serial and the value of each operation."""

_OBSERVER: ContextVar[tuple[Any, bool]] = ContextVar("observer")


@contextmanager
def shown_to(observer: Watch | None, is_stacked: bool) -> Iterator[None]:
    token = _OBSERVER.set((observer, is_stacked))
    try:
        yield
    finally:
        _OBSERVER.reset(token)


def watch(serial: int, value: Any) -> Any:
    observer, is_stacked = _OBSERVER.get()
    observer(serial, value[0] if is_stacked and isinstance(value, Tensor) and value.ndim else value)
    return value
