"""PartialFC: training a classifier of very many classes on a sample of them in each step."""

from __future__ import annotations

from refflow import sbp
from refflow.core import dtypes
from refflow.core.tensor import Tensor
from refflow.distributed.sharding.moving import absent
from refflow.distributed.sharding.spreads import Mesh, Piece, Spread, own_rank
from refflow.distributed.sharding.tensor import GlobalTensor, global_from
from refflow.nn.modules.module import Module
from refflow.ops.joining import cat
from refflow.ops.random import randperm
from refflow.ops.rules.layouts import fresh
from refflow.ops.searching import isin, searchsorted

_NAME = "distributed_partial_fc_sample"


def distributed_partial_fc_sample(
    weight: Tensor, label: Tensor, num_sample: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `mapped_label`, `sampled_label` and `sampled_weight`.

    Each rank samples equally many of its own rows of `weight`: first those that `label` names,
    ascending, then others at random. `sampled_weight` is `weight[sampled_label]`, with a gradient,
    and `sampled_label[mapped_label]` is `label`. Local tensors count as those of one rank.
    """
    _check(weight, label, num_sample)
    if not (isinstance(weight, GlobalTensor) and isinstance(label, GlobalTensor)):
        sampled = _sample(label, 0, len(weight), _share(label, [(0, len(weight))], num_sample))
        return _places(sampled, label), sampled, weight[sampled]
    mesh, where = weight._spread.mesh, weight.placement
    split, whole = ([each] * len(mesh.shape) for each in (sbp.split(0), sbp.broadcast))
    weight, labels = weight.to_global(sbp=split), label._everywhere().to(weight.device)
    by_rows = Spread(mesh, (0,) * len(mesh.shape), fresh(weight, weight.shape))
    ranges = {rank: by_rows.box(rank)[0] for rank in mesh.ranks}
    count = _share(labels, list(ranges.values()), num_sample)
    if mesh.is_here:
        start, stop = ranges[own_rank()]
        sampled = _sample(labels, start, stop, count)
        rows = weight.to_local()[sampled - start]
    else:
        sampled, rows = absent(labels._layout), absent(weight._layout, [weight.to_local()])
    sampled_label = _stacked(sampled, mesh, (num_sample,))
    mapped = _places(sampled_label.to_global(sbp=whole), label.to_global(where, whole))
    return mapped, sampled_label, _stacked(rows, mesh, (num_sample, weight.shape[1]))


def _check(weight: Tensor, label: Tensor, num_sample: int) -> None:
    if not (isinstance(weight, Tensor) and isinstance(label, Tensor)):
        raise TypeError(f"{_NAME}(): weight and label must be tensors")
    if weight.ndim != 2 or label.ndim != 1 or label.dtype not in (dtypes.int32, dtypes.int64):
        raise ValueError(
            f"{_NAME}(): needs a matrix and a vector of int32 or int64, not shape "
            f"{tuple(weight.shape)} and {label.dtype.name} of shape {tuple(label.shape)}"
        )
    if weight.is_global != label.is_global:
        raise RuntimeError(f"{_NAME}(): weight and label must be both global or both local")
    if isinstance(num_sample, bool) or not isinstance(num_sample, int) or num_sample < 1:
        raise ValueError(f"{_NAME}(): num_sample must be a positive int, not {num_sample!r}")


def _share(labels: Tensor, ranges: list[tuple[int, int]], total: int) -> int:
    """How many classes each rank samples. Every rank checks them all, so that all raise."""
    count, rest = divmod(total, len(ranges))
    if rest:
        raise ValueError(f"{_NAME}(): {len(ranges)} ranks cannot share num_sample={total}")
    named, classes = labels.unique(), max(stop for _, stop in ranges)
    if len(wrong := named[(named < 0) | (named >= classes)]):
        raise IndexError(f"{_NAME}(): label {wrong[0].item()} is not among {classes} classes")
    for start, stop in ranges:
        needed = int(((named >= start) & (named < stop)).sum())
        if not needed <= count <= stop - start:
            raise ValueError(
                f"{_NAME}(): num_sample={total} takes {count} of the classes {start} to "
                f"{stop - 1}, which are {stop - start}, and of which label names {needed}"
            )
    return count


def _sample(labels: Tensor, start: int, stop: int, count: int) -> Tensor:
    named = labels[(labels >= start) & (labels < stop)].unique()
    shuffled = randperm(stop - start, dtype=labels.dtype, device=labels.device)[:count] + start
    return cat([named, shuffled[~isin(shuffled, named)]])[:count]


def _places(sampled: Tensor, labels: Tensor) -> Tensor:
    ordered, order = sampled.sort()
    return order[searchsorted(ordered, labels.contiguous())].to(labels.dtype)


def _stacked(piece: Tensor, mesh: Mesh, shape: tuple[int, ...]) -> Tensor:
    return global_from(Piece(piece, Spread(mesh, (0,) * len(mesh.shape), fresh(piece, shape))))


class DistributedPariticalFCSample(Module):
    """`distributed_partial_fc_sample` as a layer, under OneFlow's spelling."""

    _shown = ("num_sample",)

    def __init__(self, num_sample: int) -> None:
        super().__init__()
        self.num_sample = num_sample

    def forward(self, weight: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return distributed_partial_fc_sample(weight, label, self.num_sample)
