"""Right and wrong kernels at real sizes, written in PyTorch, for measuring judges of kernels.

A right kernel differs from its reference only in how it rounds. A wrong one has a planted bug.
"""

from kernel_zoo import attention, losses, norms, products, routing, scans
from kernel_zoo.kit import GROUPS

__all__ = ["GROUPS", "attention", "losses", "norms", "products", "routing", "scans"]
