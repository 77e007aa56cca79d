"""Whether a graph is right for a call. It runs before each replay, so it is written for speed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import getitem, is_
from typing import Any

from refflow.core.autograd.nodes import AccumulateGrad, tracing_origins
from refflow.core.dispatch.backend import current_backend
from refflow.core.state import process, thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import DeviceMode, current_gpu, get_default_device
from refflow.graph.places import content_of, is_unchanged
from refflow.graph.surroundings import Surroundings
from refflow.transforms.autocast import AutocastMode


class StateGuard:
    """That the Python state is as it was."""

    def __init__(self, around: Surroundings) -> None:
        fixed, sizes, orders = around.fixed, around.sizes, around.orders
        self.holders, self.keys = [x.holder for x in fixed], [x.key for x in fixed]
        self.values = [x.value for x in fixed]
        self.sized, self.sizes = [x.holder for x in sizes], [x.value for x in sizes]
        self.ordered = [x.holder for x in orders]
        self.order = [key for x in orders for key in x.value]
        self.contents = around.contents

    def holds(self) -> bool:
        if list(map(len, self.sized)) != self.sizes:
            return False
        if list(chain.from_iterable(self.ordered)) != self.order:
            return False
        found = list(map(getitem, self.holders, self.keys))
        if not all(map(is_, found, self.values)):
            if not all(map(is_unchanged, found, self.values)):
                return False
            self.values = found
        return not self.contents or all(content_of(x.holder) == x.value for x in self.contents)


class TensorGuard:
    """That tensors have the layouts which they had, and share memory in the same way.

    Made from the tensors of the captured call, it picks the distinct ones out of any call's.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        first: dict[int, int] = {}
        twins = [(at, first.setdefault(id(x), at)) for at, x in enumerate(tensors)]
        self.twins = [(at, other) for at, other in twins if at != other]
        self.picked = list(first.values())
        distinct = [tensors[at] for at in self.picked]
        self.forms = _forms(distinct)
        owners: dict[Any, int] = {}
        pairs = [(at, owners.setdefault(x._storage, at)) for at, x in enumerate(distinct)]
        self.owners = list(owners.values())  # the first tensor on each storage
        self.sharers = [
            (at, owner, distinct[at]._offset - distinct[owner]._offset)
            for at, owner in pairs
            if at != owner
        ]

    def distinct(self, tensors: list[Tensor]) -> list[Tensor] | None:
        if self.twins:
            if any(tensors[at] is not tensors[other] for at, other in self.twins):
                return None
            tensors = [tensors[at] for at in self.picked]
        if _forms(tensors) != self.forms:
            return None
        for at, owner, distance in self.sharers:
            x, y = tensors[at], tensors[owner]
            if x._storage is not y._storage or x._offset - y._offset != distance:
                return None
        return tensors if len({x._storage for x in tensors}) == len(self.owners) else None


def is_gathered_view(x: Any) -> bool:
    """Whether it is a view that cuts across a global tensor's split, and so views a copy."""
    return x.is_global and x._origin is not None


def _forms(tensors: Sequence[Any]) -> list[Any]:
    """`requires_grad` is spelled out, which takes half the time."""
    return [
        (
            x._meta,
            x.is_global and (x._spec, x._origin is None),
            type(x),
            x._edge is None and (x._base is None or x._base._edge is None),
        )
        for x in tensors
    ]


def with_grads(tensors: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
    """The tensors and then their gradients, and which of them lack one."""
    grads = [x._grad for x in tensors]
    return tensors + [x for x in grads if x is not None], [x is None for x in grads]


def lineage(tensors: Sequence[Tensor]) -> list[tuple[bool, bool]]:
    """Which are views, and which are leaves."""
    return [
        (x._base is None, x._edge is None or type(x._edge[0]) is AccumulateGrad) for x in tensors
    ]


def ends_backward(tensor: Tensor) -> bool:
    """Whether a gradient that reaches it goes to its `.grad`, with no hook and no more ado."""
    if (edge := tensor._edge) is None:
        return True
    node = edge[0]
    return type(node) is AccumulateGrad and not node.hooks and not node.accumulated.by_id


def settings() -> tuple[Any, ...]:
    """Whatever besides its arguments decides what an op does."""
    where = current_backend(), get_default_device(), current_gpu(), process.determinism
    return *where, process.default_dtype, thread.autocast, thread.grad_enabled, thread.inference


def is_watched() -> bool:
    """Whether a mode, a hook or anomaly detection must see each op."""
    modes = thread.function_modes
    has_other_mode = modes and not all(isinstance(x, AutocastMode | DeviceMode) for x in modes)
    return bool(thread.primitive_modes or has_other_mode or thread.packers or tracing_origins)
