"""Keeps a view that cuts across a split in step with the tensor that it views.

No rank can take such a view of its own shard: one row of a `split(0)` tensor is an example. So the
view is taken of a gathered copy. Reads refresh the copy first, and writes are copied back.
"""

from __future__ import annotations

from refflow.autograd import enable_grad, set_grad_enabled
from refflow.core.state import is_grad_enabled
from refflow.core.tensor.devices import CPU
from refflow.distributed.groups import internal_group
from refflow.distributed.sharding.redistribution import redistribute
from refflow.distributed.sharding.spec import Mesh, Shard
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.ops.creation.from_data import tensor


def refresh_view(shard: Shard) -> None:
    """Updates a gathered copy with everything that has been written to its source.

    All ranks must call it. They decide together whether to gather again, because a single rank may
    have written to its shard.
    """
    if not (origin := shard.origin):
        return
    with enable_grad():  # Reading the values under `no_grad` must not cut the view's history.
        source, copied = origin.shards()
        refresh_view(source)
        changes = tensor(origin.changes(), device=CPU)
        if len(world := Mesh.world().ranks) > 1:
            transfer(
                "to_global",
                Transfer("Allreduce", ReduceOp.MAX),
                internal_group(world),
                [],
                [changes],
            )
        has_new_values, has_new_version = changes.tolist()
        if has_new_values or has_new_version:
            latest = redistribute(source.local, source.spec, copied.spec)
            copied.local.data.copy_(latest.detach())
            if has_new_version:
                copied.local._attach(latest._current_edge())
                copied.local._counter.version += 1
            origin.mark_current()


def prepare_write(shard: Shard) -> None:
    """Refreshes a gathered copy before a write, because all of it is written back afterwards."""
    if shard.origin:
        refresh_view(shard)


def write(target: Shard, value: Shard) -> None:
    target.local.copy_(redistribute(value.local, value.spec, target.spec))
    write_back(target)


def write_back(shard: Shard) -> None:
    """Copies a gathered copy to its source. Does nothing for any other shard."""
    if shard.origin:
        with set_grad_enabled(is_grad_enabled() and shard.local.requires_grad):
            write(*shard.origin.shards())
        shard.origin.mark_current()
