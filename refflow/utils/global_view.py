"""Global tensors in containers, and a mode in which new tensors are global."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.state import thread
from refflow.core.tensor import Tensor
from refflow.core.trees import tensors_in, tree_map, tree_map_only

__all__ = ["global_mode", "to_global", "to_local"]


def to_global(input: Any, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
    """Applies `Tensor.to_global` to each tensor in nested lists, tuples and dicts."""
    return tree_map_only(Tensor, lambda x: x.to_global(placement, sbp, **options), input)


def to_local(input: Any, *, copy: bool = False) -> Any:
    """Applies `Tensor.to_local` to each global tensor in nested lists, tuples and dicts."""
    return tree_map(lambda x: x.to_local(copy=copy) if getattr(x, "is_global", 0) else x, input)


class _GlobalMode(TorchFunctionMode):
    """Supplies the `placement` and `sbp` arguments of factory functions."""

    priority = 1

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options  # This is empty if the mode is disabled.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_factory = "options" in func.__annotations__ and not tensors_in((args, kwargs))
        outer = thread.function_modes
        try:  # Only the innermost block applies.
            thread.function_modes = tuple(x for x in outer if not isinstance(x, _GlobalMode))
            if self.options and is_factory and thread.overrides:
                kwargs = self.options | kwargs | {"device": None}
                return self.options["placement"].__torch_function__(func, types, args, kwargs)
            return func(*args, **kwargs)
        finally:
            thread.function_modes = outer


@contextmanager
def global_mode(enabled: bool, placement: Any = None, sbp: Any = None) -> Iterator[None]:
    """Inside the block, factories such as `zeros` and `randn` default to this placement and sbp."""
    if enabled:
        from refflow.distributed.sharding import placements

        placements.parse_nd_sbp(sbp, placements.check_placement(placement)._mesh, None)
    with _GlobalMode({"placement": placement, "sbp": sbp} if enabled else {}):
        yield
