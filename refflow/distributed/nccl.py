"""Transfers between GPUs through NCCL, if it is installed and each rank has its own GPU.

The ranks set up NCCL through MPI. Before each transfer they also check through MPI that all have
made the same call, because NCCL would hang or mix up their data. The transfer is then queued on the
current stream.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow._cuda.kernels.table import backend
from refflow._cuda.runtime import driver, residency
from refflow._cuda.runtime.launch import current_stream_handle
from refflow._cuda.runtime.libraries import Library, LibraryError
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import TensorMeta
from refflow.distributed.agreement import CallSignature
from refflow.distributed.communication import ReduceOp, Transfer, communicate
from refflow.distributed.errors import DistBackendError
from refflow.distributed.groups import ProcessGroup
from refflow.ops.creation.from_data import from_numpy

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
            raise DistBackendError(
                f"NCCL failed: {error}. Set REFFLOW_NCCL=0 to use MPI instead"
            ) from None


library = _Nccl()


def reduces(dtype: dtypes.dtype) -> bool:
    return dtype.is_inexact or dtype is dtypes.bool or dtype.name in _TYPES


def connect(group: ProcessGroup, where: device) -> int | None:
    """Returns a communicator for the group, or None on every rank if any cannot use NCCL."""
    gpu = driver.gpu(where.index)
    missing = bytes(hashlib.sha256().digest_size)
    gpus = _all_gather(group, missing if library.functions is None else _identity(group, gpu))
    if missing in gpus or len(set(gpus)) < len(gpus):
        return None
    gpu.enter()
    unique_id, communicator = _UniqueId(), ctypes.c_void_p()
    if group.rank() == 0:
        library.call("ncclGetUniqueId", ctypes.byref(unique_id))
    unique_id = _UniqueId.from_buffer_copy(_all_gather(group, bytes(unique_id))[0])
    library.call(
        "ncclCommInitRank", ctypes.byref(communicator), group.size(), unique_id, group.rank()
    )
    return communicator.value


def _identity(group: ProcessGroup, gpu: Any) -> bytes:
    """Identifies a GPU. Its index is not enough, because each rank may see different GPUs."""
    host = group.job.hosts[group.job.rank]
    identity = host, os.environ.get("CUDA_VISIBLE_DEVICES"), gpu.index
    return hashlib.sha256(repr(identity).encode()).digest()


def _all_gather(group: ProcessGroup, data: bytes) -> list[bytes]:
    """Gathers equally long byte strings from all ranks through MPI."""
    how, name = Transfer("Allgather"), "init_process_group"
    sent = np.frombuffer(bytearray(data), np.uint8)
    received = np.empty((group.size(), len(data)), np.uint8)
    signature = how.signature(name, group, [from_numpy(sent)], [])
    how.start(name, group, signature, [sent], [received]).wait()
    return [row.tobytes() for row in received]


@backend.implements(communicate)
def _kernel(
    result: TensorMeta,
    sources: Sequence[TensorMeta],
    targets: Sequence[TensorMeta],
    *,
    name: str,
    how: Transfer,
    signature: CallSignature,
    group: ProcessGroup,
    nccl: int | None,
) -> Kernel | None:
    if nccl is None:
        return None
    gpu = residency.gpu_for([result])

    def kernel(unused: Tensor, *tensors: Tensor) -> None:
        Transfer("Barrier").start(name, group, signature).wait()
        gpu.enter()
        allocations = [residency.to_read(x) if x.numel() else None for x in tensors]
        buffers = [
            (
                ctypes.c_void_p(allocation and allocation.address),
                ctypes.c_size_t(x.numel()),
                _TYPES[x.dtype.name],
            )
            for x, allocation in zip(tensors, allocations, strict=True)
        ]
        comm_and_stream = ctypes.c_void_p(nccl), ctypes.c_void_p(current_stream_handle())
        _enqueue(how, buffers[: len(sources)], buffers[len(sources) :], comm_and_stream)
        for x, allocation in list(zip(tensors, allocations, strict=True))[len(sources) :]:
            if allocation:
                residency.written(x, allocation)

    return kernel


def _enqueue(
    how: Transfer, sources: list[Any], targets: list[Any], comm_and_stream: tuple[Any, Any]
) -> None:
    """Queues the NCCL calls of a transfer. Each buffer is an address, a count and a type."""
    if how.kind == "Exchange":
        library.call("ncclGroupStart")
        for function, buffers, peers in (
            ("ncclSend", sources, how.receivers),
            ("ncclRecv", targets, how.senders),
        ):
            for buffer, peer in zip(buffers, peers, strict=True):
                library.call(function, *buffer, peer, *comm_and_stream)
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
    library.call(function, source[0], target[0], *counted[1:], *rest, *comm_and_stream)
