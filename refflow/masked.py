"""PyTorch's `masked` namespace. The ops are defined in `refflow.ops`."""

from typing import TYPE_CHECKING

from refflow import ops as _ops  # noqa: F401
from refflow.core.dispatch.op import namespace as _namespace

if TYPE_CHECKING:
    from refflow._typed.masked import *  # noqa: F403
else:
    globals().update(_namespace("masked"))
