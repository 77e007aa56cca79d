"""Tensors, and the machinery that turns one definition of an op into everything it offers."""

# The other packages here import parts of this one, so it has to start first.
from refflow.core import tensor as tensor
