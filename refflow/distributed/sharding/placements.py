"""The `placement` class, and checks of the `placement=` and `sbp=` arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow import cuda, sbp as sbps
from refflow.core.tensor import devices
from refflow.distributed import job
from refflow.distributed.sharding.handlers import handle
from refflow.distributed.sharding.spec import BROADCAST, PARTIAL_SUM, AxisSbp, Mesh, NdSbp

SbpArgument = sbps.sbp | Sequence[sbps.sbp]
_NAMED: dict[AxisSbp, sbps.sbp] = {BROADCAST: sbps.broadcast, PARTIAL_SUM: sbps.partial_sum}


class placement:
    """A device type and the ranks that hold a global tensor. Nested lists of ranks make a mesh."""

    def __init__(self, type: str, ranks: Any) -> None:
        if type not in ("cpu", "cuda"):
            raise ValueError(f"placement(): type must be 'cpu' or 'cuda', not {type!r}")
        grid, size = np.array(ranks, dtype=object), job.get_world_size()
        listed = grid.ravel().tolist()
        is_ints = all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in listed)
        if not (grid.ndim and listed and is_ints):
            raise ValueError(
                f"placement(): ranks must be a list of ints, or equally long lists, not {ranks!r}"
            )
        if len(set(listed)) < len(listed) or not all(0 <= rank < size for rank in listed):
            raise ValueError(
                f"placement(): ranks must be distinct and below the world size of {size}, not "
                f"{grid.tolist()}"
            )
        self.type, self._mesh = type, Mesh(tuple(map(int, listed)), grid.shape)

    @staticmethod
    def all(type: str) -> placement:
        """Returns the one-dimensional placement of every rank in the job."""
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
        """Takes over every op that is given the keyword `placement`, which no op's body accepts."""
        if "placement" not in (kwargs or {}):
            return NotImplemented
        return handle(func, args, kwargs)


def placement_of(mesh: Mesh, device: devices.device) -> placement:
    made = object.__new__(placement)
    made.type, made._mesh = device.type, mesh
    return made


def check_placement(given: object) -> placement:
    if not isinstance(given, placement):
        raise TypeError(f"placement must be a refflow.placement, not {given!r}")
    return given


def local_device(type: str) -> devices.device:
    """Returns this rank's device of that type. The ranks of a host take its GPUs in turn."""
    if type != "cuda":
        return devices.device(type)
    local_rank = job.join().local_rank if job.get_world_size() > 1 else 0
    return devices.device(type, local_rank % max(cuda.device_count(), 1))


def parse_nd_sbp(given: object, mesh: Mesh, ndim: int | None, name: str = "sbp") -> NdSbp:
    """Checks a program's sbp argument and returns it in internal form.

    With `ndim`, the dims of splits are also checked and made non-negative.
    """
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, sbps.sbp) for each in listed):
        raise TypeError(
            f"{name} must be a value from refflow.sbp, or a sequence of those, not {given!r}"
        )
    if len(listed) != len(mesh.shape):
        raise ValueError(
            f"{name} needs an entry for each axis of the placement, whose ranks have shape "
            f"{mesh.shape}, but is {given!r}"
        )
    nd_sbp: list[AxisSbp] = [each.kind if each.dim is None else each.dim for each in listed]
    if ndim is None:
        return tuple(nd_sbp)
    if any(isinstance(each, int) and not -ndim <= each < ndim for each in nd_sbp):
        raise IndexError(f"{name} is {given!r}, but the tensor has {ndim} dims")
    return tuple(each % ndim if isinstance(each, int) else each for each in nd_sbp)


def public_sbp(nd_sbp: Sequence[AxisSbp]) -> tuple[sbps.sbp, ...]:
    """Converts an sbp in internal form to the objects of `refflow.sbp`."""
    return tuple(sbps.split(each) if isinstance(each, int) else _NAMED[each] for each in nd_sbp)
