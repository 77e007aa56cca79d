"""Transfers between GPUs by NCCL, where it is installed and each rank has a GPU of its own.

MPI introduces the ranks. It also checks before each transfer that all have come and agree, because
NCCL would wait for ever or mix up their data. The transfer is then queued on the current stream.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

from refflow._cuda import driver, residency
from refflow._cuda.launch import current_stream_handle
from refflow._cuda.libraries import Library, LibraryError
from refflow._cuda.table import backend
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.devices import device
from refflow.core.layout import Layout
from refflow.core.tensor import Tensor
from refflow.distributed.agreement import Terms
from refflow.distributed.errors import DistBackendError
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.objects import from_all, from_one
from refflow.distributed.transfers import ReduceOp, Transfer, communicate

# ncclDataType_t and ncclRedOp_t
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
_TYPES |= {"float32": 7, "float64": 8}
_OPS = {None: None, ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Nccl(Library):
    name, title = "nccl", "NCCL"

    def means_unsupported(self, status: int) -> bool:
        return False

    def call(self, function: str, *arguments: object) -> None:
        try:
            super().call(function, *arguments)
        except LibraryError as error:
            raise DistBackendError(f"NCCL failed: {error}. REFFLOW_NCCL=0 avoids it") from None


library = _Nccl()


def reduces(dtype: dtypes.dtype) -> bool:
    return dtype.is_inexact or dtype is dtypes.bool or dtype.name in _TYPES


def connect(group: ProcessGroup, where: device) -> int | None:
    """A communicator for the group; or None, on every rank, if one of them cannot take part."""
    gpu = driver.gpu(where.index)
    own = None if library.functions is None else (group.job.hosts[group.job.rank], _identity(gpu))
    gpus = from_all("init_process_group", group, own)
    if None in gpus or len(set(gpus)) < len(gpus):
        return None
    gpu.enter()
    secret, communicator = _UniqueId(), ctypes.c_void_p()
    if group.rank() == 0:
        library.call("ncclGetUniqueId", ctypes.byref(secret))
    secret = _UniqueId.from_buffer_copy(from_one("init_process_group", group, bytes(secret), 0))
    library.call("ncclCommInitRank", ctypes.byref(communicator), group.size(), secret, group.rank())
    return communicator.value


def _identity(gpu: Any) -> object:
    """Its index alone would not do, as each rank may be shown other GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES"), gpu.index


@backend.implements(communicate)
def _kernel(
    result: Layout,
    sources: Sequence[Layout],
    targets: Sequence[Layout],
    *,
    name: str,
    how: Transfer,
    terms: Terms,
    group: ProcessGroup,
    nccl: int | None,
) -> Kernel | None:
    if nccl is None:
        return None
    gpu = residency.gpu_for([result])

    def kernel(unused: Tensor, *tensors: Tensor) -> None:
        Transfer("Barrier").start(name, group, terms).wait()
        gpu.enter()
        places = [residency.to_read(x) if x.numel() else None for x in tensors]
        buffers = [
            (
                ctypes.c_void_p(place and place.address),
                ctypes.c_size_t(x.numel()),
                _TYPES[x.dtype.name],
            )
            for x, place in zip(tensors, places, strict=True)
        ]
        tail = ctypes.c_void_p(nccl), ctypes.c_void_p(current_stream_handle())
        _enqueue(how, buffers[: len(sources)], buffers[len(sources) :], tail)
        for x, place in list(zip(tensors, places, strict=True))[len(sources) :]:
            if place:
                residency.written(x, place)

    return kernel


def _enqueue(how: Transfer, sources: list[Any], targets: list[Any], tail: tuple[Any, Any]) -> None:
    """Each buffer is an address, a count and a type. `tail` is the communicator and the stream."""
    if how.kind == "Exchange":
        library.call("ncclGroupStart")
        for function, buffers, peers in (
            ("ncclSend", sources, how.to),
            ("ncclRecv", targets, how.of),
        ):
            for buffer, peer in zip(buffers, peers, strict=True):
                library.call(function, *buffer, peer, *tail)
        library.call("ncclGroupEnd")
        return
    source, target, op = (sources or targets)[0], (targets or sources)[0], _OPS[how.op]
    calls: dict[str, Any] = {
        "Allreduce": ("ncclAllReduce", source, op),
        "Reduce": ("ncclReduce", source, op, how.root),
        "Bcast": ("ncclBroadcast", source, how.root),
        "Allgather": ("ncclAllGather", source),
        "Reduce_scatter_block": ("ncclReduceScatter", target, op),
    }
    function, counted, *rest = calls[how.kind]
    library.call(function, source[0], target[0], *counted[1:], *rest, *tail)
