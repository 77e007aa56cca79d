"""`save` and `load` through one rank. The file is an ordinary checkpoint of full tensors."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

from refflow.core.tensor import Tensor
from refflow.distributed import job
from refflow.distributed.objects import run_on_one_rank
from refflow.distributed.sharding.redistribution import empty_shard, redistribute
from refflow.distributed.sharding.spec import Mesh, ShardingSpec
from refflow.distributed.sharding.tensor import GlobalTensor, as_local_shards, make_global
from refflow.distributed.sharding.tensor_info import TensorInfo
from refflow.nn.parameter import Parameter


def _checked(caller: str, name: str, rank: object) -> int:
    if isinstance(rank, bool) or not isinstance(rank, int):
        raise TypeError(f"{caller}(): {name} must be an int, such as 0, not {rank!r}")
    size = job.get_world_size()
    if not 0 <= rank < size:
        raise ValueError(f"{caller}(): {name} must be a rank from 0 to {size - 1}, not {rank}")
    return rank


def save(
    rank: object, pickled: Callable[[Callable[[Any], Tensor]], Any], write: Callable[[Any], None]
) -> None:
    """Gathers each global tensor to the writer. All ranks return once the file is complete."""
    writer = _checked("save", "global_dst_rank", rank)
    gathered: dict[GlobalTensor, Tensor] = {}

    def gather(x: GlobalTensor) -> Tensor:
        if x not in gathered:
            x._refresh()
            with as_local_shards():
                target = ShardingSpec.broadcast(Mesh.one_dimensional([writer]), x._spec.meta)
                gathered[x] = _with_flags(redistribute(x.detach(), x._spec, target), *_flags(x))
        return gathered[x]

    content = pickled(gather)
    run_on_one_rank("save", writer, lambda: write(content))


def _flags(x: Tensor) -> tuple[bool, bool]:
    return isinstance(x, Parameter), x.requires_grad


def _with_flags(x: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return Parameter(x, requires_grad) if is_parameter else x.requires_grad_(requires_grad)


def load(rank: object, read: Callable[[], Any]) -> Any:
    """Reads the file on one rank, which keeps the values. The other ranks get empty shards."""
    reader = _checked("load", "global_src_rank", rank)
    mesh, found, tensors = Mesh.one_dimensional([reader]), list[Any](), dict[int, Tensor]()

    class MetadataPickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if not isinstance(obj, Tensor):
                return None
            tensors[id(obj)] = obj
            return id(obj), TensorInfo.of(obj), *_flags(obj)

    class MetadataUnpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            key, info, *kind = pid
            if key not in tensors:
                shard = _with_flags(empty_shard(info.meta), *kind)
                tensors[key] = make_global(shard, ShardingSpec.broadcast(mesh, info.meta))
            return tensors[key]

    def read_metadata() -> bytes:
        found.append(read())
        MetadataPickler(buffer := io.BytesIO()).dump(found[0])
        return buffer.getvalue()

    content = run_on_one_rank("load", reader, read_metadata)
    if not mesh.has_this_rank:
        return MetadataUnpickler(io.BytesIO(content)).load()
    for x in tensors.values():
        make_global(x, ShardingSpec.broadcast(mesh, x._desc))
    return found[0]
