"""How an op asks what its backend can do in one kernel. The answer changes speed, not meaning."""

from __future__ import annotations

from refflow.core.dispatch.backend import backend_of
from refflow.core.dispatch.primitive import Primitive
from refflow.core.dispatch.primitive_modes import TransformMode
from refflow.core.state import current_thread
from refflow.core.tensor import Tensor
from refflow.ops.rules.operands import widened


def has_kernel(fused: Primitive, x: Tensor) -> bool:
    """Returns whether the backend of `x` has kernels for a primitive that an op can do without.

    Under a transform it is False, so that such a primitive needs no rules for them.
    """
    for mode in current_thread().primitive_modes:
        if isinstance(mode, TransformMode):
            return False
    return backend_of([x._desc]).may_implement(fused)


def widened_for(reader: Primitive, x: Tensor) -> Tensor:
    """Returns `widened(x)`, or `x` itself if the kernel of `reader` widens it as it loads it."""
    if x._desc.itemsize > 2 or has_kernel(reader, x):
        return x
    return widened(x)
