"""The geometry of a window that slides over an image, shared by convolution and pooling."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refflow.core.dispatch.arguments import Ints, convert
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import as_tuple


class Window(NamedTuple):
    """A sliding window. Each field has one entry per spatial dim, which are an image's last dims.

    Output `i` sees the inputs `i * stride + k * dilation - padding`, for `k` below `kernel`.
    """

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False  # Whether to keep a last window that runs past the padding.

    @property
    def extent(self) -> Shape:
        """The number of inputs that a window spans along each dim."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output(self, size: Shape) -> Shape:
        """Returns how many windows fit along each dim of an image."""
        counts = []
        for n, extent, stride, pad in zip(
            size, self.extent, self.stride, self.padding, strict=True
        ):
            room = n + 2 * pad - extent
            last = -(-room // stride) if self.ceil_mode else room // stride
            starts_in_padding = self.ceil_mode and last * stride >= n + pad
            counts.append(last + 1 - starts_in_padding)
        if min(counts) < 1:
            raise RuntimeError(
                f"an input of size {tuple(size)} with padding {self.padding} is too small for "
                f"the kernel size {self.extent}"
            )
        return tuple(counts)

    def input(self, output: Shape) -> Shape:
        """Returns the size of the smallest image that gives this output size."""
        each = zip(output, self.extent, self.stride, self.padding, strict=True)
        return tuple((n - 1) * stride + extent - 2 * pad for n, extent, stride, pad in each)

    def over(self, image: Array, fill: Any = 0) -> Array:
        """Pads `image` with `fill`, and views its windows with the shape (..., *output,
        *kernel).
        """
        inside, windows = self.canvas(image.shape, image.dtype, fill)
        inside[...] = image
        return windows

    def add_up(self, windows: Array, size: Shape) -> Array:
        """Sums each window back into an image. This is the transpose of `over`."""
        image, places = self.canvas((*windows.shape[: -2 * len(size)], *size), windows.dtype)
        self.add_to(places, windows)
        return image

    def add_to(self, places: Array, windows: Array) -> None:
        """Computes `places += windows`, where `places` are the possibly overlapping windows of a
        `canvas`.
        """
        rank = len(self.kernel)
        output, taps = windows.shape[-2 * rank : -rank], windows.shape[-rank:]
        # There is no overlap within one tap or within one window, so the loop can be over whichever
        # are fewer.
        by_tap = math.prod(taps) <= math.prod(output)
        for each in np.ndindex(taps if by_tap else output):
            index = (..., *each) if by_tap else (..., *each, *[slice(None)] * rank)
            places[index] += windows[index]

    def canvas(self, shape: Shape, dtype: np.dtype[Any], fill: Any = 0) -> tuple[Array, Array]:
        """Allocates a padded image filled with `fill`, and returns views of the image and of its
        windows.
        """
        leading, size = shape[: -len(self.kernel)], shape[-len(self.kernel) :]
        last_ends = (np.array(self.output(size)) - 1) * self.stride + self.extent
        ends = np.maximum(np.add(size, self.padding), last_ends)
        padded = np.full((*leading, *ends), fill, dtype)
        inside: Any = [slice(pad, pad + n) for pad, n in zip(self.padding, size, strict=True)]
        return padded[..., *inside], self._slide(padded, size)

    def _slide(self, padded: Array, size: Shape) -> Array:
        axes: Any = tuple(range(-len(size), 0))
        every: Any = sliding_window_view(padded, self.extent, axes, writeable=True)
        starts = [slice(0, n * s, s) for n, s in zip(self.output(size), self.stride, strict=True)]
        return every[..., *starts, *(slice(None, None, d) for d in self.dilation)]


def window(
    rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool = False
) -> Window:
    """Checks the arguments of a window over `rank` dims. Each may be one int for all dims."""
    return Window(
        per_dim("kernel_size", kernel, rank, least=1),
        per_dim("stride", stride, rank, least=1),
        per_dim("padding", padding, rank, least=0),
        per_dim("dilation", dilation, rank, least=1),
        ceil_mode,
    )


def pooling_window(
    rank: int, kernel: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Window:
    """Checks a pooling window.

    The stride defaults to the kernel size, and padding is at most half of it.
    """
    stride = kernel if stride is None or not as_tuple(stride) else stride
    sliding = window(rank, kernel, stride, padding, dilation, ceil_mode)
    if any(pad > size // 2 for pad, size in zip(sliding.padding, sliding.kernel, strict=True)):
        raise RuntimeError(f"padding {padding} is more than half of kernel_size {kernel}")
    return sliding


def grid_size(output_size: Any, shape: Shape, rank: int) -> Shape:
    """Returns the output size of an adaptive pooling. None keeps the input's size in that dim."""
    if isinstance(output_size, tuple | list):
        if len(shape) <= len(output_size):
            raise ValueError(
                f"output_size {output_size} leaves no channels in an input of shape {tuple(shape)}"
            )
        if len(output_size) != rank:
            raise RuntimeError(f"output_size must be one int or {rank}, not {output_size}")
        pairs = zip(output_size, shape[-rank:], strict=True)
        output_size = [size if n is None else n for n, size in pairs]
    return per_dim("output_size", convert("output_size", output_size, "Ints"), rank, least=0)


def cells(size: int, count: int) -> tuple[Array, Array]:
    """Returns the input indices of each of `count` cells, and a mask of the valid ones.

    Cell `i` runs from ⌊i·size/count⌋ to ⌈(i+1)·size/count⌉. A short one repeats its last input.
    """
    edges = np.arange(count + 1)[:, None] * size
    starts, ends = edges[:-1] // max(count, 1), -(-edges[1:] // max(count, 1))
    members = starts + np.arange(widest_cell(size, count))
    return np.minimum(members, ends - 1), members < ends


def widest_cell(size: int, count: int) -> int:
    """Returns the largest number of inputs in one of the `cells`, which may overlap at
    both ends.
    """
    whole, rest = divmod(size, count) if count else (1, 0)
    return whole + (rest > 0) + (rest > math.gcd(size, count))


def per_dim(name: str, given: Ints, rank: int, least: int) -> Shape:
    values = as_tuple(given)
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must be one int or {rank}, not {values}")
    if min(values) < least:
        raise RuntimeError(f"{name} must be at least {least}, not {values}")
    return values * (rank // len(values))
