"""Optimizers with `torch.optim`'s names and signatures, and a few that torch lacks."""

from .drop_in import ASGD as ASGD
from .drop_in import SGD as SGD
from .drop_in import Adadelta as Adadelta
from .drop_in import Adafactor as Adafactor
from .drop_in import Adagrad as Adagrad
from .drop_in import Adam as Adam
from .drop_in import Adamax as Adamax
from .drop_in import AdamW as AdamW
from .drop_in import Muon as Muon
from .drop_in import NAdam as NAdam
from .drop_in import RAdam as RAdam
from .drop_in import RMSprop as RMSprop
from .drop_in import Rprop as Rprop
from .drop_in import SparseAdam as SparseAdam
from .extra import LAMB as LAMB
from .extra import LARS as LARS
from .extra import Lion as Lion

__all__ = [name for name, value in globals().items() if isinstance(value, type)]
