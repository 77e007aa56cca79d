"""Autocast at the point of dispatch: an outermost op casts its operands by its policy.

Which op has which policy is for `refflow.amp` to say.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import reduce
from typing import Any

from refflow.core import dtypes, plan
from refflow.core.modes import Autocast, thread, unusual
from refflow.core.promotion import promote_types
from refflow.core.tensor import Tensor


class Policy(Enum):
    """What becomes of an op's floating operands. float64 is always left alone."""

    LOWER = auto()  # to the 16-bit dtype of the autocast region
    FLOAT32 = auto()
    WIDEST = auto()  # to the widest among them
    INSIDE = auto()  # nothing, but the ops that it calls follow their own policies
    REFUSED = auto()  # it is not safe in 16 bits


POLICIES: dict[str, dict[str, Policy]] = {}  # by device type, then by the op's name


def choose(regions: Autocast) -> None:
    """Sets this thread's autocast."""
    if regions and not thread.autocast:
        unusual.append(None)
    elif thread.autocast and not regions:
        unusual.pop()
    thread.autocast = regions


@contextmanager
def using(regions: Autocast) -> Iterator[None]:
    outer = thread.autocast
    choose(regions)
    try:
        yield
    finally:
        choose(outer)


def call(name: str | None, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs an op under autocast. A form that writes to a given tensor has no `name`."""
    tensors: list[Tensor] = []
    plan.describe([args, kwargs], tensors)
    for device_type, lower in thread.autocast:
        eligible = [x for x in tensors if is_eligible(x, device_type)]
        policy = POLICIES[device_type].get(name or "") if eligible else None
        if policy is Policy.REFUSED:
            raise RuntimeError("is not safe under autocast; use the loss that takes logits")
        if policy is Policy.INSIDE:
            if thread.trace is not None:
                raise plan.NeedsValues  # so that each op inside is an outermost one
            return body(*args, **kwargs)
        if policy is not None:
            widest = reduce(promote_types, [x.dtype for x in eligible])
            dtype = {Policy.LOWER: lower, Policy.WIDEST: widest}.get(policy, dtypes.float32)
            with using(()):
                tensors = [x.to(dtype) if is_eligible(x, device_type) else x for x in tensors]
            args, kwargs = plan.substitute([args, kwargs], iter(tensors))
    with using(()):
        return body(*args, **kwargs)


def is_eligible(x: Tensor, device_type: str) -> bool:
    return x.device.type == device_type and x.is_floating_point() and x.dtype is not dtypes.float64
