"""Ops on segments, which are consecutive runs of unequal lengths along a dim."""

from __future__ import annotations

import itertools
import math

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.creation.ranges import arange
from refflow.ops.reductions.searching import searchsorted
from refflow.ops.rules.dims import replace_dim, wrap_dim
from refflow.ops.rules.operands import FLOATS, INTEGERS, require, same_dtype
from refflow.ops.rules.transforms import may_be_differentiated
from refflow.ops.shape.joining import cat, stack
from refflow.ops.shape.views import piecewise_linear

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@op(in_float32=True)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """Reduces each segment along `axis` with "sum", "mean", "prod", "max" or "min".

    The segments have the given `lengths`, or lie between neighbouring `offsets`. Either tensor has
    the dims of `data` up to `axis`. `initial` is included in every segment, but a mean does not
    count it. With `unsafe`, the lengths need not add up to the size of the dim.
    """
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if reduce not in _IDENTITIES:
        raise RuntimeError(f"reduce must be one of {list(_IDENTITIES)}, not {reduce!r}")
    if indices is not None:
        raise RuntimeError("indices cannot describe the runs; give lengths or offsets")
    require(data.dtype, FLOATS, "data")
    dim = wrap_dim(axis, data)
    bounds = _bounds(data, dim, lengths, offsets, unsafe)
    trailing, runs = [1] * (data.ndim - dim - 1), bounds.shape[-1] - 1

    # Two spare runs, the first and the last, collect what lies outside the bounds.
    places = arange(data.shape[dim], device=data.device).expand(data.shape[: dim + 1])
    run = searchsorted(bounds, places, right=True).view(*places.shape, *trailing).expand_as(data)
    # Otherwise a NaN outside the bounds would get a NaN gradient.
    data = data.where((run > 0) & (run <= runs), 0)
    start = data.new_full(replace_dim(data.shape, dim, runs + 2), _IDENTITIES[reduce])
    combine = "sum" if reduce == "mean" else reduce
    result = start.scatter_reduce(dim, run, data, combine)
    if reduce in ("max", "min") and may_be_differentiated(result):
        result = _mean_of_winners(result.detach(), dim, run, data)
    result = result.narrow(dim, 1, runs).contiguous()

    counts = bounds.diff().view(*bounds.shape[:-1], runs, *trailing)
    if initial is None:
        return result / counts if reduce == "mean" else result
    if reduce in ("max", "min"):
        return result.masked_fill(
            result < initial if reduce == "max" else result > initial, initial
        )
    if reduce == "mean":
        return (result + initial) / counts.clamp(min=1)
    return result * initial if reduce == "prod" else result + initial


def _mean_of_winners(best: Tensor, dim: int, run: Tensor, data: Tensor) -> Tensor:
    """Returns `best`, and shares its gradient among the elements that equal it or are NaN."""
    wins = (data == best.gather(dim, run)) | data.isnan()
    count = run.new_zeros(best.shape).scatter_add(dim, run, wins.long())
    base = best.where(best.isfinite() | (count == 0), 0)  # Finite ties then add up exactly.
    gaps = (base.gather(dim, run) - piecewise_linear(data)).where(wins, 0)
    return base - best.new_zeros(best.shape).scatter_add(dim, run, gaps) / count.clamp(min=1)


def _bounds(
    data: Tensor, dim: int, lengths: Tensor | None, offsets: Tensor | None, unsafe: bool
) -> Tensor:
    """Returns the start of each segment, followed by the end of the last."""
    name, given = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    if given is None:
        raise RuntimeError("needs lengths or offsets")
    require(given.dtype, INTEGERS, name)
    if not data.ndim or given.ndim != dim + 1 or given.shape[:-1] != data.shape[:dim]:
        raise RuntimeError(
            f"{name} of shape {tuple(given.shape)} must end at axis {dim} of data, "
            f"whose shape is {tuple(data.shape)}"
        )
    bounds, size = given.long(), data.shape[dim]
    if offsets is None:
        bounds = cat([bounds.new_zeros(*bounds.shape[:-1], 1), bounds.cumsum(-1)], -1)
        if not unsafe and (bounds[..., -1] != size).any():
            raise RuntimeError(f"lengths must add up to {size}, not {bounds[..., -1].tolist()}")
    _check_bounds(bounds, size, name)
    return bounds


def _check_bounds(bounds: Tensor, size: int, name: str) -> None:
    if (bounds.diff() < 0).any() or (bounds < 0).any() or (bounds > size).any():
        raise RuntimeError(f"{name} must mark ascending places from 0 to {size}: {bounds.tolist()}")


_ROW_ALIGNMENT = 16  # In bytes.


@op("nn.functional.")
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Computes one matrix product per group, as a mixture of experts needs.

    A 3-d operand has a matrix for each group. A 2-d one is cut into groups that end at `offs`: the
    rows of `mat_a`, the columns of `mat_b`, or the inner dim if both are 2-d. Results beyond the
    last group are 0. As in PyTorch, the result's rows start at multiples of 16 bytes.
    """
    same_dtype(mat_a=mat_a, mat_b=mat_b)
    if mat_a.dtype not in (dtypes.float32, dtypes.float16, dtypes.bfloat16):
        raise RuntimeError(f"needs floats of 16 or 32 bits, not {mat_a.dtype.name}")
    if bias is not None or out_dtype not in (None, mat_a.dtype):
        raise RuntimeError("supports no bias, and no out_dtype but that of the operands")
    shapes = f"shapes {tuple(mat_a.shape)} and {tuple(mat_b.shape)}"
    if not {mat_a.ndim, mat_b.ndim} <= {2, 3}:
        raise RuntimeError(f"each operand must have 2 or 3 dims, not {shapes}")
    if (offs is None) != (mat_a.ndim == mat_b.ndim == 3):
        raise RuntimeError(
            f"offs must be given exactly when an operand is 2-d, and these have {shapes}"
        )
    product = mat_a.bmm(mat_b) if offs is None else _product_of_groups(mat_a, mat_b, offs)
    *rows, columns = product.shape
    spare = -columns % (_ROW_ALIGNMENT // product.itemsize)
    return cat([product, product.new_zeros(*rows, spare)], -1)[..., :columns] if spare else product


def _product_of_groups(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if offs.dtype is not dtypes.int32 or offs.ndim != 1 or not len(offs):
        raise RuntimeError(
            f"offs must be a vector of int32, not {offs.dtype.name} of shape {tuple(offs.shape)}"
        )
    if any(x.ndim == 3 and len(x) != len(offs) for x in (a, b)):
        raise RuntimeError(f"offs ends {len(offs)} groups, but the 3-d operand has another number")
    size = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else min(a.shape[1], len(b))
    _check_bounds(offs, size, "offs")
    *sizes, rest = (end - start for start, end in itertools.pairwise([0, *offs.tolist(), size]))

    def cut(x: Tensor, dim: int) -> tuple[Tensor, ...]:
        if x.ndim == 3:
            return x.unbind()
        return x.split([*sizes, x.shape[dim] - size + rest], dim)[:-1]

    if a.ndim == b.ndim:
        return stack([x @ y for x, y in zip(cut(a, 1), cut(b, 0), strict=True)])
    products = [x @ y for x, y in zip(cut(a, 0), cut(b, 1), strict=True)]
    dim = 0 if a.ndim == 2 else 1
    return cat([*products, a.new_zeros(replace_dim(products[0].shape, dim, rest))], dim)
