"""Grids and combinations of the elements of vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.tensor import from_array
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import same_dtype
from refflow.ops.shape.broadcasting import parse_tensor_varargs
from refflow.ops.shape.joining import stack


@op()
def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """Builds coordinate grids from vectors.

    Grid `i` repeats vector `i` along all the other dims, and "xy" indexing swaps the first two
    dims.

    >>> rows, columns = refflow.meshgrid(refflow.arange(2), refflow.arange(3), indexing="ij")
    >>> columns
    tensor([[0, 1, 2],
            [0, 1, 2]])
    """
    vectors = parse_tensor_varargs(tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    if not vectors or any(x.ndim > 1 for x in vectors):
        raise RuntimeError(
            f"needs 0D or 1D tensors, not shapes {[tuple(x.shape) for x in vectors]}"
        )
    same_dtype(**{f"tensor {position}": x for position, x in enumerate(vectors)})
    shape = [x.numel() for x in vectors]
    alone = [
        x.view(replace_dim([1] * len(shape), dim, shape[dim])) for dim, x in enumerate(vectors)
    ]
    grids = tuple(x.expand(shape) for x in alone)
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and len(grids) > 1 else grids


@op()
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Returns the Cartesian product of vectors, one combination per row.

    A single vector is returned as it is.
    """
    if any(x.ndim != 1 for x in tensors):
        raise RuntimeError(f"needs 1D tensors, not shapes {[tuple(x.shape) for x in tensors]}")
    grids = meshgrid(tensors)
    return tensors[0] if len(tensors) == 1 else stack([grid.flatten() for grid in grids], 1)


@op()
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Returns every combination of `r` elements of a vector, one per row."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"needs a 1D tensor and r >= 0, not shape {tuple(input.shape)} and {r}")
    if input.is_meta and r:
        count = math.comb(len(input) + (r - 1) * with_replacement, r)
        return input[input.new_empty((count, r), dtype=dtypes.int64)]
    pick = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = np.array(list(pick(range(len(input)), r)), np.int64)
    return input[from_array(places.reshape(-1, r))] if r else input.new_empty(0)
