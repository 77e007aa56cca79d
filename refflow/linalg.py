"""PyTorch's `linalg` namespace. The ops are defined in `refflow.ops`."""

from typing import TYPE_CHECKING

from refflow import ops as _ops  # noqa: F401
from refflow.core.dispatch.op import namespace as _namespace
from refflow.ops.linalg.matrices import LinAlgError as LinAlgError

if TYPE_CHECKING:
    from refflow._typed.linalg import *  # noqa: F403
else:
    globals().update(_namespace("linalg"))
