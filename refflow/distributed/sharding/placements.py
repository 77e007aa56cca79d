"""`placement`, and checking the `placement=` and `sbp=` that a program gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow import cuda, sbp as sbps
from refflow.core import devices
from refflow.distributed import job
from refflow.distributed.sharding.handlers import handle
from refflow.distributed.sharding.spreads import PARTIAL, WHOLE, Mesh, Way

Sbp = sbps.sbp | Sequence[sbps.sbp]
_NAMED: dict[Way, sbps.sbp] = {WHOLE: sbps.broadcast, PARTIAL: sbps.partial_sum}


class placement:
    """A type of device, and the ranks that hold a tensor on theirs. Nested lists make a mesh."""

    def __init__(self, type: str, ranks: Any) -> None:
        if type not in ("cpu", "cuda"):
            raise ValueError(f"placement(): type must be 'cpu' or 'cuda', not {type!r}")
        grid, size = np.array(ranks, dtype=object), job.place()[1]
        listed = grid.ravel().tolist()
        is_ints = all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in listed)
        if not (grid.ndim and listed and is_ints):
            raise ValueError(
                f"placement(): ranks must be a list of ints, or equally long lists, not {ranks!r}"
            )
        if len(set(listed)) < len(listed) or not all(0 <= rank < size for rank in listed):
            raise ValueError(
                f"placement(): ranks must be distinct and below the world's size of {size}, not "
                f"{grid.tolist()}"
            )
        self.type, self._mesh = type, Mesh(tuple(map(int, listed)), grid.shape)

    @staticmethod
    def all(type: str) -> placement:
        """Every rank of the job, in a line."""
        return placement(type, Mesh.world().ranks)

    @property
    def ranks(self) -> np.ndarray[Any, Any]:
        return np.reshape(self._mesh.ranks, self._mesh.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, placement) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.type, self._mesh))

    def __repr__(self) -> str:
        return f'refflow.placement(type="{self.type}", ranks={self.ranks.tolist()})'

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """No op knows the keyword `placement`, so a call that has it comes here."""
        if "placement" not in (kwargs or {}):
            return NotImplemented
        return handle(func, args, kwargs)


def placement_of(mesh: Mesh, device: devices.device) -> placement:
    made = object.__new__(placement)
    made.type, made._mesh = device.type, mesh
    return made


def checked(given: object) -> placement:
    if not isinstance(given, placement):
        raise TypeError(f"placement must be a refflow.placement, not {given!r}")
    return given


def own_device(type: str) -> devices.device:
    """The ranks of a host take its GPUs in turn."""
    if type != "cuda":
        return devices.device(type)
    local_rank = job.join().local_rank if job.place()[1] > 1 else 0
    return devices.device(type, local_rank % max(cuda.device_count(), 1))


def ways_of(given: object, mesh: Mesh, ndim: int | None, name: str = "sbp") -> tuple[Way, ...]:
    """Without `ndim`, the dims of splits are left as they are."""
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, sbps.sbp) for each in listed):
        raise TypeError(f"{name} must be of refflow.sbp, or a sequence of those, not {given!r}")
    if len(listed) != len(mesh.shape):
        raise ValueError(
            f"{name} needs an entry for each axis of the placement, whose ranks have shape "
            f"{mesh.shape}, but is {given!r}"
        )
    ways: list[Way] = [each.kind if each.dim is None else each.dim for each in listed]
    if ndim is None:
        return tuple(ways)
    if any(isinstance(way, int) and not -ndim <= way < ndim for way in ways):
        raise IndexError(f"{name} is {given!r}, but the tensor has {ndim} dims")
    return tuple(way % ndim if isinstance(way, int) else way for way in ways)


def sbp_of(ways: Sequence[Way]) -> tuple[sbps.sbp, ...]:
    return tuple(sbps.split(way) if isinstance(way, int) else _NAMED[way] for way in ways)
