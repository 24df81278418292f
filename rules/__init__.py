"""The catalogue: published optimizers, one family to a file."""

from .accumulators import adadelta, adagrad, madgrad, rmsprop
from .adam_variants import adabelief, adam_atan2, adan, ademamix, adopt, mars, stable_adamw
from .averages import model_average
from .descent import asgd, sgd, sgld
from .factored import adafactor, adamp, sm3
from .follow_the_leader import ftrl, ftrl_power
from .language import Rule
from .layerwise import lamb, lars, novograd
from .moments import adam, adamax, adamw, nadam, radam
from .orthogonal import muon, normuon
from .paddle_caffe import (
    adam_early_eps,
    adamax_early_eps,
    lars_momentum,
    rmsprop_graves,
    scaled_momentum,
)
from .preconditioned import soap
from .signs import lion, rprop, sign_sgd
from .untuned import prodigy, schedule_free_adamw, schedule_free_sgd
from .wrappers import (
    adaptively_clipped,
    cautious,
    centralised,
    clipped,
    coupled_decay,
    decoupled_decay,
    ema,
    graft,
    lookahead,
    value_clipped,
    wrapper,
)

__all__ = [
    "CATALOGUE",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adam_atan2",
    "adam_early_eps",
    "adamax",
    "adamax_early_eps",
    "adamp",
    "adamw",
    "adan",
    "adaptively_clipped",
    "ademamix",
    "adopt",
    "asgd",
    "cautious",
    "centralised",
    "clipped",
    "coupled_decay",
    "decoupled_decay",
    "ema",
    "ftrl",
    "ftrl_power",
    "graft",
    "lamb",
    "lars",
    "lars_momentum",
    "lion",
    "lookahead",
    "madgrad",
    "mars",
    "model_average",
    "muon",
    "nadam",
    "normuon",
    "novograd",
    "prodigy",
    "radam",
    "rmsprop",
    "rmsprop_graves",
    "rprop",
    "scaled_momentum",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "sgld",
    "sign_sgd",
    "sm3",
    "soap",
    "stable_adamw",
    "value_clipped",
    "wrapper",
]

CATALOGUE: dict[str, Rule] = {
    name: value for name, value in sorted(globals().items()) if isinstance(value, Rule)
}
