"""Optimizers."""

from refflow.optim.optimizer import Optimizer
from refflow.optim.sgd import SGD

__all__ = ["SGD", "Optimizer"]
