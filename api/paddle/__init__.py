"""Paddle's `fluid.optimizer`, over torch parameters."""

from .average import ModelAverage as ModelAverage
from .optimizers import SGD as SGD
from .optimizers import Adadelta as Adadelta
from .optimizers import Adagrad as Adagrad
from .optimizers import Adam as Adam
from .optimizers import Adamax as Adamax
from .optimizers import DecayedAdagrad as DecayedAdagrad
from .optimizers import Ftrl as Ftrl
from .optimizers import LarsMomentum as LarsMomentum
from .optimizers import Momentum as Momentum
from .optimizers import RMSProp as RMSProp
from .regularizers import L1Decay as L1Decay
from .regularizers import L2Decay as L2Decay

SGDOptimizer = SGD
MomentumOptimizer = Momentum
LarsMomentumOptimizer = LarsMomentum
AdagradOptimizer = Adagrad
DecayedAdagradOptimizer = DecayedAdagrad
AdadeltaOptimizer = Adadelta
AdamOptimizer = Adam
AdamaxOptimizer = Adamax
RMSPropOptimizer = RMSProp
FtrlOptimizer = Ftrl
L1DecayRegularizer = L1Decay
L2DecayRegularizer = L2Decay

__all__ = [name for name, value in globals().items() if isinstance(value, type)]
