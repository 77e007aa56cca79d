"""Optimizers, and schedules for their learning rates."""

from refflow.optim import lr_scheduler, swa_utils
from refflow.optim.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from refflow.optim.adaptive import Adadelta, Adagrad, RMSprop, Rprop
from refflow.optim.lbfgs import LBFGS
from refflow.optim.matrices import Adafactor, Muon
from refflow.optim.optimizer import Optimizer
from refflow.optim.sgd import ASGD, SGD
from refflow.optim.swapping import swap_in_optimizer_params_and_state

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
    "swap_in_optimizer_params_and_state",
]
