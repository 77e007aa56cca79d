"""The `fast` backend: C kernels for most primitives, and the reference for the rest.

`kernels/table.py` says which primitive runs which kernel, and `csrc/` has the C. See
docs/fast-backend.md.
"""

import os

from refflow._fast.kernels.table import backend
from refflow._fast.runtime import native
from refflow.core import threads

__all__ = ["backend"]

threads.follow(native.set_num_threads)
native.lib.uses_winograd = os.environ.get("REFFLOW_WINOGRAD") != "0"
