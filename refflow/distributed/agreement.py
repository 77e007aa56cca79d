"""Checks that the ranks make matching calls, before any tensor is written.

MPI checks nothing: it would sum floats with integers, or take a broadcast for a reduction.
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

from refflow.core.storage import Array
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.work import Message, MismatchError, Steps

_OFFER = struct.Struct("64sqq")  # the content, its size in bytes, and the tag that it travels by
_REPLY = struct.Struct("64s")


class Terms(NamedTuple):
    """What one rank means to do in a transfer. Ranks are those of the world."""

    shared: tuple[
        tuple[str, str], ...
    ]  # each aspect that must be equal on all ranks, and its value
    sends: tuple[tuple[int, str], ...] = ()  # in an exchange, each receiver and its content
    expects: tuple[tuple[int | None, str], ...] = ()  # likewise each sender; None for any


def agree_on_collective(group: ProcessGroup, terms: Terms) -> Steps:
    """Raises the same error on every member unless their terms match. It is also a barrier.

    While all is well, this costs one reduction of 8 bytes: see `_checksum`.
    """
    mpi, comm, others = group.job.mpi, group.comm, group.others
    following = group.ranks[(group.rank() + 1) % group.size()]
    total = np.array([_checksum(terms, group.job.rank, following)], np.uint64)
    yield [Message(comm.Iallreduce(mpi.IN_PLACE, total, mpi.BXOR), others)]
    if not total[0]:
        return None
    own = np.frombuffer(pickle.dumps(terms), np.uint8)
    size, sizes = np.array([len(own)]), np.empty(group.size(), int)
    yield [Message(comm.Iallgather(size, sizes), others)]
    joined = np.empty(sizes.sum(), np.uint8)
    yield [Message(comm.Iallgatherv(own, [joined, sizes.tolist()]), others)]
    everyones = [pickle.loads(each.data) for each in np.split(joined, sizes.cumsum()[:-1])]
    raise MismatchError(next(_differences(dict(zip(group.ranks, everyones, strict=True)))))


@lru_cache(maxsize=1 << 10)
def _checksum(terms: Terms, rank: int, following: int) -> int:
    """The XOR of the hashes of this rank's claims.

    If the ranks agree, each claim is made twice, so the XOR over all ranks is 0. Sender and
    receiver both claim a message, and a rank claims the shared terms for itself and for the next.
    """
    claims: list[object] = [(rank, terms.shared), (following, terms.shared)]
    claims += [(rank, receiver, content) for receiver, content in terms.sends]
    claims += [(sender, rank, content) for sender, content in terms.expects]
    hashes = (hashlib.blake2b(repr(claim).encode(), digest_size=8) for claim in claims)
    return reduce(xor, (int.from_bytes(each.digest()) for each in hashes))


def _differences(terms_by_rank: dict[int, Terms]) -> Iterator[str]:
    (first, model), *others = terms_by_rank.items()
    for rank, terms in others:
        for (aspect, a), (_, b) in zip(model.shared, terms.shared, strict=True):
            if a != b:
                yield f"the ranks differ in the {aspect}: {a} on rank {first}, {b} on rank {rank}"
    for sender, terms in terms_by_rank.items():
        sends = dict(terms.sends)
        for receiver, theirs in terms_by_rank.items():
            sent = sends.get(receiver, "nothing")
            if sent != (expected := dict(theirs.expects).get(sender, "nothing")):
                yield _unexpected(sender, sent, receiver, expected)


def _unexpected(sender: int, sent: str, receiver: int, expected: str) -> str:
    return f"rank {sender} sends {sent} to rank {receiver}, which expects {expected}"


def send_message(group: ProcessGroup, terms: Terms, data: Array, tag: int) -> Steps:
    """Offers the content under `tag`, and learns from the reply what the receiver expects.

    The data sets out at once under a tag of its own, so that it moves while this rank computes.
    """
    job, ((receiver, sent),) = group.job, terms.sends
    data_tag, reply = job.new_tag_pair(), bytearray(_REPLY.size)
    offer = _OFFER.pack(sent.encode(), data.nbytes, data_tag)
    requests = (
        group.comm.Isend(offer, group.ranks.index(receiver), tag),
        job.control.Isend(data, receiver, data_tag),
        job.control.Irecv(reply, receiver, data_tag + 1),
    )
    yield [Message(request, [receiver]) for request in requests]
    if sent != (expected := _text(reply)):
        raise MismatchError(_unexpected(job.rank, sent, receiver, expected))
    return None


def receive_message(group: ProcessGroup, terms: Terms, data: Array, tag: int) -> Steps:
    """The other side of `send_message`. Its result is the sender's rank in the group."""
    job, ((sender, expected),) = group.job, terms.expects
    source = job.mpi.ANY_SOURCE if sender is None else group.ranks.index(sender)
    offer, status = bytearray(_OFFER.size), job.mpi.Status()
    candidates: Sequence[int] = group.others if sender is None else [sender]
    yield [Message(group.comm.Irecv(offer, source, tag), candidates, status)]
    content, nbytes, data_tag = _OFFER.unpack(offer)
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
