"""What Paddle's own functions compute, where their arguments are not PyTorch's.

Each definition has Paddle's parameters and follows Paddle's documentation. It raises for a call
that it does not cover, which is then tried as one of PyTorch's ops.
"""

from refflow.oracle.targets.paddle.definitions import layers, losses, tensors
from refflow.oracle.targets.paddle.definitions.registry import DEFINITIONS

__all__ = ["DEFINITIONS", "layers", "losses", "tensors"]
