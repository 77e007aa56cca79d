"""The kinds of MPI transfer, and the one primitive that performs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Effect, Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.distributed.agreement import (
    CallSignature,
    check_collective,
    receive_message,
    send_message,
)
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Message, Steps, Work


class ReduceOp(Enum):
    SUM = auto()
    AVG = auto()
    PRODUCT = auto()
    MIN = auto()
    MAX = auto()
    BAND = auto()
    BOR = auto()
    BXOR = auto()


@dataclass(frozen=True)
class Transfer:
    """Describes an MPI operation, which `kind` names as MPI does. Its ranks are group ranks."""

    kind: str  # Allreduce, Reduce, Bcast, Allgather, Reduce_scatter_block, Barrier or Exchange
    op: ReduceOp | None = None
    root: int = 0
    # An exchange sends each source to a receiver, and fills each target from a sender (None: any).
    receivers: tuple[int, ...] = ()
    senders: tuple[int | None, ...] = ()
    tag: int | None = None  # Is set for a point-to-point message.
    sizes: tuple[int, ...] = ()  # For a padded reduce-scatter, the sizes before padding.

    def signature(
        self,
        name: str,
        group: ProcessGroup,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        uses_nccl: bool = False,
    ) -> CallSignature:
        """Returns the description of this call that is checked against those of the other ranks."""
        first = None if self.kind == "Exchange" else next(iter([*sources, *targets]), None)
        size = "none" if first is None else _count(first)
        shared = {
            "collective": f"{name}()",
            "kind of transfer": self.kind,
            "dtype": "none" if first is None else first.dtype.name,
            "size": f"parts of {list(self.sizes)} elements" if self.sizes else size,
            "reduction": str(self.op),
            "root": f"rank {group.ranks[self.root]}",
            "transport": "NCCL, for CUDA tensors," if uses_nccl else "MPI",
        }
        sends = [
            (group.ranks[peer], _content(x))
            for peer, x in zip(self.receivers, sources, strict=False)
        ]
        expects = [
            (None if peer is None else group.ranks[peer], _content(x))
            for peer, x in zip(self.senders, targets, strict=False)
        ]
        return CallSignature(tuple(shared.items()), tuple(sends), tuple(expects))

    def start(
        self,
        name: str,
        group: ProcessGroup,
        signature: CallSignature,
        sources: Sequence[Array] = (),
        targets: Sequence[Array] = (),
    ) -> Work:
        """Starts the transfer, beginning with the check that the calls of the ranks match."""
        if self.tag is not None:
            side = send_message if sources else receive_message
            return group.start_work(
                name, side(group, signature, [*sources, *targets][0], self.tag + 1)
            )

        def steps() -> Steps:
            yield from check_collective(group, signature)
            return (yield from self.steps(group, sources, targets))

        return group.start_work(name, steps(), is_collective=True)

    def steps(
        self, group: ProcessGroup, sources: Sequence[Array], targets: Sequence[Array]
    ) -> Steps:
        """Moves the data of a collective, without that check."""
        mpi, comm = group.job.mpi, group.comm
        op = self.op and getattr(mpi, "PROD" if self.op is ReduceOp.PRODUCT else self.op.name)
        buffers = [*sources, *targets]
        match self.kind:
            case "Barrier":  # Checking the signatures has synchronised the ranks.
                return None
            case "Exchange":
                sides = (comm.Irecv, targets, self.senders), (comm.Isend, sources, self.receivers)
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


@primitive(Rounding.EXACT, effect=Effect.COMMUNICATION, mutates=["targets"])
def communicate(
    sources: list[Array],
    targets: list[Array],
    *,
    name: str,
    how: Transfer,
    signature: CallSignature,
    group: ProcessGroup,
    nccl: Any,
) -> Array:
    """Performs a transfer of 1-d buffers and waits for it. The result is an unused dummy byte."""
    how.start(name, group, signature, sources, targets).wait()
    return np.zeros((), np.uint8)
