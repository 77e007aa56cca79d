"""Collectives and messages for Python objects. They are pickled, so the ranks must be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from refflow.core.tensor.devices import CPU
from refflow.distributed import job
from refflow.distributed.collectives import root_list, skip_on_non_members
from refflow.distributed.groups import (
    Group,
    ProcessGroup,
    internal_group,
    require_group,
    resolve_peer,
)
from refflow.distributed.transfers import Transfer, transfer
from refflow.ops.creation.from_data import from_numpy


def exchange_objects(
    name: str,
    group: ProcessGroup,
    outgoing: Mapping[int, Any],
    senders: Iterable[int | None],
    tag: int | None = None,
    root: int = 0,
) -> dict[int, Any]:
    """Sends each object to the group rank that is its key.

    Returns the objects received, by rank.
    """
    pickles: dict[int, Any] = {}  # Keyed by id, so that each object is pickled once.
    for item in outgoing.values():
        if id(item) not in pickles:
            pickles[id(item)] = np.frombuffer(bytearray(pickle.dumps(item)), np.uint8)
    contents = [pickles[id(item)] for item in outgoing.values()]

    def send_arrays(
        sources: list[Any], targets: list[Any], senders: tuple[int | None, ...]
    ) -> list[int]:
        how = Transfer("Exchange", root=root, receivers=tuple(outgoing), senders=senders, tag=tag)
        sent, received = ([from_numpy(array) for array in each] for each in (sources, targets))
        work = transfer(name, how, group, sent, received, waits=False, where=CPU)
        work.wait()
        return [(work.source or 0) if rank is None else rank for rank in senders]

    senders = tuple(senders)
    sizes = [np.zeros(1, np.int64) for _ in senders]
    known = send_arrays([np.array([len(each)], np.int64) for each in contents], sizes, senders)
    arrived = [np.empty(size[0], np.uint8) for size in sizes]
    send_arrays(contents, arrived, tuple(known))
    return {rank: pickle.loads(each.data) for rank, each in zip(known, arrived, strict=True)}


def all_gather_objects(name: str, group: ProcessGroup, item: Any) -> list[Any]:
    """Returns the items of all members, in the order of their ranks."""
    everyone = range(group.size())
    return list(exchange_objects(name, group, dict.fromkeys(everyone, item), everyone).values())


def broadcast_object(name: str, group: ProcessGroup, item: Any, root: int) -> Any:
    """Returns the root's item on every member."""
    if group.rank() != root:
        return exchange_objects(name, group, {}, [root], root=root)[root]
    exchange_objects(
        name, group, {rank: item for rank in range(group.size()) if rank != root}, [], root=root
    )
    return item


def run_on_one_rank(name: str, root: int, compute: Callable[[], Any]) -> Any:
    """Calls `compute` on `root` alone. Every rank of the job gets its result or its exception."""
    if job.get_world_size() == 1:
        return compute()
    group = internal_group(range(job.get_world_size()))
    try:
        outcome = None, compute() if job.get_rank() == root else None
    except Exception as error:
        broadcast_object(name, group, (error, None), root)
        raise
    failure, value = broadcast_object(name, group, outcome, root)
    if failure:
        raise failure
    return value


def _fill(name: str, object_list: list[Any], items: list[Any]) -> None:
    if len(object_list) != len(items):
        raise ValueError(
            f"{name}(): the list has length {len(object_list)}, but {len(items)} objects arrived"
        )
    object_list[:] = items


@skip_on_non_members
def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    _fill(
        "all_gather_object",
        object_list,
        all_gather_objects("all_gather_object", require_group(group), obj),
    )


@skip_on_non_members
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    name, group = "gather_object", require_group(group)
    root = resolve_peer(group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    senders = range(len(root_list(name, "object_gather_list", object_gather_list, group, root)))
    arrived = exchange_objects(name, group, {root: obj}, senders, root=root)
    if object_gather_list:
        object_gather_list[:] = arrived.values()


@skip_on_non_members
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    name, group = "broadcast_object_list", require_group(group)
    root = resolve_peer(group, "src", 0 if src is group_src is None else src, group_src)
    _fill(name, object_list, broadcast_object(name, group, object_list, root))


@skip_on_non_members
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Stores item `i` of the source's list as the first item of the output list on rank `i`."""
    name, group = "scatter_object_list", require_group(group)
    if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
        raise ValueError(f"{name}(): scatter_object_output_list must be a non-empty list")
    root = resolve_peer(group, "src", 0 if src is group_src is None else src, group_src)
    given = scatter_object_input_list if root == group.rank() else None
    items = root_list(name, "scatter_object_input_list", given, group, root)
    arrived = exchange_objects(name, group, dict(enumerate(items)), [root], root=root)
    scatter_object_output_list[0] = arrived[root]


@skip_on_non_members
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    group = require_group(group)
    exchange_objects(
        "send_object_list",
        group,
        {resolve_peer(group, "dst", dst, group_dst): object_list},
        [],
        tag=0,
    )


@skip_on_non_members
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Fills the list with the objects that a rank sends. Returns the sender's rank."""
    name, group = "recv_object_list", require_group(group)
    other = None if src is group_src is None else resolve_peer(group, "src", src, group_src)
    ((sender, items),) = exchange_objects(name, group, {}, [other], tag=0).items()
    _fill(name, object_list, items)
    return group.ranks[sender]
