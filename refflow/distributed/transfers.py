"""The few ways in which data moves between ranks, and the one primitive that moves it.

All else in this package prepares tensors with ordinary ops and ends in `transfer`. A transfer that
is waited for at once is a primitive, so that a captured graph repeats it.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.capturing import refuse
from refflow.core.devices import CPU, device
from refflow.core.layout import dense
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.distributed.agreement import Terms, agree_on_collective, receive_message, send_message
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Message, Steps, Work
from refflow.ops.complex_parts import view_as_real
from refflow.ops.creation import empty


class ReduceOp(Enum):
    SUM = auto()
    AVG = auto()
    PRODUCT = auto()
    MIN = auto()
    MAX = auto()
    BAND = auto()
    BOR = auto()
    BXOR = auto()


_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_ON_BOOLS = {ReduceOp.SUM: ReduceOp.MAX}  # which keeps each byte 0 or 1


@dataclass(frozen=True)
class Transfer:
    """One of MPI's collectives, by its name there. `root` is a rank in the group."""

    kind: str  # Allreduce, Reduce, Bcast, Allgather, Reduce_scatter_block, Barrier or Exchange
    op: ReduceOp | None = None
    root: int = 0
    # An exchange sends each source to a peer, and receives each target from one; None for any.
    to: tuple[int, ...] = ()
    of: tuple[int | None, ...] = ()
    tag: int | None = None  # of a user's own message, in which only two ranks take part
    sizes: tuple[int, ...] = ()  # of a reduce-scatter whose parts were padded to one length

    def terms(
        self, name: str, group: ProcessGroup, sources: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> Terms:
        """What the other ranks must agree with."""
        first = None if self.kind == "Exchange" else next(iter([*sources, *targets]), None)
        size = "none" if first is None else _count(first)
        shared = {
            "collective": f"{name}()",
            "kind of transfer": self.kind,
            "dtype": "none" if first is None else first.dtype.name,
            "size": f"parts of {list(self.sizes)} elements" if self.sizes else size,
            "reduction": str(self.op),
            "root": f"rank {group.ranks[self.root]}",
        }
        sends = [
            (group.ranks[peer], _content(x)) for peer, x in zip(self.to, sources, strict=False)
        ]
        expects = [
            (None if peer is None else group.ranks[peer], _content(x))
            for peer, x in zip(self.of, targets, strict=False)
        ]
        return Terms(tuple(shared.items()), tuple(sends), tuple(expects))

    def start(
        self,
        name: str,
        group: ProcessGroup,
        terms: Terms,
        sources: Sequence[Array] = (),
        targets: Sequence[Array] = (),
    ) -> Work:
        if self.tag is not None:
            side = send_message if sources else receive_message
            return group.work(name, side(group, terms, [*sources, *targets][0], self.tag + 1))

        def steps() -> Steps:
            yield from agree_on_collective(group, terms)
            return (yield from self.steps(group, sources, targets))

        return group.work(name, steps(), is_collective=True)

    def steps(
        self, group: ProcessGroup, sources: Sequence[Array], targets: Sequence[Array]
    ) -> Steps:
        """Moves the data of a collective, unchecked."""
        mpi, comm = group.job.mpi, group.comm
        op = self.op and getattr(mpi, "PROD" if self.op is ReduceOp.PRODUCT else self.op.name)
        buffers = [*sources, *targets]
        match self.kind:
            case "Barrier":  # the agreement has been one
                return None
            case "Exchange":
                sides = (comm.Irecv, targets, self.of), (comm.Isend, sources, self.to)
                yield [
                    Message(call(buffer, peer, 0), [group.ranks[peer or 0]])
                    for call, arrays, peers in sides
                    for buffer, peer in zip(arrays, peers, strict=True)
                ]
                return None
            case "Allreduce":
                request = comm.Iallreduce(mpi.IN_PLACE, *buffers, op)
            case "Reduce":
                pair = (mpi.IN_PLACE, *targets) if targets else (*sources, None)
                request = comm.Ireduce(*pair, op, self.root)
            case "Bcast":
                request = comm.Ibcast(*buffers, self.root)
            case "Reduce_scatter_block":
                request = comm.Ireduce_scatter_block(*buffers, op)
            case _:
                request = comm.Iallgather(*buffers)
        yield [Message(request, group.others)]
        return None


def _count(x: Tensor) -> str:
    return f"{x.numel()} element" + "s" * (x.numel() != 1)


def _content(x: Tensor) -> str:
    return f"{_count(x)} of {x.dtype.name}"


@primitive(Kind.COMMUNICATES, updates=["targets"])
def communicate(
    sources: list[Array],
    targets: list[Array],
    *,
    name: str,
    how: Transfer,
    terms: Terms,
    group: ProcessGroup,
    nccl: Any,
) -> Array:
    """Takes vectors. The result is one byte that nobody needs."""
    how.start(name, group, terms, sources, targets).wait()
    return np.zeros((), np.uint8)


def transfer(
    name: str,
    how: Transfer,
    group: ProcessGroup,
    sources: Sequence[Tensor] = (),
    targets: Sequence[Tensor] = (),
    waits: bool = True,
    where: device | None = None,
) -> Work:
    """Sends `sources` and fills `targets`, whatever their strides and dtypes, unseen by autograd.

    `where` is the device to send from, by default that of the first tensor. All ranks must agree
    on its type.
    """
    given = [*sources, *targets]
    where = where or (given[0].device if given else CPU)
    averages, terms = how.op is ReduceOp.AVG, how.terms(name, group, sources, targets)
    if how.op:
        how = Transfer(how.kind, _reduction(name, how.op, given[0].dtype), how.root)
    nccl = _nccl_for(how, group, where, given)
    route = "transport", "NCCL, for CUDA tensors," if nccl else "MPI"
    terms = terms._replace(shared=(*terms.shared, route))
    where = where if nccl or waits else CPU
    reads_targets = how.kind in ("Allreduce", "Reduce")
    sent = [_staged(x, where, how, True) for x in sources]
    written = {id(x._storage) for x in targets}
    sent = [x.clone() if id(x._storage) in written else x for x in sent]
    received = [_staged(x, where, how, reads_targets) for x in targets]

    def finish() -> None:
        for target, staged in zip(targets, received, strict=True):
            if averages:
                staged.div_(group.size())
            if staged._storage is not target._storage:
                target.data.copy_(staged)

    vectors = [[_vector(x, how) for x in each] for each in (sent, received)]
    if nccl or waits:
        result = dense((), dtypes.uint8, where)
        communicate(result, *vectors, name=name, how=how, terms=terms, group=group, nccl=nccl)
        group.finish_earlier()
        work = group.work(name, None)
    else:
        refuse(f"leaves a transfer of {name}() under way, or sends a Python object")
        work = how.start(name, group, terms, *([x.numpy() for x in each] for each in vectors))
        if how.tag is None:
            group.remember(work)
    return work.finishing_with(finish, targets)


def _reduction(name: str, op: ReduceOp, dtype: dtypes.dtype) -> ReduceOp:
    """The one that MPI is to do, on what `_vector` makes of this dtype."""
    if (
        (op in _BITWISE and dtype.is_inexact)
        or (op is ReduceOp.AVG and not dtype.is_inexact)
        or (dtype.is_complex and op not in (ReduceOp.SUM, ReduceOp.AVG))
    ):
        raise ValueError(f"{name}(): {op} is not defined for {dtype.name}")
    if dtype is dtypes.bool:
        return _ON_BOOLS.get(op, op)
    return ReduceOp.SUM if op is ReduceOp.AVG else op


def _staged(x: Tensor, where: device, how: Transfer, is_read: bool) -> Tensor:
    """`x` itself if it can travel as it is. 16-bit floats are reduced in float32."""
    dtype = dtypes.accumulator(x.dtype) if how.op else x.dtype
    if how.op and dtype is dtypes.bool:  # any byte but 0 is true, and MPI works on the bytes
        x = x.ne(False)
    is_plain = x.is_contiguous() and not (x.is_conj() or x.is_neg())
    if is_plain and x.device is where and x.dtype is dtype:
        return x.data
    staged = empty(x.shape, dtype=dtype, device=where)
    return staged.copy_(x.data) if is_read else staged


def _vector(x: Tensor, how: Transfer) -> Tensor:
    """What only moves, moves as bytes."""
    x = x.as_strided([x.numel()], [1]) if x.numel() < 2 else x.view(-1)
    if how.op and x.dtype is not dtypes.bool:
        return view_as_real(x).view(-1) if x.is_complex() else x
    return x.view(dtypes.uint8)


def _nccl_for(how: Transfer, group: ProcessGroup, where: device, given: Sequence[Tensor]) -> Any:
    """NCCL's communicator, if this transfer can go that way. Every member decides alike."""
    if where.type != "cuda" or how.tag is not None or how.op in _BITWISE:
        return None
    nccl = importlib.import_module("refflow.distributed.nccl")
    if how.op and not nccl.reduces(given[0].dtype):
        return None
    if where not in group.nccl:
        group.nccl[where] = nccl.connect(group, where)
    return group.nccl[where]
