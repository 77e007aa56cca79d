"""Running a primitive on this rank's pieces. Most need only the layouts of their results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

from refflow.core.call import Call
from refflow.core.layout import Layout, Shape
from refflow.core.primitive import Fused, Kind, Primitive
from refflow.core.tensor import Tensor
from refflow.distributed import batch_norm as synced
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.sharding.choosing import Choice
from refflow.distributed.sharding.moving import absent, agree, nothing_like
from refflow.distributed.sharding.spreads import Spread, own_rank
from refflow.ops import reductions, views
from refflow.ops.complex_parts import view_as_complex, view_as_real
from refflow.ops.gathering import take
from refflow.ops.nn import normalization
from refflow.ops.rules.layouts import fresh

Results = Sequence[Tensor]


def run(call: Call, choice: Choice, flat: Sequence[Tensor], is_fresh: bool) -> Results:
    """With `is_fresh`, the results need not have the very strides that the call states."""
    primitive, mesh = call.primitive, choice.results[0].mesh
    layouts = [_layout(each, is_fresh) for each in choice.results]
    operands = call.group(flat)
    if special := _SPECIAL.get(primitive):
        found = special(choice, layouts[0], *operands, **call.attributes)
        if found is not None:
            return [found] if isinstance(found, Tensor) else found
    if isinstance(primitive, Fused):
        returned = primitive(*operands, **call.attributes)
        return returned if isinstance(returned, tuple) else [returned]
    results = primitive.several(layouts, *operands, **call.attributes)
    for each in results if primitive.kind is Kind.DRAWS else ():
        agree(each, mesh)
    return results


def run_outside(call: Call, flat: Sequence[Tensor]) -> Results:
    """On a rank that is not in the mesh."""
    primitive = call.primitive
    if primitive.kind is Kind.DRAWS and not flat:  # so that generators which agree go on agreeing
        primitive.several(call.results, **call.attributes)
    traced = [x for x, name in zip(flat, call.owners, strict=True) if primitive.rules.covers(name)]
    if primitive.kind is Kind.VIEW and traced and flat[0].dtype is call.results[0].dtype:
        return [flat[0].view(flat[0].shape) for _ in call.results]
    return [absent(layout, traced) for layout in call.results]


def _layout(spread: Spread, is_fresh: bool) -> Layout:
    piece = spread.piece_layout()
    return piece if is_fresh or piece.shape != spread.layout.shape else spread.layout


def _reshape(choice: Choice, result: Layout, x: Tensor, **_: Any) -> Tensor:
    return x.reshape(result.shape)


def _expand(choice: Choice, result: Layout, x: Tensor, **_: Any) -> Tensor:
    return x.expand(result.shape)


def _mean(choice: Choice, result: Layout, x: Tensor, dims: Shape) -> Tensor | None:
    """Each piece's mean, weighted by its share of the elements."""
    own, all = (prod(each.shape[dim] for dim in dims) for each in (x, choice.operands[0].layout))
    if own == all:
        return None
    mean = x.mean(dims, dtype=result.dtype).reshape(result.shape)
    if mean.is_complex():  # part by part, or one that is infinite would spoil the other
        return view_as_complex(view_as_real(mean) * (own / all))
    return mean * (own / all)


def _take(
    choice: Choice, result: Layout, x: Tensor, indices: list[Tensor], first: int, wraps: bool
) -> Tensor | None:
    """Of a table that is split by rows, each rank looks up its own and leaves the others out."""
    whole, box = choice.operands[0].layout.shape, choice.operands[0].box(own_rank())
    after = first + len(indices)
    if x.shape[first:after] == whole[first:after]:
        return None
    places, verdicts = [], []
    for index, rows, (start, stop) in zip(indices, whole[first:], box[first:], strict=False):
        stand_in = index.new_zeros(()).expand(rows)  # for which the same indices are out of range
        take(fresh(index, index.shape), stand_in, [index], first=0, wraps=wraps)
        own = index % rows - start
        verdicts.append((own >= 0) & (own < stop - start))
        places.append(own.where(verdicts[-1], 0))
    found = take(result, x, places, first=first, wraps=False)
    is_own = reduce(operator.and_, verdicts)[..., *[None] * (x.ndim - after)]
    return found.where(is_own, nothing_like(found))


def _sharing_a_batch(spread: Spread) -> ProcessGroup | None:
    """The ranks that hold other values of this rank's channels."""
    splits = [a for a, way in enumerate(spread.ways) if isinstance(way, int) and way != 1]
    return spread.mesh.group(splits) if prod(spread.mesh.shape[a] for a in splits) > 1 else None


def _batch_statistics(
    choice: Choice, result: Layout, x: Tensor, *running: Any, momentum: float
) -> Results | None:
    if not (group := _sharing_a_batch(choice.operands[0])):
        return None
    count, mean, var = synced.pooled_statistics(x.detach(), group)
    if running[0] is not None:
        synced.move_running(running[0], running[1], count, mean, var, momentum)
    return mean.to(result.dtype), var.to(result.dtype)


def _batch_norm(
    choice: Choice, result: Layout, x: Tensor, *vectors: Any, eps: float, training: bool
) -> Tensor | None:
    if not training or not (group := _sharing_a_batch(choice.operands[0])):
        return None
    whole, (mean, var, weight, bias) = choice.operands[0].layout, vectors
    count = x.new_full((), whole.numel // whole.shape[1])
    normalised: Tensor = synced.Normalise.apply(x, weight, bias, count, mean, var, eps, group)
    return normalised


_SPECIAL: dict[Primitive, Callable[..., Tensor | Results | None]] = {
    views._reshape: _reshape,
    views._expand: _expand,
    reductions._mean: _mean,
    take: _take,
    normalization._batch_statistics: _batch_statistics,
    normalization._batch_norm: _batch_norm,
}
"""One that returns None leaves the call to the primitive after all."""
