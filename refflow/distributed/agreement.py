"""Checks that the ranks make matching calls, before any tensor is written.

MPI does not check this. It would add floats to integers, or match a broadcast with a reduction.
"""

from __future__ import annotations

import hashlib
import pickle
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from operator import xor
from typing import NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Message, MismatchError, Steps

_HEADER = struct.Struct("64sqq")  # A description of the data, its size in bytes, and its tag.
_REPLY = struct.Struct("64s")


class CallSignature(NamedTuple):
    """Describes one rank's side of a transfer. The ranks in it are global ranks."""

    # The properties that must be equal on all ranks, as pairs of a name and a value.
    shared: tuple[tuple[str, str], ...]
    # In an exchange, each receiver with a description of what it is sent.
    sends: tuple[tuple[int, str], ...] = ()
    # Each sender with a description of what it should send. None stands for any sender.
    expects: tuple[tuple[int | None, str], ...] = ()


def check_collective(group: ProcessGroup, signature: CallSignature) -> Steps:
    """Raises the same error on every member unless their signatures match. It is also a barrier.

    When they match, it costs one reduction of 8 bytes: see `_checksum`.
    """
    mpi, comm, others = group.job.mpi, group.comm, group.others
    next_rank = group.ranks[(group.rank() + 1) % group.size()]
    total = np.array([_checksum(signature, group.job.rank, next_rank)], np.uint64)
    yield [Message(comm.Iallreduce(mpi.IN_PLACE, total, mpi.BXOR), others)]
    if not total[0]:
        return None
    own = np.frombuffer(pickle.dumps(signature), np.uint8)
    size, sizes = np.array([len(own)]), np.empty(group.size(), int)
    yield [Message(comm.Iallgather(size, sizes), others)]
    joined = np.empty(sizes.sum(), np.uint8)
    yield [Message(comm.Iallgatherv(own, [joined, sizes.tolist()]), others)]
    gathered = [pickle.loads(each.data) for each in np.split(joined, sizes.cumsum()[:-1])]
    raise MismatchError(next(_differences(dict(zip(group.ranks, gathered, strict=True)))))


@lru_cache(maxsize=1 << 10)
def _checksum(signature: CallSignature, rank: int, next_rank: int) -> int:
    """Returns the XOR of the hashes of this rank's claims about the call.

    If the ranks agree, each claim is made exactly twice, so the XOR over all ranks is 0. Both the
    sender and the receiver claim a message. Each rank claims the shared properties once for itself
    and once for the next rank.
    """
    claims: list[object] = [(rank, signature.shared), (next_rank, signature.shared)]
    claims += [(rank, receiver, content) for receiver, content in signature.sends]
    claims += [(sender, rank, content) for sender, content in signature.expects]
    hashes = (hashlib.blake2b(repr(claim).encode(), digest_size=8) for claim in claims)
    return reduce(xor, (int.from_bytes(each.digest()) for each in hashes))


def _differences(signatures: dict[int, CallSignature]) -> Iterator[str]:
    (first, reference), *others = signatures.items()
    for rank, signature in others:
        for (aspect, a), (_, b) in zip(reference.shared, signature.shared, strict=True):
            if a != b:
                yield f"the ranks differ in the {aspect}: {a} on rank {first}, {b} on rank {rank}"
    for sender, signature in signatures.items():
        sends = dict(signature.sends)
        for receiver, theirs in signatures.items():
            sent = sends.get(receiver, "nothing")
            if sent != (expected := dict(theirs.expects).get(sender, "nothing")):
                yield _unexpected(sender, sent, receiver, expected)


def _unexpected(sender: int, sent: str, receiver: int, expected: str) -> str:
    return f"rank {sender} sends {sent} to rank {receiver}, which expects {expected}"


def send_message(group: ProcessGroup, signature: CallSignature, data: Array, tag: int) -> Steps:
    """Sends a header under `tag`, and raises if the receiver replies that it expects other data.

    The data is sent at once under a separate tag, so that it moves while this rank computes.
    """
    job, ((receiver, sent),) = group.job, signature.sends
    data_tag, reply = job.new_tag_pair(), bytearray(_REPLY.size)
    header = _HEADER.pack(sent.encode(), data.nbytes, data_tag)
    requests = (
        group.comm.Isend(header, group.ranks.index(receiver), tag),
        job.control.Isend(data, receiver, data_tag),
        job.control.Irecv(reply, receiver, data_tag + 1),
    )
    yield [Message(request, [receiver]) for request in requests]
    if sent != (expected := _text(reply)):
        raise MismatchError(_unexpected(job.rank, sent, receiver, expected))
    return None


def receive_message(group: ProcessGroup, signature: CallSignature, data: Array, tag: int) -> Steps:
    """Receives what `send_message` sends. Returns the sender's rank in the group."""
    job, ((sender, expected),) = group.job, signature.expects
    source = job.mpi.ANY_SOURCE if sender is None else group.ranks.index(sender)
    header, status = bytearray(_HEADER.size), job.mpi.Status()
    candidates: Sequence[int] = group.others if sender is None else [sender]
    yield [Message(group.comm.Irecv(header, source, tag), candidates, status)]
    content, nbytes, data_tag = _HEADER.unpack(header)
    sender, sent = group.ranks[status.source], _text(content)
    requests = (
        job.control.Isend(_REPLY.pack(expected.encode()), sender, data_tag + 1),
        job.control.Irecv(data if sent == expected else bytearray(nbytes), sender, data_tag),
    )
    yield [Message(request, [sender]) for request in requests]
    if sent != expected:
        raise MismatchError(_unexpected(sender, sent, job.rank, expected))
    return int(status.source)


def _text(padded: bytes | bytearray) -> str:
    return padded.rstrip(b"\0").decode()
