"""Whether a graph is right for a call. It runs before each replay, so it is written for speed."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, getitem, is_
from types import MethodType
from typing import Any

from refflow.core.graph import AccumulateGrad
from refflow.core.tensor import Tensor
from refflow.graph.surroundings import Place, content_of
from refflow.graph.trees import ATOMS

_form = attrgetter("_layout", "requires_grad", "__class__")
_storage, _grad = attrgetter("_storage"), attrgetter("_grad")


def is_unchanged(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_unchanged, old, new))
    return isinstance(old, (*ATOMS, MethodType)) and old == new and repr(old) == repr(new)


class StateGuard:
    """That the Python state is as it was."""

    def __init__(
        self, fixed: Sequence[Place], sizes: Sequence[Place], contents: Sequence[Place]
    ) -> None:
        self.holders, self.keys = [x.holder for x in fixed], [x.key for x in fixed]
        self.values = [x.value for x in fixed]
        self.sized, self.sizes = [x.holder for x in sizes], [x.value for x in sizes]
        self.contents = contents

    def holds(self) -> bool:
        if list(map(len, self.sized)) != self.sizes:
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
        self.forms = list(map(_form, distinct))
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
        if list(map(_form, tensors)) != self.forms:
            return None
        for at, owner, distance in self.sharers:
            x, y = tensors[at], tensors[owner]
            if x._storage is not y._storage or x._offset - y._offset != distance:
                return None
        return tensors if len(set(map(_storage, tensors))) == len(self.owners) else None


def with_grads(tensors: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
    """The tensors and then their gradients, and which of them lack one."""
    grads = list(map(_grad, tensors))
    return tensors + [x for x in grads if x is not None], [x is None for x in grads]


def ends_backward(tensor: Tensor) -> bool:
    """Whether a gradient that reaches it goes to its `.grad`, with no hook and no more ado."""
    if (edge := tensor._edge) is None:
        return True
    node = edge[0]
    return type(node) is AccumulateGrad and not node.hooks and not node.accumulated.by_id
