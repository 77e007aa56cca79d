"""The `fast` backend: C kernels for primitives, and the reference for the rest.

`kernels.py` says which primitive runs which kernel. docs/fast-backend.md is the guide.
"""

from refflow._fast.kernels import backend
from refflow._fast.threads import default_num_threads, get_num_threads, set_num_threads

__all__ = ["backend", "get_num_threads", "set_num_threads"]

set_num_threads(default_num_threads())
