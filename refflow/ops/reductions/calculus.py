"""Differences and integrals of sampled functions."""

from __future__ import annotations

from typing import Any

from refflow.core.dispatch.arguments import Ints, convert
from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.promotion import floating, result_type
from refflow.ops.rules.dims import replace_dim, wrap_dim, wrap_dims
from refflow.ops.rules.operands import to_dtype
from refflow.ops.shape.joining import cat


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns `x` without its last slice, and `x` without its first."""
    length = max(x.shape[dim] - 1, 0)
    return x.narrow(dim, 0, length), x.narrow(dim, x.shape[dim] - length, length)


@op(method=True, out=True)
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Computes the differences `x[i + 1] - x[i]` along `dim`, `n` times over.

    `prepend` and `append` are concatenated first. For bools the difference is exclusive "or".
    """
    if not input.ndim or n < 0:
        raise RuntimeError(f"needs a dim and n >= 0, not shape {tuple(input.shape)} and n={n}")
    parts = [each for each in (prepend, input, append) if each is not None]
    if any(each.ndim != input.ndim for each in parts):
        raise RuntimeError(f"prepend and append must have the {input.ndim} dims of input")
    x = cat(parts, dim) if n and len(parts) > 1 else input
    size = x.shape[wrap_dim(dim, x)]
    steps = min(n, size)
    if steps and (steps == size or not x.numel() or x.is_meta):  # The result has no values.
        x, steps = x.narrow(dim, 0, size - steps + 1), 1
    for _ in range(steps):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype is dtypes.bool else after - before
    return x if steps else x.clone()


def _is_unreal(dx: Number | None) -> bool:
    return isinstance(dx, bool | complex)


def _trapezoids(y: Tensor, x: Tensor | None, dx: Number | None, dim: int) -> Tensor:
    """Returns the area under the line between each pair of neighbouring samples."""
    if x is not None and dx is not None:
        raise TypeError("takes x or dx, not both")
    if not y.ndim:
        raise IndexError("a 0-d tensor has no dim to integrate along")
    dim = wrap_dim(dim, y)
    if y.dtype is dtypes.bool or (x is not None and x.dtype is dtypes.bool) or _is_unreal(dx):
        raise RuntimeError("y and x must not be bool, and dx must be a real number")
    left, right = _neighbours(y, dim)
    if x is None:
        return (left + right) * (0.5 if dx is None else dx / 2)
    if x.ndim == 1:
        if len(x) != y.shape[dim]:
            raise RuntimeError(f"x has {len(x)} sample points, but y has {y.shape[dim]}")
        x = x.view(replace_dim([1] * y.ndim, dim, len(x)))
    start, end = _neighbours(x.reshape((1,) * (y.ndim - x.ndim) + x.shape), dim)
    return (left + right) * (end - start) / 2


@op(aliases=["trapz"], in_float32=True, rows=0)
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Number | None = None, dim: int = -1
) -> Tensor:
    """Integrates the samples `y` by the trapezoid rule.

    They are at the points `x`, or `dx` apart.
    """
    if x is None and y.dtype.is_inexact and y.ndim and y.size(dim) > 2 and not _is_unreal(dx):
        # With even spacing, each inner sample counts once and the two ends half.
        inner, ends = y.narrow(dim, 1, y.size(dim) - 2), y.select(dim, 0) + y.select(dim, -1)
        areas = inner.sum(dim).add(ends, alpha=0.5)
        return areas if dx is None else areas * dx
    return _trapezoids(y, x, dx, dim).sum(wrap_dim(dim, y))


@op(in_float32=True, rows=0)
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Number | None = None, dim: int = -1
) -> Tensor:
    """Integrates by the trapezoid rule up to each sample except the first."""
    return _trapezoids(y, x, dx, dim).cumsum(wrap_dim(dim, y))


@op()
def gradient(
    input: Tensor, *, spacing: Any = None, dim: Ints | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Estimates the derivative at each sample along each dim, by finite differences.

    The estimate is the slope of the parabola through a sample and its neighbours. At the ends it is
    the slope of a line, or with `edge_order=2` of the nearest parabola. For each dim, `spacing` is
    the distance between samples or a vector of their positions.
    """
    dims = tuple(range(input.ndim)) if dim is None else wrap_dims(dim, input)
    if not isinstance(spacing, list | tuple):
        spacing = [convert("spacing", 1 if spacing is None else spacing, "Number")] * len(dims)
    spacings = [convert("spacing", each, "Tensor | Number") for each in spacing]
    if len(spacings) != len(dims) or edge_order not in (1, 2):
        raise RuntimeError(
            f"needs a spacing for each of dims {dims}, and edge_order 1 or 2: {edge_order}"
        )
    if input.dtype in (dtypes.bool, dtypes.uint8) or any(
        input.shape[d] <= edge_order for d in dims
    ):
        raise RuntimeError(
            f"input must be signed, with more than {edge_order} samples along dims {dims}, "
            f"not {input.dtype.name} of shape {tuple(input.shape)}"
        )
    pairs = zip(dims, spacings, strict=True)
    return tuple(
        _slopes(input.movedim(d, -1), each, edge_order).movedim(-1, d).contiguous()
        for d, each in pairs
    )


def _slopes(y: Tensor, spacing: Tensor | Number, edge_order: int) -> Tensor:
    dtype = floating(result_type(y, spacing))
    y = y.to(dtypes.accumulator(dtype))
    is_uneven = isinstance(spacing, Tensor) and spacing.ndim > 0
    if isinstance(spacing, Tensor) and is_uneven:
        if spacing.shape != y.shape[-1:]:
            raise RuntimeError(
                f"spacing must have shape ({y.shape[-1]},), not {tuple(spacing.shape)}"
            )
        gaps = diff(spacing.to(y.dtype))
    else:
        gaps = to_dtype(spacing, y.dtype).to(y.device).expand(y.shape[-1] - 1)
    spans = gaps[1:] + gaps[:-1]
    near = edge_order + 1  # The ends need only this many samples.
    early, late = diff(y[..., :near]) / gaps[:edge_order], diff(y[..., -near:]) / gaps[-edge_order:]
    first, last = early[..., :1], late[..., -1:]
    if edge_order == 2:  # Each quotient is half of a parabola's second derivative.
        first = first - diff(early) / spans[0] * gaps[0]
        last = last + diff(late) / spans[-1] * gaps[-1]
    if is_uneven:
        chords = diff(y) / gaps
        inner = (chords[..., :-1] * gaps[1:] + chords[..., 1:] * gaps[:-1]) / spans
    else:  # With even spacing, the middle sample cancels.
        inner = (y[..., 2:] - y[..., :-2]) / spans
    return cat([first, inner, last], -1).to(dtype)
