"""The taps of a resized dim: which inputs each output reads, and with what weights.

Neighbouring outputs lie `step` apart in the input, which has `size` elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refflow.core.dispatch.primitive import decomposition
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.nn.images import lazy_table, positions, table, tabulated
from refflow.ops.nn.resampling import resample, resample_transposed, resized_along


@tabulated
def nearest_sources(
    *, meta: TensorMeta, size: int, step: float, centre: float, position_bits: int
) -> Tensor:
    """Returns the input that each output copies, which is the one at `(i + centre) · step`.

    With `position_bits` of 32 or 64, it is derived from the position that the interpolating modes
    use, which is rounded to a float of that size.
    """

    def sources() -> Array:
        real = np.float64 if position_bits == 64 else np.float32
        places = (np.arange(meta.numel) + centre) * real(step)
        if position_bits:
            places = (places - centre).astype(real).clip(0).astype(np.float64) + centre
        return np.asarray(np.minimum(places.astype(np.float32).astype(np.int64), size - 1))

    return lazy_table(sources, meta)


class Resizing(NamedTuple):
    """How an interpolating mode resizes one dim."""

    size: int
    resized: int
    step: float
    mode: str
    aligned: bool
    antialias: bool

    def taps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sources and weights of each output, computed in the dtype of `x`."""
        outputs = positions(self.resized, x).unsqueeze(1).to(x.dtype)
        if self.antialias:
            sources, weights = _filtered(outputs, self.size, self.step, *_FILTERS[self.mode])
        else:
            is_cubic = self.mode == "bicubic"
            sources, weights = _neighbours(outputs, self.size, self.step, self.aligned, is_cubic)
        return sources.long(), weights


@decomposition(lambda grad, dim, resizing: resized_along(grad, dim, resizing.size))
def _resize_backward(grad: Tensor, *, dim: int, resizing: Resizing) -> Tensor:
    return resample_transposed(grad, dim, *resizing.taps(grad), resizing.size)


@decomposition(
    lambda x, dim, resizing: resized_along(x, dim, resizing.resized),
    x=lambda grad, dim, resizing: _resize_backward(grad, dim=dim, resizing=resizing),
)
def resize(x: Tensor, *, dim: int, resizing: Resizing) -> Tensor:
    """Resizes `dim`, which must not be negative. Each output is a weighted sum of a few inputs."""
    return resample(x, dim, *resizing.taps(x))


def _neighbours(
    outputs: Tensor, size: int, step: float, aligned: bool, is_cubic: bool
) -> tuple[Tensor, Tensor]:
    """Returns the two or four inputs around each output, and their weights. The edges repeat."""
    position = outputs * step if aligned else (outputs + 0.5) * step - 0.5
    position = position if is_cubic else position.clamp(min=0)
    sources = position.floor() + table(np.arange(-1, 3) if is_cubic else np.arange(2), outputs)
    distance = (sources - position).abs()
    return sources.clamp(0, size - 1), cubic(distance) if is_cubic else 1 - distance


def _filtered(
    outputs: Tensor, size: int, step: float, filter: Callable[[Tensor], Tensor], radius: int
) -> tuple[Tensor, Tensor]:
    """Returns the inputs under each output's filter, and weights that add up to 1.

    Unused taps have the source `size`.
    """
    stretch = max(step, 1.0)
    reach, centre = radius * stretch, (outputs + 0.5) * step
    first, end = (centre - reach + 0.5).floor().clamp(min=0), (centre + reach + 0.5).floor()
    sources = first + positions(min(2 * math.ceil(reach) + 1, size), outputs)
    inside = sources < end.clamp(max=size)
    weights = filter((sources + 0.5 - centre).abs() / stretch).where(inside, 0)
    total = weights.sum(1, keepdim=True)
    return sources.where(inside, size), weights / total.where(total != 0, 1)


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Evaluates Keys's cubic kernel, up to a distance of 2. Its slope at 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near.where(distance <= 1, far)


# For each mode, the weight as a function of distance, and the filter's radius.
_FILTERS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "bilinear": (lambda distance: 1 - distance, 1),
    "bicubic": (lambda distance: cubic(distance, a=-0.5), 2),
    "lanczos": (lambda distance: distance.sinc() * (distance / 3).sinc(), 3),
}
