"""Right and wrong kernels at real sizes, written in PyTorch, for measuring judges of kernels.

A right kernel differs from its reference only in how it rounds. A wrong one has a planted bug.
"""

from kernel_zoo import (
    attention,
    formats,
    layers,
    losses,
    norms,
    products,
    routing,
    scans,
    sequences,
    serving,
    training,
)
from kernel_zoo.kit import GROUPS

__all__ = [
    "GROUPS",
    "attention",
    "formats",
    "layers",
    "losses",
    "norms",
    "products",
    "routing",
    "scans",
    "sequences",
    "serving",
    "training",
]
