"""Transfers between GPUs through NCCL, if it is installed and each rank has its own GPU.

The ranks set up NCCL through MPI. They also check through MPI that all have made the same call,
because NCCL would hang or mix up their data. Nobody waits for that check: once it has passed, the
transfer is queued on a stream of NCCL's own, and other streams go on until `wait` is called.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from refflow._cuda.kernels.table import backend
from refflow._cuda.runtime import driver, ordering, residency
from refflow._cuda.runtime.libraries import Library
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import TensorMeta
from refflow.distributed.agreement import CallSignature, check_collective
from refflow.distributed.communication import ReduceOp, Transfer, communicate
from refflow.distributed.errors import DistBackendError
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Steps, Work
from refflow.ops.creation.from_data import from_numpy

# ncclDataType_t, ncclRedOp_t and ncclResult_t
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
_TYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_OPS = {ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3, ReduceOp.AVG: 4}
_SUCCESS, _IN_PROGRESS = 0, 7
_UUID_BYTES = 16
_HIGH_PRIORITY = -1  # A transfer needs few blocks, and should not queue behind a large kernel's.


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Nccl(Library):
    title, module = "NCCL", "cuda.pathfinder"

    def open(self, module: Any) -> Any:
        return ctypes.CDLL(module.load_nvidia_dynamic_lib("nccl").abs_path)

    def read_version(self, api: Any) -> int:
        api.ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
        return version.value

    def call(self, function: str, *arguments: object) -> None:
        """A plain int is passed as a C `int`, so wider ones need a ctypes object."""
        if status := getattr(self.api, function)(*arguments):
            raise _failure(f"{function} returned the status {status}")

    def check(self, communicator: int) -> None:
        """Raises if a transfer has failed after it was queued, such as when a link broke."""
        handle, status = ctypes.c_void_p(communicator), ctypes.c_int()
        if communicator not in _aborted:
            self.call("ncclCommGetAsyncError", handle, ctypes.byref(status))
            if status.value in (_SUCCESS, _IN_PROGRESS):
                return
            _aborted[communicator] = status.value
            self.call("ncclCommAbort", handle)  # Otherwise its kernels would never end.
        raise _failure(f"a transfer ended with the status {_aborted[communicator]}")


def _failure(cause: str) -> DistBackendError:
    return DistBackendError(f"NCCL failed: {cause}. Set REFFLOW_NCCL=0 to use MPI instead")


library = _Nccl()
_aborted: dict[int, int] = {}  # The status with which each failed communicator ended.


def reduces(dtype: dtypes.dtype) -> bool:
    return dtype.is_inexact or dtype is dtypes.bool or dtype.name in _TYPES


def connect(group: ProcessGroup, where: device) -> int | None:
    """Returns a communicator for the group, or None on every rank if any cannot use NCCL."""
    gpu = driver.gpu(where.index)
    missing, (uuid,) = bytes(_UUID_BYTES), gpu.call("cuDeviceGetUuid", gpu.index)
    # An index would not identify a GPU, because each rank may see different ones.
    gpus = _all_gather(group, bytes(uuid.bytes) if library.is_available() else missing)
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

    def kernel(unused: Tensor, *tensors: Tensor) -> None:
        sent, received = tensors[: len(sources)], tensors[len(sources) :]
        start(name, how, signature, group, nccl, result.device, sent, received).wait()

    return kernel


@cache
def _stream_on(gpu: driver.Gpu) -> int:
    return ordering.side_stream(gpu, _HIGH_PRIORITY)


def start(
    name: str,
    how: Transfer,
    signature: CallSignature,
    group: ProcessGroup,
    communicator: int,
    where: device,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> Work:
    """Starts a transfer of 1-d tensors. Its `wait` makes the thread's stream wait, not the host."""
    gpu = driver.gpu_of(where)
    stream, tensors = _stream_on(gpu), [*sources, *targets]
    places = [residency.to_read(x) if x.numel() else None for x in tensors]
    for at, place in enumerate(places):
        if place:
            place.buffer.note_use(gpu, stream)
            if at >= len(sources):
                residency.written(tensors[at], place)
    ready, done = ordering.DriverEvent(gpu).record(gpu.stream), ordering.DriverEvent(gpu)

    def steps() -> Steps:
        yield from check_collective(group, signature)
        library.check(communicator)
        buffers = [
            (
                ctypes.c_void_p(place and place.address),
                ctypes.c_size_t(len(x)),
                _TYPES[x.dtype.name],
            )
            for x, place in zip(tensors, places, strict=True)
        ]
        gpu.enter()
        ready.hold_back(gpu, stream)
        comm_and_stream = ctypes.c_void_p(communicator), ctypes.c_void_p(stream)
        _enqueue(how, buffers[: len(sources)], buffers[len(sources) :], comm_and_stream)
        done.record(stream)
        return None

    def join() -> None:
        ordering.unqueued.discard(work.wait)
        library.check(communicator)
        done.hold_back(gpu, gpu.stream)

    work = group.start_work(name, steps(), is_collective=True)
    ordering.unqueued.add(work.wait)
    return work.on_completion(join, is_deferred=True)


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
    source, target, op = (sources or targets)[0], (targets or sources)[0], how.op and _OPS[how.op]
    calls: dict[str, Any] = {
        "Allreduce": ("ncclAllReduce", source, op),
        "Reduce": ("ncclReduce", source, op, how.root),
        "Bcast": ("ncclBroadcast", source, how.root),
        "Allgather": ("ncclAllGather", source),
        "Reduce_scatter_block": ("ncclReduceScatter", target, op),
    }
    function, counted, *rest = calls[how.kind]
    library.call(function, source[0], target[0], *counted[1:], *rest, *comm_and_stream)
