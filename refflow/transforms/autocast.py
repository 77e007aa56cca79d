"""Autocast as a function mode, which casts the operands of the outermost op by its policy.

`refflow.amp` assigns the policies to the ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import reduce
from typing import Any

from refflow.core.dispatch.function_modes import TorchFunctionMode, call_overloads, without_last
from refflow.core.dispatch.op import RETURNS, Op
from refflow.core.state import Autocast, thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.promotion import promote_types
from refflow.core.trees import replace_tensors, tensors_in


class Policy(Enum):
    """How autocast casts an op's floating-point operands. float64 operands are never cast."""

    LOWER = auto()  # Cast them to the 16-bit dtype of the autocast region.
    FLOAT32 = auto()
    WIDEST = auto()  # Cast them to the widest dtype among them.
    INSIDE = auto()  # Cast nothing, but let the ops that it calls follow their own policies.
    REFUSED = auto()  # Raise an error, because the op is not safe in 16 bits.


POLICIES: dict[str, dict[Op, Policy]] = {}  # The keys are device types, and then ops.


class AutocastMode(TorchFunctionMode):
    """Casts the operands of the outermost op. It is on the stack while any region is enabled."""

    priority = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass sees the operands as they were given. A sparse tensor is cast like any other.
        if types and not all([getattr(kind, "_is_sparse_layout", False) for kind in types]):
            with self:
                overloaded = func.op.parameters.overloaded(args, kwargs)
                return call_overloads(func, overloaded, args, kwargs)
        for device_type, lower in thread.autocast:
            policy = POLICIES[device_type].get(func.op)
            if policy is None or func.writes or kwargs.get("out") is not None:
                continue
            tensors = tensors_in((args, kwargs))
            eligible = [x.dtype for x in tensors if is_eligible(x, device_type)]
            if not eligible:
                continue
            if policy is Policy.REFUSED:
                raise RuntimeError(
                    f"{func.__name__}(): is not safe under autocast; use the loss that takes logits"
                )
            if policy is Policy.INSIDE:
                with self:
                    return func.op.call_past_modes(func, RETURNS, args, kwargs)
            dtype = lower if policy is Policy.LOWER else dtypes.float32
            dtype = reduce(promote_types, eligible) if policy is Policy.WIDEST else dtype
            tensors = [x.to(dtype) if is_eligible(x, device_type) else x for x in tensors]
            args, kwargs = replace_tensors((args, kwargs), tensors)
        return func(*args, **kwargs)


_MODE = AutocastMode()


def choose(regions: Autocast) -> None:
    """Sets the autocast regions of this thread."""
    others = without_last(thread.function_modes, _MODE)
    thread.autocast, thread.function_modes = regions, (_MODE, *others) if regions else others


@contextmanager
def using(regions: Autocast) -> Iterator[None]:
    outer = thread.autocast, thread.function_modes
    try:
        choose(regions)
        yield
    finally:
        thread.autocast, thread.function_modes = outer


def is_eligible(x: Tensor, device_type: str) -> bool:
    return x.device.type == device_type and x.is_floating_point() and x.dtype is not dtypes.float64
