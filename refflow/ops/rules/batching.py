"""Batching rules, which say how `vmap` runs a primitive on a whole batch of samples at once.

A rule takes the metadata of the batched result, then the primitive's own arguments. Every operand
has an extra first dim, of the batch's size, or of size 1 if all samples share the operand. The rule
returns the batched result, or None to leave the call to the generic rules.

Most primitives need no rule: `transforms/batching.py` derives one from what they declare.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta

Rule = Callable[..., Any]

RULES: dict[Primitive, Rule] = {}

ALONG_DIMS: set[Primitive] = set()
"""Primitives whose operands have one rank, and that treat all dims but `dim` or `dims` alike."""

LEADING_DIMS: set[Primitive] = set()
"""Primitives that work on the last dims of their operands, and treat all earlier dims alike."""


def batching_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES[primitive] = rule
        return rule

    return register


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Inserts dims of size 1 after the batch dim, so that `x` broadcasts as its samples do."""
    return x if x.ndim >= rank else x[(slice(None), *[None] * (rank - x.ndim))]


def for_each_sample(x: Tensor, size: int) -> Tensor:
    """Expands the batch dim of a shared operand to the size of the batch."""
    return x if x.shape[0] == size else x.expand(size, *x.shape[1:])


def fold(x: Tensor, size: int, dim: int) -> Tensor:
    """Concatenates the samples along their own `dim`, which removes the batch dim."""
    return for_each_sample(x, size).movedim(0, dim).flatten(dim, dim + 1)


def unfold(x: Tensor, result: TensorMeta, dim: int) -> Tensor:
    """Undoes `fold` for a result, given its batched metadata."""
    return x.unflatten(dim, (result.shape[0], result.shape[dim + 1])).movedim(dim, 0)
