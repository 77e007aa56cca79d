"""Which of a primitive's signatures to run it by: on each axis, the one that sends least."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from refflow.core.call import Call
from refflow.core.layout import Layout
from refflow.distributed.sharding import rules
from refflow.distributed.sharding.spreads import PARTIAL, SHARED, WHOLE, Mesh, Spread, Way

_choices: dict[Hashable, Choice] = {}
_MOST_CHOICES = 4096  # of about a kilobyte each
_SLICING, _MISSED_WISH = 1e-3, 1e-1  # they send nothing, and only break ties

Ways = tuple[Way, ...]


class Choice(NamedTuple):
    operands: list[Spread]
    results: list[Spread]


def choose(call: Call, mesh: Mesh, held: tuple[Ways, ...], wish: Ways | None) -> Choice:
    """`held` is how the operands lie, and `wish` how the result is to lie in the end."""
    key = call.key(), mesh, held, wish
    if (found := _choices.get(key)) is None:
        if len(_choices) >= _MOST_CHOICES:
            _choices.clear()
        found = _choices[key] = _cheapest(call, mesh, held, wish)
    return found


def _cheapest(call: Call, mesh: Mesh, held: Sequence[Ways], wish: Ways | None) -> Choice:
    options: list[list[Way]] = [[WHOLE] * len(call.layouts)]
    if all(layout.numel for layout in call.layouts):
        options += [[*operands, *results] for operands, results in rules.signatures(call)]
    layouts = [*call.inputs, *call.results]
    chosen: list[list[Way]] = []
    for axis, size in enumerate(mesh.shape):
        costs = []
        for ways in options:
            pairs = zip(held, ways, layouts, strict=False)
            cost = sum(_cost(old[axis], new, x, size) for old, new, x in pairs)
            if wish and ways[-1] != wish[axis]:
                cost += _cost(ways[-1], wish[axis], layouts[-1], size) + _MISSED_WISH
            costs.append(cost if _divides([*chosen, ways], layouts, mesh) else float("inf"))
        chosen.append(options[costs.index(min(costs))])
    columns = zip(zip(*chosen, strict=True), layouts, strict=True)
    spreads = [Spread(mesh, ways, layout) for ways, layout in columns]
    return Choice(spreads[: len(held)], spreads[len(held) :])


def _cost(old: Way, new: Way, layout: Layout, ranks: int) -> float:
    """About how many bytes each rank receives."""
    if old == new or (old == WHOLE and new == SHARED):
        return 0
    if old == WHOLE:
        return _SLICING
    nbytes = layout.numel * layout.dtype.itemsize
    if old == PARTIAL:
        return 2 * nbytes + _SLICING * (new != WHOLE)
    return nbytes / ranks if isinstance(new, int) and ranks > 1 else nbytes


def _divides(axes: Sequence[Sequence[Way]], layouts: Sequence[Layout], mesh: Mesh) -> bool:
    """Whether no piece is empty, and dims that are split together are cut in the same places."""
    for ways in axes:
        splits = [(at, way) for at, way in enumerate(ways) if isinstance(way, int)]
        sizes = {layouts[at].shape[dim] for at, dim in splits}
        for at, dim in splits:
            parts = prod(n for n, each in zip(mesh.shape, axes, strict=False) if each[at] == dim)
            if min(sizes) < parts or (len(sizes) > 1 and any(size % parts for size in sizes)):
                return False
    return True
