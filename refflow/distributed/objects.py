"""Collectives and messages for Python objects. They are pickled, so the ranks must be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from refflow.core.devices import CPU
from refflow.distributed.collectives import members_only, root_list
from refflow.distributed.groups import Group, ProcessGroup, peer, required
from refflow.distributed.transfers import Transfer, transfer
from refflow.ops.from_data import from_numpy


def swap(
    name: str,
    group: ProcessGroup,
    outgoing: Mapping[int, Any],
    senders: Iterable[int | None],
    tag: int | None = None,
    root: int = 0,
) -> dict[int, Any]:
    """Sends each object to the group's rank that is its key. Returns what came, by sender."""
    pickles: dict[int, Any] = {}  # by id, as one object often goes to all
    for item in outgoing.values():
        if id(item) not in pickles:
            pickles[id(item)] = np.frombuffer(bytearray(pickle.dumps(item)), np.uint8)
    contents = [pickles[id(item)] for item in outgoing.values()]

    def move(sources: list[Any], targets: list[Any], of: tuple[int | None, ...]) -> list[int]:
        how = Transfer("Exchange", root=root, to=tuple(outgoing), of=of, tag=tag)
        sent, received = ([from_numpy(array) for array in each] for each in (sources, targets))
        work = transfer(name, how, group, sent, received, waits=False, where=CPU)
        work.wait()
        return [(work.source or 0) if rank is None else rank for rank in of]

    senders = tuple(senders)
    sizes = [np.zeros(1, np.int64) for _ in senders]
    known = move([np.array([len(each)], np.int64) for each in contents], sizes, senders)
    arrived = [np.empty(size[0], np.uint8) for size in sizes]
    move(contents, arrived, tuple(known))
    return {rank: pickle.loads(each.data) for rank, each in zip(known, arrived, strict=True)}


def from_all(name: str, group: ProcessGroup, item: Any) -> list[Any]:
    """Every member's item."""
    everyone = range(group.size())
    return list(swap(name, group, dict.fromkeys(everyone, item), everyone).values())


def from_one(name: str, group: ProcessGroup, item: Any, root: int) -> Any:
    """The root's item."""
    if group.rank() != root:
        return swap(name, group, {}, [root], root=root)[root]
    swap(name, group, {rank: item for rank in range(group.size()) if rank != root}, [], root=root)
    return item


def _fill(name: str, object_list: list[Any], items: list[Any]) -> None:
    if len(object_list) != len(items):
        raise ValueError(f"{name}(): the list has room for {len(object_list)}, not {len(items)}")
    object_list[:] = items


@members_only
def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    _fill("all_gather_object", object_list, from_all("all_gather_object", required(group), obj))


@members_only
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    name, group = "gather_object", required(group)
    root = peer(group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    senders = range(len(root_list(name, "object_gather_list", object_gather_list, group, root)))
    arrived = swap(name, group, {root: obj}, senders, root=root)
    if object_gather_list:
        object_gather_list[:] = arrived.values()


@members_only
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    name, group = "broadcast_object_list", required(group)
    root = peer(group, "src", 0 if src is group_src is None else src, group_src)
    _fill(name, object_list, from_one(name, group, object_list, root))


@members_only
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Rank `i` finds item `i` of the source's list at the head of its own."""
    name, group = "scatter_object_list", required(group)
    if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
        raise ValueError(f"{name}(): scatter_object_output_list must be a list with room for one")
    root = peer(group, "src", 0 if src is group_src is None else src, group_src)
    given = scatter_object_input_list if root == group.rank() else None
    items = root_list(name, "scatter_object_input_list", given, group, root)
    arrived = swap(name, group, dict(enumerate(items)), [root], root=root)
    scatter_object_output_list[0] = arrived[root]


@members_only
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    group = required(group)
    swap("send_object_list", group, {peer(group, "dst", dst, group_dst): object_list}, [], tag=0)


@members_only
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Returns the sender."""
    name, group = "recv_object_list", required(group)
    other = None if src is group_src is None else peer(group, "src", src, group_src)
    ((sender, items),) = swap(name, group, {}, [other], tag=0).items()
    _fill(name, object_list, items)
    return group.ranks[sender]
