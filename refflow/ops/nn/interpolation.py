"""Resizing images. Every mode is separable, so one dim is resized after another.

Output `i` reads the input near `i · step`. That position is computed in float32 unless the input is
float64, which decides the source pixel when a position is close to an integer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.op import call_in_float32, op
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.nn.images import along, in_format, select_spatial
from refflow.ops.nn.interpolation_taps import Resizing, nearest_sources, resize
from refflow.ops.nn.pooling.average_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
)
from refflow.ops.nn.resampling import resample, resized_along
from refflow.ops.rules.kernels import has_kernel
from refflow.ops.rules.operands import FLOATS, INTEGERS, require
from refflow.ops.rules.result_meta import CHANNELS_LAST, contiguous_like, suggest_memory_format

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}
_MODES_WITHOUT_WEIGHTS = ("nearest", "nearest-exact", "area")


@op("nn.functional.", rows=-2)
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the dims after the batch and the channels, to `size` or by `scale_factor`.

    - "nearest" takes input ⌊i·step⌋, and "nearest-exact" ⌊(i + ½)·step⌋.
    - "linear", "bilinear", "trilinear" and "bicubic" blend the neighbours of (i + ½)·step - ½.
      With `align_corners`, the centres of the first and of the last elements coincide instead.
    - With `antialias`, which "lanczos" needs, the filter widens as the image shrinks.
    - "area" is `adaptive_avg_pool2d` and its like.

    The step is `1 / scale_factor`; without one, or with `recompute_scale_factor`, it is the ratio
    of the sizes. A uint8 image is blended with 16-bit weights, and rounded after each dim.

    >>> F.interpolate(refflow.tensor([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
    tensor([[[0., 1., 3., 4.]]])
    """
    if mode in _MODES_WITHOUT_WEIGHTS and align_corners is not None:
        raise ValueError(f"align_corners cannot be set in mode {mode!r}, which does not blend")
    sizes, factors = _target(input, size, scale_factor, bool(recompute_scale_factor))
    rank = len(sizes)
    _check_mode(rank, mode, bool(align_corners), antialias)
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](
            input, sizes
        )
    if min(sizes) < 1 or 0 in input._desc.shape[1:]:
        raise RuntimeError(
            f"only the batch may be empty, but input has shape {tuple(input.shape)} "
            f"and the size asked for is {sizes}"
        )
    takes_bytes = input.dtype is dtypes.uint8 and (rank == 2 or mode in _MODES_WITHOUT_WEIGHTS)
    require(input.dtype, INTEGERS if takes_bytes else FLOATS)
    axes = [
        _Axis(dim, input.shape[dim], sizes[dim], factors[dim], bool(align_corners))
        for dim in range(-rank, 0)
    ]
    may_repeat = mode in _MODES_WITHOUT_WEIGHTS and has_kernel(_repeat_pixels, input)
    if may_repeat and all(axis.is_repeated for axis in axes):
        y: Tensor = _repeat_pixels(input, factors=tuple(x.resized // x.size for x in axes))
    elif mode in _MODES_WITHOUT_WEIGHTS and _is_deep(input):  # One pass can move whole pixels.
        sources = [along(axis.dim, _nearest(input, axis, mode, sizes)) for axis in axes]
        pixels = input.movedim(1, -1)[(slice(None), *sources)]
        y = in_format(pixels.movedim(-1, 1), suggest_memory_format(input))
    else:
        y = call_in_float32(_resize_each_dim, (input, axes, mode, antialias), {})
    return y


def _resize_each_dim(x: Tensor, axes: Sequence[_Axis], mode: str, antialias: bool) -> Tensor:
    is_cubic = mode == "bicubic" and not antialias and x.is_floating_point()
    y, sizes = x, tuple([axis.resized for axis in axes])
    for axis in reversed(axes):
        if mode in _MODES_WITHOUT_WEIGHTS:
            y = select_spatial(y, axis.dim, _nearest(x, axis, mode, sizes))
        elif axis.size != axis.resized or (is_cubic and axis.step != 1 and axis.size > 1):
            y = _interpolate_dim(y, axis, mode, antialias)
    return in_format(y.clone() if y is x else y, suggest_memory_format(x))


def _repeated_meta(x: Tensor, *, factors: Shape) -> TensorMeta:
    sizes = [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]
    return contiguous_like(x, (*x.shape[:2], *sizes), format=suggest_memory_format(x))


def _repeat_gradient(grad: Tensor, factors: Shape) -> Tensor:
    for dim, factor in reversed(list(enumerate(factors, 2))):
        grad = grad.unflatten(dim, (grad.shape[dim] // factor, factor))
    return grad.sum(tuple(range(3, grad.ndim, 2)))


@decomposition(_repeated_meta, x=_repeat_gradient)
def _repeat_pixels(x: Tensor, *, factors: Shape) -> Tensor:
    """Enlarges an image by whole factors, which needs neither indices nor a pass for each dim."""
    y = x
    for dim, factor in enumerate(factors, 2):
        y = y.repeat_interleave(factor, dim)
    return in_format(y, suggest_memory_format(x))


def _target(
    x: Tensor, size: Ints | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[Shape, Sequence[float | None]]:
    """Returns the new size of each dim, and the scale factor that decides its step, if any."""
    given = scale_factor if size is None else size
    if given is None or (size is not None and scale_factor is not None):
        raise ValueError("exactly one of size and scale_factor must be given")
    rank = max(x.ndim - 2, 0)
    values = tuple(given) if isinstance(given, Sequence) else (given,) * rank
    if len(values) != rank:
        raise ValueError(
            f"input of shape {tuple(x.shape)} has {rank} spatial dims, "
            f"but {'scale_factor' if size is None else 'size'} is {given}"
        )
    if size is not None and recompute:
        raise ValueError("recompute_scale_factor needs a scale_factor, not a size")
    if size is not None:
        return tuple(map(math.trunc, values)), [None] * rank
    if not all([abs(factor) < math.inf for factor in values]):
        raise RuntimeError(f"scale_factor must be finite, not {scale_factor}")
    sizes = tuple([math.trunc(x.shape[dim] * factor) for dim, factor in enumerate(values, 2)])
    return sizes, [None] * rank if recompute else values


def _check_mode(rank: int, mode: str, aligned: bool, antialias: bool) -> None:
    if antialias and not rank == _RANKS.get(mode) == 2:
        raise ValueError(
            f"antialias needs a 4D input and 'bilinear', 'bicubic' or 'lanczos', not {mode!r}"
        )
    if mode not in _MODES_WITHOUT_WEIGHTS and mode not in _RANKS:
        raise NotImplementedError(
            f"mode must be one of {(*_MODES_WITHOUT_WEIGHTS, *_RANKS)}, not {mode!r}"
        )
    if not 1 <= rank <= 3 or rank != _RANKS.get(mode, rank):
        needed = f"{_RANKS[mode] + 2}D" if mode in _RANKS else "3D, 4D or 5D"
        raise NotImplementedError(f"mode {mode!r} needs a {needed} input, not {rank + 2}D")
    if mode == "lanczos" and (aligned or not antialias):
        raise ValueError("mode 'lanczos' needs antialias, and cannot have align_corners")


class _Axis(NamedTuple):
    dim: int  # It is negative.
    size: int
    resized: int
    factor: float | None
    aligned: bool

    @property
    def step(self) -> float:
        """The distance in the input between neighbouring outputs."""
        if self.aligned:
            return (self.size - 1) / (self.resized - 1) if self.resized > 1 else 0.0
        return 1 / self.factor if self.factor else self.size / self.resized

    @property
    def is_repeated(self) -> bool:
        """Whether it grows by a power of two, for which no nearest mode's positions round."""
        factor, rest = divmod(self.resized, self.size)
        return (
            not rest
            and factor.bit_count() == 1
            and self.step == 1 / factor
            and self.resized < 2**22
        )


_SMALL_IMAGE = 128  # The sum of the height and the width.
_FEW_CHANNELS = 3


def _is_deep(x: Tensor) -> bool:
    """Whether it is channels-last, and not also contiguous, with more than a few channels."""
    is_channels_last = x.ndim > 3 and x.is_contiguous(CHANNELS_LAST[x.ndim])
    return is_channels_last and not x.is_contiguous() and x.shape[1] > _FEW_CHANNELS


def _nearest(x: Tensor, axis: _Axis, mode: str, sizes: Shape) -> Tensor:
    """Returns the index of the input that each output copies."""
    is_small = len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE
    step, bits = axis.step, 64 if x.dtype is dtypes.float64 else 32
    if is_small or _is_deep(x):  # For these PyTorch uses another formula, always in float32.
        bits = 0
        if mode == "nearest" and axis.resized in (axis.size, 2 * axis.size):
            step = axis.size / axis.resized
    meta, centre = (
        contiguous_like(x, (axis.resized,), dtypes.int64),
        0.0 if mode == "nearest" else 0.5,
    )
    sources: Tensor = nearest_sources(
        meta=meta, size=axis.size, step=step, centre=centre, position_bits=bits
    )
    return sources


def _interpolate_dim(image: Tensor, axis: _Axis, mode: str, antialias: bool) -> Tensor:
    """Resizes one dim, so that each output is a weighted sum of a few inputs."""
    resizing = Resizing(axis.size, axis.resized, axis.step, mode, axis.aligned, antialias)
    function = resize if image.is_floating_point() else _resize_bytes
    resized: Tensor = function(image, dim=axis.dim % image.ndim, resizing=resizing)
    return resized


@decomposition(lambda x, dim, resizing: resized_along(x, dim, resizing.resized), x=lambda: None)
def _resize_bytes(x: Tensor, *, dim: int, resizing: Resizing) -> Tensor:
    """Resizes `dim` of a uint8 image, with weights in fixed point."""
    sources, weights = resizing.taps(x.new_empty(0, dtype=dtypes.float64))
    weights = _fixed_point(weights if resizing.antialias else _merged(sources, weights))
    return _resample_bytes.into(
        resized_along(x, dim, resizing.resized), x, sources, weights, dim=dim
    )


@decomposition(lambda x, sources, weights, dim: resized_along(x, dim, len(sources)), x=lambda: None)
def _resample_bytes(x: Tensor, sources: Tensor, weights: Tensor, *, dim: int) -> Tensor:
    """Resamples a uint8 image exactly, with the weights of `_fixed_point`, and rounds it."""
    return (resample(x.double(), dim, sources, weights) + 0.5).clamp(0, 255).to(x.dtype)


def _merged(sources: Tensor, weights: Tensor) -> Tensor:
    """Where an output reads an edge pixel several times, gives the first tap all their weight."""
    same = sources[:, :, None] == sources[:, None, :]
    return (same * weights[:, None, :]).sum(2).where(same.tril(-1).sum(2) == 0, 0)


_INT16_LIMIT, _MOST_FRACTION_BITS = 2**15 - 0.5, 22


def _fixed_point(weights: Tensor) -> Tensor:
    """Rounds the weights to as many binary places as let the largest fit an int16.

    This changes about one pixel in a hundred, and pretrained models were trained on such images.
    """
    places = ((_INT16_LIMIT / weights.max()).log2().ceil() - 1).clamp(max=_MOST_FRACTION_BITS)
    whole: Tensor = (weights.abs() * places.exp2() + 0.5).floor().copysign(weights)
    return whole.div(places.exp2())


@op("nn.functional.")
def upsample(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resizes as `interpolate` does, under its older name."""
    return interpolate(input, size, scale_factor, mode, align_corners)


@op("nn.functional.")
def upsample_nearest(
    input: Tensor, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """Resizes with `interpolate` in mode "nearest"."""
    return interpolate(input, size, scale_factor)


@op("nn.functional.")
def upsample_bilinear(
    input: Tensor, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """Resizes with `interpolate` in mode "bilinear", with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
