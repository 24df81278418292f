"""The catalogue: published optimizers as rules, and wrappers that turn one rule into another.

`CATALOGUE` maps each rule's name to it.
"""

from .accumulators import adadelta as adadelta
from .accumulators import adagrad as adagrad
from .accumulators import madgrad as madgrad
from .accumulators import rmsprop as rmsprop
from .adam_variants import adabelief as adabelief
from .adam_variants import adam_atan2 as adam_atan2
from .adam_variants import adan as adan
from .adam_variants import ademamix as ademamix
from .adam_variants import adopt as adopt
from .adam_variants import mars as mars
from .adam_variants import stable_adamw as stable_adamw
from .averages import model_average as model_average
from .descent import asgd as asgd
from .descent import sgd as sgd
from .descent import sgld as sgld
from .factored import adafactor as adafactor
from .factored import adamp as adamp
from .factored import sm3 as sm3
from .follow_the_leader import ftrl as ftrl
from .follow_the_leader import ftrl_power as ftrl_power
from .language import Rule
from .layerwise import lamb as lamb
from .layerwise import lars as lars
from .layerwise import novograd as novograd
from .moments import adam as adam
from .moments import adamax as adamax
from .moments import adamw as adamw
from .moments import nadam as nadam
from .moments import radam as radam
from .orthogonal import muon as muon
from .orthogonal import normuon as normuon
from .paddle_caffe import adam_early_eps as adam_early_eps
from .paddle_caffe import adamax_early_eps as adamax_early_eps
from .paddle_caffe import lars_momentum as lars_momentum
from .paddle_caffe import rmsprop_graves as rmsprop_graves
from .paddle_caffe import scaled_momentum as scaled_momentum
from .preconditioned import soap as soap
from .signs import lion as lion
from .signs import rprop as rprop
from .signs import sign_sgd as sign_sgd
from .untuned import prodigy as prodigy
from .untuned import schedule_free_adamw as schedule_free_adamw
from .untuned import schedule_free_sgd as schedule_free_sgd
from .wrappers import adaptively_clipped as adaptively_clipped
from .wrappers import cautious as cautious
from .wrappers import centralised as centralised
from .wrappers import clipped as clipped
from .wrappers import coupled_decay as coupled_decay
from .wrappers import decoupled_decay as decoupled_decay
from .wrappers import ema as ema
from .wrappers import graft as graft
from .wrappers import lookahead as lookahead
from .wrappers import value_clipped as value_clipped
from .wrappers import wrapper as wrapper

CATALOGUE: dict[str, Rule] = {
    name: value for name, value in sorted(globals().items()) if isinstance(value, Rule)
}
__all__ = ["CATALOGUE", *(name for name, x in globals().items() if callable(x) and x is not Rule)]
