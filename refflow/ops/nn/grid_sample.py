"""Sampling an image at given points. Coordinates run from -1 to 1, and x comes before y."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.ops.nn.images import along, in_format, positions
from refflow.ops.nn.interpolation_taps import cubic
from refflow.ops.rules.operands import FLOATS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import stack

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_IN_PIXELS = "pixels"  # This pads with zeros, and its coordinates are positions in pixels.


@op("nn.functional.")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Samples `input` at the points of `grid`, by interpolation.

    `grid` is (batch, height, width, 2), or (batch, depth, height, width, 3) for volumes. -1 and 1
    are the outer edges of the image, or with `align_corners` the centres of its outer pixels.
    `padding_mode` says what lies outside: "zeros", the "border" or a "reflection". The mode
    "nearest" rounds halves to even.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
    if padding_mode not in _PADDINGS:
        raise ValueError(f"padding_mode must be one of {_PADDINGS}, not {padding_mode!r}")
    modes = _MODES.index(mode), _PADDINGS.index(padding_mode)
    return grid_sampler(input, grid, *modes, bool(align_corners))


@op(in_float32=True, rows=-1)
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """Samples as `grid_sample` does, with modes given by number.

    `interpolation_mode` is 0 for bilinear, 1 for nearest and 2 for bicubic. `padding_mode` is 0 for
    zeros, 1 for border and 2 for reflection.
    """
    if interpolation_mode not in range(3) or padding_mode not in range(3):
        raise RuntimeError(f"each mode must be 0, 1 or 2, not {interpolation_mode, padding_mode}")
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    _check(input, grid, mode)
    if input.ndim == 4:
        return in_format(
            _sample_image(input, grid, mode=mode, padding=padding, aligned=align_corners)
        )
    return _sample(input, grid, mode, padding, align_corners)


def sample_at_pixels(x: Tensor, points: Tensor) -> Tensor:
    """Samples an image bilinearly at points that are counted in pixels, with zeros around it."""
    sampled: Tensor = _sample_image(x, points, mode="bilinear", padding=_IN_PIXELS, aligned=True)
    return sampled


def _taps_of_grid(
    x: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool
) -> list[list[_Tap]]:
    """Returns the taps along each spatial dim. Each of their tensors is (batch, 1, points)."""
    coordinates = grid.flatten(1, x.ndim - 2).unsqueeze(1).unbind(-1)
    return [
        _taps(coordinate, _Axis(size, padding, aligned), mode)
        for coordinate, size in zip(reversed(coordinates), x.shape[2:], strict=True)
    ]


def _sample(x: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    corners = itertools.product(*_taps_of_grid(x, grid, mode, padding, aligned))
    terms = (_weighted(x.flatten(2), x.shape[2:], corner) for corner in corners)
    return in_format(functools.reduce(Tensor.add, terms).view(*x.shape[:2], *grid.shape[1:-1]))


@decomposition(
    lambda grad, x, grid, **_: (contiguous_like(x, x.shape), contiguous_like(grid, grid.shape))
)
def _sample_image_backward(
    grad: Tensor, x: Tensor, grid: Tensor, *, mode: str, padding: str, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the image and of the grid."""
    rows, columns = _taps_of_grid(x, grid, mode, padding, aligned)
    grad, flat = grad.flatten(2), x.flatten(2)
    grad_x, slopes = grad.new_zeros(flat.shape), [grad.new_zeros(()), grad.new_zeros(())]
    for (row, down), (column, across) in itertools.product(
        *([(tap, tap.slope()) for tap in taps] for taps in (rows, columns))
    ):
        index, inside = _pixel(x.shape[2:], (row, column))
        index = index.expand(grad.shape)
        grad_x = grad_x.scatter_add(2, index, (grad * row.weight * column.weight).where(inside, 0))
        total = (grad * flat.gather(2, index).where(inside, 0)).sum(1, keepdim=True)
        slopes = [slopes[0] + across * row.weight * total, slopes[1] + down * column.weight * total]
    if mode == "nearest":
        return grad_x.view(x.shape), grid.new_zeros(grid.shape)
    confinement = "zeros" if mode == "bicubic" else padding  # Bicubic taps are confined instead.
    grad_grid = [
        _Axis(size, confinement, aligned).gradient(slope.view(coordinate.shape), coordinate)
        for slope, coordinate, size in zip(slopes, grid.unbind(-1), x.shape[:1:-1], strict=True)
    ]
    return grad_x.view(x.shape), stack(grad_grid, -1)


@decomposition(
    lambda x, grid, **_: contiguous_like(x, (*x.shape[:2], *grid.shape[1:-1])),
    gradients=lambda grad, x, grid, mode, padding, aligned: _sample_image_backward(
        grad, x, grid, mode=mode, padding=padding, aligned=aligned
    ),
)
def _sample_image(x: Tensor, grid: Tensor, *, mode: str, padding: str, aligned: bool) -> Tensor:
    """Samples an image. Unlike for a volume, a backend may have a kernel."""
    return _sample(x, grid, mode, padding, aligned)


@op()
def grid_sampler_2d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """Applies `grid_sampler` to a 4-d input."""
    if input.ndim != 4:
        raise RuntimeError(f"input must have 4 dims, not shape {tuple(input.shape)}")
    return grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)


@op()
def grid_sampler_3d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """Applies `grid_sampler` to a 5-d input."""
    if input.ndim != 5:
        raise RuntimeError(f"input must have 5 dims, not shape {tuple(input.shape)}")
    return grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)


def _check(x: Tensor, grid: Tensor, mode: str) -> None:
    shapes = f"input has shape {tuple(x.shape)} and grid {tuple(grid.shape)}"
    if x.ndim not in (4, 5) or grid.ndim != x.ndim:
        raise RuntimeError(f"both operands must have 4 dims, or both 5, but {shapes}")
    if grid.shape[0] != x.shape[0] or grid.shape[-1] != x.ndim - 2:
        raise RuntimeError(f"grid needs the same batch and {x.ndim - 2} coordinates, but {shapes}")
    if not x.shape[2:].numel():
        raise RuntimeError(f"the image must not be empty, but {shapes}")
    if mode == "bicubic" and x.ndim == 5:
        raise RuntimeError(f"mode 'bicubic' needs 4 dims, but {shapes}")
    require(x.dtype, FLOATS)
    same_dtype(input=x, grid=grid)


class _Axis(NamedTuple):
    size: int
    padding: str
    aligned: bool

    def position(self, coordinate: Tensor) -> Tensor:
        """Converts a coordinate to pixels from the centre of the first one."""
        if self.padding == _IN_PIXELS:
            return coordinate
        if self.aligned:
            return (coordinate + 1) * ((self.size - 1) / 2)
        return (coordinate + 1) * (self.size / 2) - 0.5

    def confined(self, position: Tensor) -> Tensor:
        """Applies the padding mode to a position. At the border and beyond, its gradient is 0."""
        if self.padding in ("zeros", _IN_PIXELS):
            return position
        mirror, span = (0.0, self.size - 1) if self.aligned else (-0.5, self.size)
        if self.padding == "reflection" and span:
            # An exported file takes this branch at every size, so the period is never 0.
            phase = (position - mirror).abs().fmod(2 * max(span, 1))
            position = phase.where(phase < span, 2 * span - phase) + mirror
        last = self.size - 1
        return position.masked_fill(position <= 0, 0).masked_fill(position >= last, last)

    def gradient(self, grad: Tensor, coordinate: Tensor) -> Tensor:
        """Converts the gradient of a confined position to that of its coordinate."""
        if self.padding == _IN_PIXELS:
            return grad
        span, position = self.size - self.aligned, self.position(coordinate.detach())
        if self.padding == "reflection" and span:
            offset = position + (0 if self.aligned else 0.5)
            grad = grad.where((offset < 0) != (offset.abs().fmod(2 * span) < span), -grad)
        if self.padding != "zeros":
            position = self.confined(position)
            grad = grad.masked_fill((position <= 0) | (position >= self.size - 1), 0)
        return grad * (span / 2)


class _Tap(NamedTuple):
    """One of the pixels that each point is interpolated from, along one dim."""

    source: Tensor  # It is 0 where the pixel is outside the image.
    inside: Tensor
    weight: Tensor
    slope: Callable[[], Tensor | int]  # Computes the derivative of the weight by the position.


def _cubic_slope(distance: Tensor) -> Tensor:
    near = (3.75 * distance - 4.5) * distance
    return near.where(distance <= 1, (7.5 - 2.25 * distance) * distance - 6)


def _taps(coordinate: Tensor, axis: _Axis, mode: str) -> list[_Tap]:
    def tap(source: Tensor, weight: Tensor, slope: Callable[[], Tensor | int]) -> _Tap:
        inside = (source >= 0) & (source < axis.size)
        return _Tap(source.where(inside, 0).long(), inside, weight, slope)

    position = axis.position(coordinate)
    if mode != "bicubic":  # Bicubic sampling pads each of its four taps instead.
        position = axis.confined(position)
    if mode == "nearest":  # The weight is 1, written so that the grid gets a gradient of 0.
        return [tap(position.detach().round(), position.sign() * 0 + 1, lambda: 0)]
    below = position.detach().floor()
    past = position - below
    if mode == "bilinear":
        return [tap(below, 1 - past, lambda: -1), tap(below + 1, past, lambda: 1)]

    def cubic_tap(step: int) -> _Tap:
        far, sign = (past - step, 1) if step <= 0 else (step - past, -1)
        return tap(axis.confined(below + step), cubic(far), lambda: sign * _cubic_slope(far))

    return [cubic_tap(step) for step in range(-1, 3)]


def _pixel(size: Shape, corner: Sequence[_Tap]) -> tuple[Tensor, Tensor]:
    """Returns the flat index of one of the pixels around each point, and whether it exists."""
    index, inside = corner[0].source, corner[0].inside
    for length, tap in zip(size[1:], corner[1:], strict=True):
        index, inside = index * length + tap.source, inside & tap.inside
    return index, inside


def _weighted(flat: Tensor, size: Shape, corner: Sequence[_Tap]) -> Tensor:
    """Returns the weighted value of one of the pixels around each point."""
    index, inside = _pixel(size, corner)
    # As in PyTorch, a coordinate that is not finite gives NaN in an image, but 0 in a volume.
    weights = (tap.weight.where(inside, 0) if len(size) == 3 else tap.weight for tap in corner)
    weight = functools.reduce(Tensor.mul, weights)
    return flat.gather(2, index.expand(-1, flat.shape[1], -1)).where(inside, 0) * weight


@op("nn.functional.")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Builds a grid for `grid_sample` that applies an affine map: `theta @ (x, y, 1)`.

    `theta` is (batch, 2, 3), or (batch, 3, 4) for volumes, and `size` is the shape of the output
    image. In a dim of size 1 the only pixel lies at 0.
    """
    if not theta.is_floating_point():
        raise ValueError(f"theta must hold floats, not {theta.dtype.name}")
    rank = len(size) - 2
    if rank not in (2, 3):
        raise NotImplementedError(f"size must have 4 or 5 elements, not {tuple(size)}")
    if theta.shape[1:] != (rank, rank + 1):
        raise ValueError(f"theta must be a batch of {rank}x{rank + 1}, not {tuple(theta.shape)}")
    if min(size) < 1:
        raise ValueError(f"size must be positive, not {tuple(size)}")
    return affine_grid_generator(theta, size, bool(align_corners))


@op(in_float32=True)
def affine_grid_generator(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Builds the grid of `nn.functional.affine_grid`, which in this form may be empty."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1) or min(size) < 0:
        raise RuntimeError(f"theta of shape {tuple(theta.shape)} does not match size {tuple(size)}")
    require(theta.dtype, FLOATS, "theta")
    centres = [
        along(dim, _centres(size[dim], align_corners, theta)) for dim in range(-1, -1 - rank, -1)
    ]
    points = stack([each.expand(size[2:]) for each in (*centres, theta.new_ones(()))], -1)
    return (points.flatten(0, -2) @ theta.mT).reshape(size[0], *size[2:], rank)


def _centres(size: int, aligned: bool, theta: Tensor) -> Tensor:
    pixels = positions(size, theta).to(theta.dtype)
    if aligned:
        gaps = max(size - 1, 1)  # A single pixel lies at 0.
        return pixels * (2 / gaps) - (size - 1) / gaps
    return (pixels + 0.5) * (2 / max(size, 1)) - 1
