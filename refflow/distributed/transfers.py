"""Moves tensors between ranks. Everything else in this package ends in a call of `transfer`.

`transfer` stages tensors in contiguous buffers with ordinary ops. A blocking transfer then runs as
a primitive, so that a captured graph can replay it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.dispatch.queues import note_side_effect, open_queues
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU, device
from refflow.core.tensor.metadata import dense
from refflow.distributed.communication import (
    ReduceOp as ReduceOp,
    Transfer as Transfer,
    communicate,
)
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Work
from refflow.ops.creation.factories import empty
from refflow.ops.pointwise.complex_numbers import view_as_real

_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_ON_BOOLS = {ReduceOp.SUM: ReduceOp.MAX}  # A sum would give bytes other than 0 and 1.


def transfer(
    name: str,
    how: Transfer,
    group: ProcessGroup,
    sources: Sequence[Tensor] = (),
    targets: Sequence[Tensor] = (),
    waits: bool = True,
    where: device | None = None,
) -> Work:
    """Sends `sources` and fills `targets`, with any strides. Autograd does not record it.

    `where` is the device to send from, by default that of the first tensor. Its type must be the
    same on all ranks.
    """
    given = [*sources, *targets]
    where = where or (given[0].device if given else CPU)
    requested, averages = how, how.op is ReduceOp.AVG
    if how.op:
        how = Transfer(how.kind, _reduction(name, how.op, given[0].dtype), how.root)
    nccl = _nccl_for(how, group, where, given)
    if nccl and averages:  # It divides first, so that a sum of 16-bit floats cannot overflow.
        how, averages = Transfer(how.kind, ReduceOp.AVG, how.root), False
    signature = requested.signature(name, group, sources, targets, uses_nccl=bool(nccl))
    where = where if nccl or waits else CPU
    reads_targets = how.kind in ("Allreduce", "Reduce")
    sent = [_staged(x, where, how, True, not nccl) for x in sources]
    written = {id(x._storage) for x in targets}
    sent = [x.clone() if id(x._storage) in written else x for x in sent]
    received = [_staged(x, where, how, reads_targets, not nccl) for x in targets]

    def finish() -> None:
        for target, staged in zip(targets, received, strict=True):
            if averages:
                staged.div_(group.size())
            if staged._storage is not target._storage:
                target.data.copy_(staged)

    vectors = [[_vector(x, how) for x in each] for each in (sent, received)]
    if nccl and not waits and not open_queues:
        from refflow.distributed.nccl import start

        work = start(name, how, signature, group, nccl, where, *vectors)
        group.track_async_work(work)
    elif nccl or waits:
        result = dense((), dtypes.uint8, where)
        communicate(
            result, *vectors, name=name, how=how, signature=signature, group=group, nccl=nccl
        )
        group.complete_async_work()
        work = group.start_work(name, None)
    else:
        note_side_effect(f"starts an asynchronous {name}(), or sends a Python object")
        work = how.start(name, group, signature, *([x.numpy() for x in each] for each in vectors))
        if how.tag is None:
            group.track_async_work(work)
    return work.on_completion(finish, targets)


def _reduction(name: str, op: ReduceOp, dtype: dtypes.dtype) -> ReduceOp:
    """Returns the reduction that MPI must apply to the buffers of tensors of this dtype."""
    if (
        (op in _BITWISE and dtype.is_inexact)
        or (op is ReduceOp.AVG and not dtype.is_inexact)
        or (dtype.is_complex and op not in (ReduceOp.SUM, ReduceOp.AVG))
    ):
        raise ValueError(f"{name}(): {op} is not defined for {dtype.name}")
    if dtype is dtypes.bool:
        return _ON_BOOLS.get(op, op)
    return ReduceOp.SUM if op is ReduceOp.AVG else op


def _staged(x: Tensor, where: device, how: Transfer, is_read: bool, by_mpi: bool) -> Tensor:
    """Returns `x` if it can be sent as it is, or else a buffer. MPI reduces no 16-bit floats."""
    is_reducible = x.dtype in (dtypes.float16, dtypes.bfloat16) and not by_mpi
    dtype = dtypes.accumulator(x.dtype) if how.op and not is_reducible else x.dtype
    if how.op and dtype is dtypes.bool:  # MPI reduces the raw bytes, so make each 0 or 1.
        x = x.ne(False)
    is_plain = x.is_contiguous() and not (x.is_conj() or x.is_neg())
    if is_plain and x.device is where and x.dtype is dtype:
        return x.data
    staged = empty(x.shape, dtype=dtype, device=where)
    return staged.copy_(x.data) if is_read else staged


def _vector(x: Tensor, how: Transfer) -> Tensor:
    """Returns a 1-d view of `x` for MPI. Data that is not reduced is sent as bytes."""
    x = x.as_strided([x.numel()], [1]) if x.numel() < 2 else x.view(-1)
    if how.op and x.dtype is not dtypes.bool:
        return view_as_real(x).view(-1) if x.is_complex() else x
    return x.view(dtypes.uint8)


def _nccl_for(how: Transfer, group: ProcessGroup, where: device, given: Sequence[Tensor]) -> Any:
    """Returns the NCCL communicator if this transfer can use one. All members decide the same."""
    if where.type != "cuda" or how.tag is not None or how.op in _BITWISE:
        return None
    from refflow.distributed import nccl  # It needs CUDA's bindings, which are optional.

    if how.op and not nccl.reduces(given[0].dtype):
        return None
    if where not in group.nccl:
        group.nccl[where] = nccl.connect(group, where)
    return group.nccl[where]
