"""Reductions that skip NaN, that give two results at once, or that hash."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.layout import Shape
from refflow.core.op import Out, op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.reductions import reduce
from refflow.ops.rules.dims import reduced_dims
from refflow.ops.rules.operands import COMPLEX, FLOATS, REALS, require, require_real


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


@op(method=True, out=Out.EXACT | Out.DISJOINT, one_node=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """`amin` and `amax` together."""
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


@op(method=True, out=True)
def nansum(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """`sum`, with NaN counted as 0."""
    require_real(input)
    numbers = input.masked_fill(input.isnan(), 0) if input.is_floating_point() else input
    return numbers.sum(dim, keepdim, dtype=dtype)


@op(method=True, out=True)
def nanmean(
    input: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """`mean` of the values that are not NaN."""
    dtype = dtype or input.dtype
    require(input.dtype, FLOATS + COMPLEX)
    require(dtype, FLOATS + COMPLEX, "a result")
    total = nansum(input.to(dtype), dim, keepdim, dtype=dtypes.accumulator(dtype))
    return (total / (~input.isnan()).sum(dim, keepdim)).to(dtype)


@op(one_node=True)
def var_mean(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` together."""
    variance = input.var(dim, unbiased, keepdim, correction=correction)
    return variance, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@op(one_node=True)
def std_mean(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` together."""
    deviation = input.std(dim, unbiased, keepdim, correction=correction)
    return deviation, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@op(method=True, out=True)
def hash_tensor(
    input: Tensor, dim: Ints | None = (), *, keepdim: bool = False, mode: int = 0
) -> Tensor:
    """The "xor" of the elements' bits as int64 or float64, which is a uint64.

    Order does not count.
    """
    require(input.dtype, REALS)
    if mode:
        raise RuntimeError(f"mode must be 0, not {mode}")
    for each in reduced_dims(dim, input):
        if not input.shape[each]:
            raise (IndexError if dim else RuntimeError)(
                f"dim {each} of shape {tuple(input.shape)} is empty"
            )
    wide = input.detach().to(dtypes.float64 if input.is_floating_point() else dtypes.int64)
    return reduce(_xor, wide.view(dtypes.uint64), dim, keepdim)


@primitive(Kind.MOVES)
def _xor(x: Array, *, dims: Shape) -> Array:
    return np.bitwise_xor.reduce(x, dims)
