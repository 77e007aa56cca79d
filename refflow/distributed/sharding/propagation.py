"""Sharding propagation: picks for each mesh axis the signature that communicates the least."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from refflow.core.dispatch.call import Call
from refflow.core.tensor.metadata import TensorMeta
from refflow.distributed.sharding.spec import (
    BROADCAST,
    BROADCAST_PARTIAL_GRAD,
    PARTIAL_SUM,
    AxisSbp,
    Mesh,
    NdSbp,
    ShardingSpec,
)
from refflow.transforms.signatures import signatures

_strategies: dict[Hashable, Strategy] = {}
_MAX_STRATEGIES = 4096  # Each takes about a kilobyte.
_SLICING, _NOT_PREFERRED = 1e-3, 1e-1  # These small costs only break ties.


class Strategy(NamedTuple):
    """The specs that the operands must be redistributed to, and those that the results get."""

    operands: list[ShardingSpec]
    results: list[ShardingSpec]


def select_strategy(
    call: Call, mesh: Mesh, current: tuple[NdSbp, ...], preferred: NdSbp | None
) -> Strategy:
    """Returns the cheapest strategy for a call.

    `current` has the sbp of each operand, and `preferred` the one that the result will be converted
    to, if any.
    """
    key = call.key(), mesh, current, preferred
    if (found := _strategies.get(key)) is None:
        if len(_strategies) >= _MAX_STRATEGIES:
            _strategies.clear()
        found = _strategies[key] = _cheapest(call, mesh, current, preferred)
    return found


def _cheapest(
    call: Call, mesh: Mesh, current: Sequence[NdSbp], preferred: NdSbp | None
) -> Strategy:
    options: list[list[AxisSbp]] = [[BROADCAST] * len(call.metas)]
    if all(meta.numel for meta in call.metas):
        options += [[*operands, *results] for operands, results in signatures(call)]
    metas = [*call.inputs, *call.results]
    chosen: list[list[AxisSbp]] = []
    for axis, size in enumerate(mesh.shape):
        costs = []
        for signature in options:
            pairs = zip(current, signature, metas, strict=False)
            cost = sum(_cost(old[axis], new, x, size) for old, new, x in pairs)
            if preferred and signature[-1] != preferred[axis]:
                cost += _cost(signature[-1], preferred[axis], metas[-1], size) + _NOT_PREFERRED
            costs.append(cost if _can_split([*chosen, signature], metas, mesh) else float("inf"))
        chosen.append(options[costs.index(min(costs))])
    columns = zip(zip(*chosen, strict=True), metas, strict=True)
    specs = [ShardingSpec(mesh, nd_sbp, meta) for nd_sbp, meta in columns]
    return Strategy(specs[: len(current)], specs[len(current) :])


def _cost(old: AxisSbp, new: AxisSbp, meta: TensorMeta, ranks: int) -> float:
    """Estimates how many bytes each rank receives when an operand changes its sbp."""
    if old == new or (old == BROADCAST and new == BROADCAST_PARTIAL_GRAD):
        return 0
    if old == BROADCAST:
        return _SLICING
    nbytes = meta.numel * meta.dtype.itemsize
    if old == PARTIAL_SUM:
        return 2 * nbytes + _SLICING * (new != BROADCAST)
    return nbytes / ranks if isinstance(new, int) and ranks > 1 else nbytes


def _can_split(axes: Sequence[Sequence[AxisSbp]], metas: Sequence[TensorMeta], mesh: Mesh) -> bool:
    """Whether no shard is empty, and dims that are split together have matching boundaries."""
    for signature in axes:
        splits = [(at, sbp) for at, sbp in enumerate(signature) if isinstance(sbp, int)]
        sizes = {metas[at].shape[dim] for at, dim in splits}
        for at, dim in splits:
            parts = prod(n for n, each in zip(mesh.shape, axes, strict=False) if each[at] == dim)
            if min(sizes) < parts or (len(sizes) > 1 and any(size % parts for size in sizes)):
                return False
    return True
