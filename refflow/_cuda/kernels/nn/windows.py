"""Kernels for pooling, patches and resizing: the bodies of `cuda_src/nn/windows.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import (
    Body,
    Elements,
    any_complex,
    coordinate,
    copier,
    filler,
    for_atomics,
    must_add_in_order,
    round_from_wide,
    without,
)
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.nn import interpolation, patches, resampling
from refflow.ops.nn.pooling import adaptive_max_pooling, max_pooling
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.windows import Window

RANK = 3  # Every image is given this many spatial dims.


def _sliding(
    name: str,
    results: Sequence[TensorMeta],
    x: TensorMeta,
    window: Window,
    seen: TensorMeta | None = None,
    taps: Shape = (),
    indices: TensorMeta | None = None,
) -> Kernel | None:
    """Launches a thread for each element of the results. `x` is viewed as an image if needed.

    `indices` are a further operand, with the layout of `x`.
    """
    rank, shape, image = len(window.kernel), results[0].shape, seen or x
    if any_complex(x) or rank > RANK:
        return None
    spatial, steps = range(len(shape) - rank, len(shape)), loops.steps(image)
    fields = [1, 0, *loops.divisor(1), *loops.divisor(1), 1, 0, 0] * (RANK - rank)
    for at, dim in enumerate(spatial):
        fields += [window.kernel[at], window.padding[at], *loops.divisor(window.stride[at])]
        fields += [*loops.divisor(window.dilation[at]), image.shape[dim], steps[dim]]
        fields += [taps[at] if taps else 0]
    columns = [*map(loops.steps, results), without(steps, spatial)]
    metas = [*results, x]
    if indices:
        metas.append(indices)
        columns.append(without(loops.steps(indices), spatial))
        fields += (1, 1, *shape[-rank:])[-RANK:]
    columns += [coordinate(len(shape), dim) for dim in [*[-1] * (RANK - rank), *spatial]]
    body = Body("nn/windows", name, [x.dtype.name], loops.words(*fields))
    return Elements(body, shape, metas, columns, results=len(results)).kernel()


@backend.implements(max_pooling._max_pool)
def max_pool(
    values: TensorMeta, indices: TensorMeta, x: TensorMeta, *, window: Window
) -> Kernel | None:
    return _sliding("MaxPool", [values, indices], x, window)


@backend.implements(max_pooling._max_pool_backward)
def max_pool_backward(
    result: TensorMeta, grad: TensorMeta, indices: TensorMeta, *, size: Shape, window: Window
) -> Kernel | None:
    if max(window.dilation) > 1:  # A window may then miss the image, and name an input outside it.
        return None
    alike = indices.replace(dtype=grad.dtype)
    gather = _sliding("MaxPoolBackward", [result], alike, window, indices=indices)
    if gather is None or loops.steps(grad) == loops.steps(alike):
        return gather
    new_grad, copy = scratch(alike), copier(alike, grad)

    def kernel(result: Tensor, grad: Tensor, indices: Tensor) -> None:
        copy(staged := new_grad(), grad)
        gather(result, staged, indices)

    return kernel


@backend.implements(resampling._window_sum)
def window_sum(result: TensorMeta, x: TensorMeta, *, window: Window) -> Kernel | None:
    return _sliding("WindowSum", [result], x, window)


@backend.implements(resampling._window_sum_backward)
def window_spread(
    result: TensorMeta, y: TensorMeta, *, window: Window, shape: Shape
) -> Kernel | None:
    return _sliding("WindowSumBackward", [result], y, window)


def _as_patches(columns: TensorMeta, window: Window, size: Shape) -> TensorMeta:
    """Views the columns as (..., channels, *taps, *outputs)."""
    *leading, rows, _ = columns.shape
    *strides, row, column = columns.strides
    taps, outputs = window.kernel, window.output(size)
    shape = (*leading, rows // prod(taps), *taps, *outputs)
    inner = row * prod(taps), row * taps[1], row, column * outputs[1], column
    return columns.restrided(shape, (*strides, *inner))


@backend.implements(patches._col2im)
def col2im(result: TensorMeta, x: TensorMeta, *, size: Shape, window: Window) -> Kernel | None:
    split = _as_patches(x, window, size)
    seen = x.restrided(*(each[:-4] + each[-2:] for each in (split.shape, split.strides)))
    return _sliding("WindowSumBackward", [result], x, window, seen, loops.steps(split)[-4:-2])


@backend.implements(patches._im2col)
def im2col(result: TensorMeta, x: TensorMeta, *, window: Window) -> Kernel:
    split, steps = _as_patches(result, window, x.shape[-2:]), loops.steps(x)
    leading = (0,) * (x.ndim - 2)
    columns = [loops.steps(split), (*steps[:-2], 0, 0, 0, 0)]
    columns += [(*leading, window.dilation[0], 0, window.stride[0], 0)]
    columns += [(*leading, 0, window.dilation[1], 0, window.stride[1])]
    fields = [word for d in (-2, -1) for word in (window.padding[d], x.shape[d], steps[d])]
    body = Body("nn/windows", "Patches", [loops.as_bits(x)], loops.words(*fields))
    return Elements(body, split.shape, [result, x], columns).kernel()


def _from_zeros(result: TensorMeta, total: TensorMeta, add: Kernel) -> Kernel:
    clear = filler(total, 0)

    def kernel(total: Tensor, *operands: Tensor) -> None:
        clear(total)
        add(total, *operands)

    return round_from_wide(result, total, kernel)


def _taps(name: str, metas: Sequence[TensorMeta], dim: int, named: int) -> Kernel:
    """Makes a resampling kernel. The sources index `metas[named]`, and threads follow the other."""
    follower, (sources, weights) = metas[1 - named], map(loops.steps, metas[2:])
    columns = [loops.steps(metas[0]), loops.steps(metas[1])]
    fields: Shape = (
        metas[2].shape[1],
        sources[1],
        weights[1],
        metas[named].shape[dim],
        columns[named][dim],
    )
    columns[named] = without(columns[named], [dim])
    columns += [coordinate(follower.ndim, dim, each[0]) for each in (sources, weights)]
    shape = follower.shape
    if name == "ResampleBackwardInOrder":  # A thread then has a whole line.
        fields += shape[dim], *(each[dim] for each in columns[1:])
        shape = replace_dim(shape, dim, 1)
    body = Body("nn/windows", name, [each.dtype.name for each in metas], loops.words(*fields))
    updated = [] if named else [0]
    return Elements(
        body, shape, metas, columns, leader=1 - named, results=named, updated=updated
    ).kernel()


@backend.implements(resampling._resample)
def resample(
    result: TensorMeta, x: TensorMeta, sources: TensorMeta, weights: TensorMeta, *, dim: int
) -> Kernel | None:
    if any_complex(x, weights):
        return None
    return _taps("Resample", [result, x, sources, weights], dim, named=1)


@backend.implements(resampling._resample_backward)
def resample_backward(
    result: TensorMeta,
    y: TensorMeta,
    sources: TensorMeta,
    weights: TensorMeta,
    *,
    dim: int,
    size: int,
) -> Kernel | None:
    if any_complex(y, weights):
        return None
    total, name = for_atomics(result), "ResampleBackward" + "InOrder" * must_add_in_order(result)
    return _from_zeros(result, total, _taps(name, [total, y, sources, weights], dim, named=0))


@backend.implements(interpolation._repeat_pixels)
def repeat_pixels(result: TensorMeta, x: TensorMeta, *, factors: Shape) -> Kernel:
    """It is a copy, in which each spatial dim is split in two and `x` stands still in the inner."""
    shape, writes, reads = list(x.shape[:2]), list(result.strides[:2]), list(x.strides[:2])
    for dim, factor in enumerate(factors, 2):
        shape += x.shape[dim], factor
        writes += factor * result.strides[dim], result.strides[dim]
        reads += x.strides[dim], 0
    return copier(result.restrided(tuple(shape), writes), x.restrided(tuple(shape), reads))


@backend.implements(adaptive_max_pooling._box_argmax)
def box_argmax(result: TensorMeta, x: TensorMeta, members: Sequence[TensorMeta]) -> Kernel:
    first, steps = x.ndim - len(members), loops.steps(x)
    columns = [loops.steps(result), without(steps, range(first, x.ndim))]
    fields: list[int] = []
    for dim, each in enumerate(members, first):
        *leading, box_step, member_step = loops.steps(each, (*x.shape[:first], *each.shape[-2:]))
        columns.append((*leading, *coordinate(len(members), dim - first, box_step)))
        fields += [each.shape[-1], member_step, x.shape[dim], steps[dim]]
    body = Body("nn/windows", "BoxArgmax", [x.dtype.name, len(members)], loops.words(*fields))
    return Elements(body, result.shape, [result, x, *members], columns).kernel()


@backend.implements(adaptive_max_pooling._fractional_starts)
def fractional_starts(
    result: TensorMeta, u: TensorMeta, *, last: int, total: int, dtype: object
) -> Kernel:
    body = Body("nn/windows", "FractionalStarts", [u.dtype.name], loops.words(last, total))
    columns = [loops.steps(result), (*loops.steps(u), 0), coordinate(result.ndim, u.ndim)]
    return Elements(body, result.shape, [result, u], columns).kernel()
