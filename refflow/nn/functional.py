"""PyTorch's `nn.functional` namespace. The ops are defined in `refflow.ops`."""

from typing import TYPE_CHECKING

from refflow import ops as _ops  # noqa: F401
from refflow.core.dispatch.op import namespace as _namespace
from refflow.ops.linalg.scaled_matmul import ScalingType as ScalingType, SwizzleType as SwizzleType

if TYPE_CHECKING:
    from refflow._typed.nn_functional import *  # noqa: F403
else:
    globals().update(_namespace("nn.functional"))
