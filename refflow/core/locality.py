"""What a tensor of one process knows of global ones, which `distributed/sharding/` defines."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refflow.core.tensor import Tensor


def sharding(module: str) -> Any:
    return import_module(f"refflow.distributed.sharding.{module}")


class Local:
    __slots__ = ()

    is_global, is_local = False, True
    _spread: Any = None  # how a global tensor lies
    _origin: Any = None  # what it is a view of, if that had to be gathered

    def to_global(self, placement: Any = None, sbp: Any = None, **options: Any) -> Tensor:
        """`refflow.to_global` of this tensor."""
        made: Tensor = sharding("conversion").to_global(self, placement, sbp, **options)
        return made

    local_to_global = global_to_global = to_global

    def to_local(self, *, copy: bool = False) -> Tensor:
        """Of a global tensor, this rank's piece."""
        raise RuntimeError("to_local(): the tensor is local already")

    if TYPE_CHECKING:  # only a global tensor has these
        placement: Any
        sbp: Any
        _pass_on: Any
        _everywhere: Any
        _catch_up: Any
        _write_back: Any
        _prepare_step: Any
        _piece_of_gradient: Any
        _gradient_from: Any
