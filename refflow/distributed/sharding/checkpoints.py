"""`save` and `load` through one rank. The file is an ordinary checkpoint, with whole tensors."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

from refflow.core.tensor import Tensor
from refflow.distributed import job
from refflow.distributed.sharding.gathering import Outline, told
from refflow.distributed.sharding.moving import absent, move
from refflow.distributed.sharding.spreads import Mesh, Spread
from refflow.distributed.sharding.tensor import GlobalTensor, dress, on_pieces
from refflow.nn.parameter import Parameter


def _checked(caller: str, name: str, rank: object) -> int:
    if isinstance(rank, bool) or not isinstance(rank, int):
        raise TypeError(f"{caller}(): {name} must be an int, such as 0, not {rank!r}")
    size = job.place()[1]
    if not 0 <= rank < size:
        raise ValueError(f"{caller}(): {name} must be a rank from 0 to {size - 1}, not {rank}")
    return rank


def save(
    rank: object, pickled: Callable[[Callable[[Any], Tensor]], Any], write: Callable[[Any], None]
) -> None:
    """All ranks pickle, which gathers each global tensor. They return once the file is whole."""
    writer = _checked("save", "global_dst_rank", rank)
    gathered: dict[GlobalTensor, Tensor] = {}

    def gather(x: GlobalTensor) -> Tensor:
        if x not in gathered:
            x._catch_up()
            with on_pieces():
                target = Spread.whole(Mesh.line([writer]), x._spread.layout)
                gathered[x] = _as_its_kind(move(x.detach(), x._spread, target), *_kind(x))
        return gathered[x]

    content = pickled(gather)
    told("save", writer, lambda: write(content))


def _kind(x: Tensor) -> tuple[bool, bool]:
    return isinstance(x, Parameter), x.requires_grad


def _as_its_kind(x: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return Parameter(x, requires_grad) if is_parameter else x.requires_grad_(requires_grad)


def load(rank: object, read: Callable[[], Any]) -> Any:
    """One rank reads, and keeps the values. The others are sent all but those."""
    reader = _checked("load", "global_src_rank", rank)
    mesh, found, tensors = Mesh.line([reader]), list[Any](), dict[int, Tensor]()

    class Outlining(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if not isinstance(obj, Tensor):
                return None
            tensors[id(obj)] = obj
            return id(obj), Outline.of(obj), *_kind(obj)

    class Filling(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            key, outline, *kind = pid
            if key not in tensors:
                piece = _as_its_kind(absent(outline.layout), *kind)
                tensors[key] = dress(piece, Spread.whole(mesh, outline.layout))
            return tensors[key]

    def outlined() -> bytes:
        found.append(read())
        Outlining(buffer := io.BytesIO()).dump(found[0])
        return buffer.getvalue()

    content = told("load", reader, outlined)
    if not mesh.is_here:
        return Filling(io.BytesIO(content)).load()
    for x in tensors.values():
        dress(x, Spread.whole(mesh, x._layout))
    return found[0]
