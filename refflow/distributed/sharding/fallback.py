"""Runs an op that cannot be traced because it reads values. Each rank gets the full operands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refflow.core.autograd import view_history
from refflow.core.dispatch.op import OPS
from refflow.core.dispatch.primitive import Effect
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, devices
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.job import get_rank
from refflow.distributed.objects import run_on_one_rank
from refflow.distributed.sharding.gathered_views import prepare_write, write_back
from refflow.distributed.sharding.redistribution import (
    empty_shard,
    mesh_broadcast,
    redistribute_shard,
)
from refflow.distributed.sharding.spec import Mesh, Shard, ShardingSpec
from refflow.distributed.sharding.tensor_info import TensorInfo
from refflow.ops.creation.factories import empty

_STRIDING = {OPS["as_strided"], OPS["as_strided_copy"], OPS["as_strided_scatter"]}
_SLICE_INVERSE = OPS["slice_inverse"]
_MUTATING = {op for name, op in OPS.items() if name.endswith("_") and not name.endswith("__")}
_MUTATING.add(OPS["Tensor.__setitem__"])


class _Report(NamedTuple):
    """What the ranks outside the mesh need to know about a call that they did not run."""

    returned: Any  # The return value, with placeholders for its tensors.
    # For each result: the operand whose memory it shares, and whether it is that operand itself.
    results: list[tuple[TensorInfo, int | None, bool]]
    written: list[int]  # The positions of the operands that were written to.
    # The operands that got new memory or a new layout, each with the operand that owns the memory.
    replaced: dict[int, tuple[TensorInfo, int | None]]


class Outcome(NamedTuple):
    returned: Any
    results: list[Shard]
    replaced: dict[int, Shard]


def run(
    func: Callable[..., Any], args: Any, kwargs: Any, shards: list[Shard], mesh: Mesh
) -> Outcome:
    """Gathers the operands and runs the op. A result that is an operand is that same `Shard`."""
    op = getattr(func, "op", None)
    if op in _STRIDING and not shards[0].spec.meta.is_dense:
        raise RuntimeError("cannot restride a global view that has gaps in memory; clone it first")
    if op is _SLICE_INVERSE:
        raise RuntimeError(
            "a global tensor has only its local shard in memory; call to_local() first"
        )
    if shards and _is_in_place(func):
        prepare_write(shards[0])
    gathered = [redistribute_shard(x, ShardingSpec.broadcast(mesh, x.spec.meta)) for x in shards]
    operands, outputs = [x.local for x in gathered], list[Tensor]()

    def compute() -> _Report:
        local_args, local_kwargs = replace_tensors([args, kwargs], iter(operands))
        return _call(func, local_args, local_kwargs, operands, outputs, mesh)

    if len(mesh.ranks) == len(Mesh.world().ranks):
        report = compute()
    else:
        report = _on_members(func.__name__, mesh, compute)
    if not mesh.has_this_rank:
        outputs = [_empty_result(info, operands) for info, _, _ in report.results]
        for at in report.written:
            operands[at].copy_(empty_shard(operands[at]._desc, operands))
    for at in report.written:
        write_back(gathered[at])
    replaced = {}
    for at, (info, owner) in report.replaced.items():
        if is_grad_enabled():
            view_history.check_recordable(shards[at].local)
        replaced[at] = _broadcast_shard(
            operands[at], info, mesh, None if owner is None else gathered[owner]
        )
    results = [
        shards[at or 0]
        if is_operand
        else _broadcast_shard(x, info, mesh, None if at is None else gathered[at])
        for x, (info, at, is_operand) in zip(outputs, report.results, strict=True)
    ]
    return Outcome(report.returned, results, replaced)


def _is_in_place(func: Any) -> bool:
    """Whether the op writes to its first operand. The version cannot tell: `apply_` keeps it."""
    return hasattr(func, "op") and (func.writes or func.op in _MUTATING)


def _on_members(name: str, mesh: Mesh, compute: Callable[[], _Report]) -> _Report:
    """Runs `compute` on every rank of the mesh. The first reports to the ranks outside it."""
    own = None
    try:
        own = compute() if mesh.has_this_rank and get_rank() != mesh.ranks[0] else None
    finally:
        report: _Report = run_on_one_rank(name, mesh.ranks[0], compute)
    return own or report


def _call(
    func: Any, args: Any, kwargs: Any, operands: list[Tensor], outputs: list[Tensor], mesh: Mesh
) -> _Report:
    def broadcast_draws(launch: Launch, tensors: Sequence[Tensor]) -> None:
        launch.run(tensors)
        if launch.call.primitive.effect is Effect.RANDOM:
            mesh_broadcast(tensors[0], mesh)

    before = [(x._version, (x._storage, x._offset, x._desc)) for x in operands]
    with kernel_mode(broadcast_draws):
        returned = func(*args, **kwargs)
    written, replaced = [], {}
    for at, (x, (version, memory)) in enumerate(zip(operands, before, strict=True)):
        if (x._storage, x._offset, x._desc) != memory:
            owners = (other for other, (_, was) in enumerate(before) if was[0] is x._storage)
            replaced[at] = TensorInfo.of(x), next(owners, None)
        elif x._version != version or (not at and _is_in_place(func)):
            written.append(at)
    outputs += tensors_in(returned)
    results = []
    for x in outputs:
        sharers = [at for at, each in enumerate(operands) if each._storage is x._storage]
        same = [at for at in sharers if operands[at] is x]
        results.append((TensorInfo.of(x), next(iter(same + sharers), None), bool(same)))
    placeholders = itertools.repeat(empty(0, device=devices.CPU))
    return _Report(replace_tensors(returned, placeholders), results, written, replaced)


def _empty_result(info: TensorInfo, operands: Sequence[Tensor]) -> Tensor:
    result = empty_shard(info.meta, operands if info.requires_grad else ())
    return result.requires_grad_(info.requires_grad)


def _broadcast_shard(x: Tensor, info: TensorInfo, mesh: Mesh, base: Shard | None = None) -> Shard:
    meta = x._desc if mesh.has_this_rank else info.meta
    return Shard(x, ShardingSpec.broadcast(mesh, meta), base.origin if base else None)
