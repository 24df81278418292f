"""The catalogue: published optimizers, one family to a file."""

from .accumulators import adadelta, adagrad, rmsprop
from .descent import asgd, sgd
from .language import Rule
from .layerwise import lamb, lars
from .moments import adam, adamax, adamw, nadam, radam
from .signs import lion, rprop

__all__ = [
    "CATALOGUE",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
]

CATALOGUE: dict[str, Rule] = {
    name: value for name, value in sorted(globals().items()) if isinstance(value, Rule)
}
