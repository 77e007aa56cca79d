"""Sharding propagation: picks for each mesh axis the signature that communicates the least."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from refflow.core.call import Call
from refflow.core.layout import Layout
from refflow.distributed.sharding import rules
from refflow.distributed.sharding.spec import (
    BROADCAST,
    BROADCAST_PARTIAL_GRAD,
    PARTIAL_SUM,
    AxisSbp,
    Mesh,
    NdSbp,
    ShardingSpec,
)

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
    options: list[list[AxisSbp]] = [[BROADCAST] * len(call.layouts)]
    if all(layout.numel for layout in call.layouts):
        options += [[*operands, *results] for operands, results in rules.signatures(call)]
    layouts = [*call.inputs, *call.results]
    chosen: list[list[AxisSbp]] = []
    for axis, size in enumerate(mesh.shape):
        costs = []
        for signature in options:
            pairs = zip(current, signature, layouts, strict=False)
            cost = sum(_cost(old[axis], new, x, size) for old, new, x in pairs)
            if preferred and signature[-1] != preferred[axis]:
                cost += _cost(signature[-1], preferred[axis], layouts[-1], size) + _NOT_PREFERRED
            costs.append(cost if _can_split([*chosen, signature], layouts, mesh) else float("inf"))
        chosen.append(options[costs.index(min(costs))])
    columns = zip(zip(*chosen, strict=True), layouts, strict=True)
    specs = [ShardingSpec(mesh, nd_sbp, layout) for nd_sbp, layout in columns]
    return Strategy(specs[: len(current)], specs[len(current) :])


def _cost(old: AxisSbp, new: AxisSbp, layout: Layout, ranks: int) -> float:
    """Estimates how many bytes each rank receives when an operand changes its sbp."""
    if old == new or (old == BROADCAST and new == BROADCAST_PARTIAL_GRAD):
        return 0
    if old == BROADCAST:
        return _SLICING
    nbytes = layout.numel * layout.dtype.itemsize
    if old == PARTIAL_SUM:
        return 2 * nbytes + _SLICING * (new != BROADCAST)
    return nbytes / ranks if isinstance(new, int) and ranks > 1 else nbytes


def _can_split(axes: Sequence[Sequence[AxisSbp]], layouts: Sequence[Layout], mesh: Mesh) -> bool:
    """Whether no shard is empty, and dims that are split together have matching boundaries."""
    for signature in axes:
        splits = [(at, sbp) for at, sbp in enumerate(signature) if isinstance(sbp, int)]
        sizes = {layouts[at].shape[dim] for at, dim in splits}
        for at, dim in splits:
            parts = prod(n for n, each in zip(mesh.shape, axes, strict=False) if each[at] == dim)
            if min(sizes) < parts or (len(sizes) > 1 and any(size % parts for size in sizes)):
                return False
    return True
