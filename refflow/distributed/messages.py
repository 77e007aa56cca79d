"""Sending a tensor from one rank to another. `dst` and `src` are ranks of the world."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refflow.core.tensor import Tensor
from refflow.distributed.collectives import check, members_only
from refflow.distributed.groups import Group, ProcessGroup, peer, required
from refflow.distributed.transfers import Transfer, transfer
from refflow.distributed.work import Work


def _message(
    name: str, tensor: Tensor, other: int | None, group: ProcessGroup, tag: int, waits: bool
) -> Work:
    check(name, tensor=tensor)
    if not 0 <= tag < (limit := group.job.tag_limit):
        raise ValueError(f"{name}(): tag must be from 0 to {limit - 1}, not {tag}")
    if other == group.rank() and waits:
        raise ValueError(f"{name}(): rank {group.job.rank} would wait for itself")
    if other is not None and name.endswith("send"):
        how = Transfer("Exchange", to=(other,), tag=tag)
        return transfer(name, how, group, [tensor], [], waits)
    return transfer(name, Transfer("Exchange", of=(other,), tag=tag), group, [], [tensor], waits)


@members_only
def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Returns once the receiver has asked for the tensor, and the tensor may be changed again."""
    group = required(group)
    _message("send", tensor, peer(group, "dst", dst, group_dst), group, tag, waits=True)


@members_only
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    group = required(group)
    return _message("isend", tensor, peer(group, "dst", dst, group_dst), group, tag, waits=False)


@members_only
def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Fills the tensor, by default from whoever sends first. Returns the sender."""
    group = required(group)
    other = None if src is group_src is None else peer(group, "src", src, group_src)
    work = _message("recv", tensor, other, group, tag, waits=other is not None)
    work.wait()
    return group.ranks[(work.source or 0) if other is None else other]


@members_only
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    group = required(group)
    other = None if src is group_src is None else peer(group, "src", src, group_src)
    return _message("irecv", tensor, other, group, tag, waits=False)


@dataclass
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Work]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError(f"P2POp(): op must be isend or irecv, not {self.op!r}")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    return [p.op(p.tensor, p.peer, p.group, p.tag, p.group_peer) for p in p2p_op_list]
