"""Point-to-point transfers of tensors. `dst` and `src` are global ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refflow.core.tensor import Tensor
from refflow.distributed.collectives import check_tensors, skip_on_non_members
from refflow.distributed.groups import Group, ProcessGroup, require_group, resolve_peer
from refflow.distributed.transfers import Transfer, transfer
from refflow.distributed.work import Work


def _message(
    name: str, tensor: Tensor, other: int | None, group: ProcessGroup, tag: int, waits: bool
) -> Work:
    check_tensors(name, tensor=tensor)
    if not 0 <= tag < (limit := group.job.tag_limit):
        raise ValueError(f"{name}(): tag must be from 0 to {limit - 1}, not {tag}")
    if other == group.rank() and waits:
        raise ValueError(f"{name}(): rank {group.job.rank} would wait for itself")
    if other is not None and name.endswith("send"):
        how = Transfer("Exchange", receivers=(other,), tag=tag)
        return transfer(name, how, group, [tensor], [], waits)
    return transfer(
        name, Transfer("Exchange", senders=(other,), tag=tag), group, [], [tensor], waits
    )


@skip_on_non_members
def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends a tensor. Returns once the matching `recv` has begun and the tensor may be reused."""
    group = require_group(group)
    _message("send", tensor, resolve_peer(group, "dst", dst, group_dst), group, tag, waits=True)


@skip_on_non_members
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Starts a `send` and returns its `Work`."""
    group = require_group(group)
    return _message(
        "isend", tensor, resolve_peer(group, "dst", dst, group_dst), group, tag, waits=False
    )


@skip_on_non_members
def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Receives a tensor from `src`, or by default from any rank. Returns the sender's rank."""
    group = require_group(group)
    other = None if src is group_src is None else resolve_peer(group, "src", src, group_src)
    work = _message("recv", tensor, other, group, tag, waits=other is not None)
    work.wait()
    return group.ranks[(work.source or 0) if other is None else other]


@skip_on_non_members
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    """Starts a `recv` and returns its `Work`."""
    group = require_group(group)
    other = None if src is group_src is None else resolve_peer(group, "src", src, group_src)
    return _message("irecv", tensor, other, group, tag, waits=False)


@dataclass
class P2POp:
    """Describes one call of `isend` or `irecv`, for `batch_isend_irecv`."""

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
