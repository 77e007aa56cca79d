"""Global tensors in containers, and a mode in which new tensors are global."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from refflow.core import plan
from refflow.core.locality import sharding
from refflow.core.modes import thread, unusual
from refflow.core.tensor import Tensor
from refflow.core.trees import tree_map, tree_map_only

__all__ = ["global_mode", "to_global", "to_local"]


def to_global(input: Any, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
    """`Tensor.to_global` of each tensor in nested lists, tuples and dicts."""
    return tree_map_only(Tensor, lambda x: x.to_global(placement, sbp, **options), input)


def to_local(input: Any, *, copy: bool = False) -> Any:
    """`Tensor.to_local` of each global tensor in nested lists, tuples and dicts."""
    return tree_map(lambda x: x.to_local(copy=copy) if getattr(x, "is_global", 0) else x, input)


@contextmanager
def global_mode(enabled: bool, placement: Any = None, sbp: Any = None) -> Iterator[None]:
    """In the block, `zeros`, `randn`, `tensor` and their kin default to this placement and sbp."""
    if enabled:
        placements = sharding("placements")
        placements.ways_of(sbp, placements.checked(placement)._mesh, None)

    def make(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        plan.describe([args, kwargs], tensors)
        if tensors or not thread.overrides or not _is_factory(func):
            return NotImplemented
        options = {"placement": placement, "sbp": sbp} | kwargs | {"device": None}
        return sharding("dispatch").call(func, args, options)

    outer, thread.factory = thread.factory, make if enabled else None
    unusual.append(None)
    try:
        yield
    finally:
        thread.factory = outer
        unusual.pop()


def _is_factory(func: Callable[..., Any]) -> bool:
    return "options" in func.__annotations__
