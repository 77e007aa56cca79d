"""PartialFC, which trains a classifier with very many classes on a sample of them in each step."""

from __future__ import annotations

from refflow import sbp
from refflow.core.tensor import Tensor, dtypes
from refflow.distributed.job import get_rank
from refflow.distributed.sharding.redistribution import empty_shard
from refflow.distributed.sharding.spec import Mesh, Shard, ShardingSpec
from refflow.distributed.sharding.tensor import GlobalTensor, from_shard
from refflow.nn.modules.module import Module
from refflow.ops.random.uniform_and_normal import randperm
from refflow.ops.reductions.searching import isin, searchsorted
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import cat

_NAME = "distributed_partial_fc_sample"


def distributed_partial_fc_sample(
    weight: Tensor, label: Tensor, num_sample: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Samples classes, and returns `mapped_label`, `sampled_label` and `sampled_weight`.

    Each rank samples the same number of its own rows of `weight`. It takes those that `label` names
    first, in ascending order, and then others at random. `sampled_weight` is
    `weight[sampled_label]` and has a gradient, and `sampled_label[mapped_label]` equals `label`.
    Local tensors are treated as a job of one rank.
    """
    _check(weight, label, num_sample)
    if not (isinstance(weight, GlobalTensor) and isinstance(label, GlobalTensor)):
        count = _samples_per_rank(label, [(0, len(weight))], num_sample)
        sampled = _sample(label, 0, len(weight), count)
        return _positions(sampled, label), sampled, weight[sampled]
    mesh, where = weight._spec.mesh, weight.placement
    split, broadcast = ([each] * len(mesh.shape) for each in (sbp.split(0), sbp.broadcast))
    weight, labels = weight.to_global(sbp=split), label._full_tensor().to(weight.device)
    by_rows = ShardingSpec(mesh, (0,) * len(mesh.shape), contiguous_like(weight, weight.shape))
    ranges = {rank: by_rows.box(rank)[0] for rank in mesh.ranks}
    count = _samples_per_rank(labels, list(ranges.values()), num_sample)
    if mesh.has_this_rank:
        start, stop = ranges[get_rank()]
        sampled = _sample(labels, start, stop, count)
        rows = weight.to_local()[sampled - start]
    else:
        sampled = empty_shard(labels._desc)
        rows = empty_shard(weight._desc, [weight.to_local()])
    sampled_label = _split_by_rows(sampled, mesh, (num_sample,))
    mapped = _positions(sampled_label.to_global(sbp=broadcast), label.to_global(where, broadcast))
    return mapped, sampled_label, _split_by_rows(rows, mesh, (num_sample, weight.shape[1]))


def _check(weight: Tensor, label: Tensor, num_sample: int) -> None:
    if not (isinstance(weight, Tensor) and isinstance(label, Tensor)):
        raise TypeError(f"{_NAME}(): weight and label must be tensors")
    if weight.ndim != 2 or label.ndim != 1 or label.dtype not in (dtypes.int32, dtypes.int64):
        raise ValueError(
            f"{_NAME}(): weight must be a matrix and label a vector of int32 or int64, not shape "
            f"{tuple(weight.shape)} and {label.dtype.name} of shape {tuple(label.shape)}"
        )
    if weight.is_global != label.is_global:
        raise RuntimeError(f"{_NAME}(): weight and label must be both global or both local")
    if isinstance(num_sample, bool) or not isinstance(num_sample, int) or num_sample < 1:
        raise ValueError(f"{_NAME}(): num_sample must be a positive int, not {num_sample!r}")


def _samples_per_rank(labels: Tensor, ranges: list[tuple[int, int]], total: int) -> int:
    """Returns how many classes each rank samples.

    Every rank checks the ranges of all ranks, so that they all raise the same error.
    """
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
                f"{stop - 1}, but there are {stop - start} of them and label names {needed}"
            )
    return count


def _sample(labels: Tensor, start: int, stop: int, count: int) -> Tensor:
    named = labels[(labels >= start) & (labels < stop)].unique()
    shuffled = randperm(stop - start, dtype=labels.dtype, device=labels.device)[:count] + start
    return cat([named, shuffled[~isin(shuffled, named)]])[:count]


def _positions(sampled: Tensor, labels: Tensor) -> Tensor:
    ordered, order = sampled.sort()
    return order[searchsorted(ordered, labels.contiguous())].to(labels.dtype)


def _split_by_rows(shard: Tensor, mesh: Mesh, shape: tuple[int, ...]) -> Tensor:
    return from_shard(
        Shard(shard, ShardingSpec(mesh, (0,) * len(mesh.shape), contiguous_like(shard, shape)))
    )


class DistributedPariticalFCSample(Module):
    """The layer form of `distributed_partial_fc_sample`. The misspelled name is OneFlow's."""

    _shown = ("num_sample",)

    def __init__(self, num_sample: int) -> None:
        super().__init__()
        self.num_sample = num_sample

    def forward(self, weight: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return distributed_partial_fc_sample(weight, label, self.num_sample)
