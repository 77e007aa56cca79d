"""Layers that rearrange channels and pixels."""

from __future__ import annotations

from typing import Any

from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module


class PixelShuffle(Module):
    """Rearranges channels into square blocks of pixels, or rectangles given a factor per axis."""

    def __init__(
        self,
        upscale_factor: int | None = None,
        *,
        h_upscale_factor: int | None = None,
        w_upscale_factor: int | None = None,
    ) -> None:
        super().__init__()
        per_axis = [x for x in (h_upscale_factor, w_upscale_factor) if x is not None]
        if len(per_axis) != (2 if upscale_factor is None else 0):
            raise TypeError(
                "PixelShuffle(): give upscale_factor, or h_upscale_factor and w_upscale_factor"
            )
        if any(factor < 1 for factor in per_axis):
            raise ValueError(f"PixelShuffle(): the factors must be positive, not {per_axis}")
        self.upscale_factor = upscale_factor
        self.h_upscale_factor: Any = h_upscale_factor or upscale_factor
        self.w_upscale_factor: Any = w_upscale_factor or upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        if self.upscale_factor is not None:
            return functional.pixel_shuffle(input, self.upscale_factor)
        h, w = self.h_upscale_factor, self.w_upscale_factor
        if input.ndim < 3 or input.shape[-3] % (h * w):
            raise RuntimeError(
                f"PixelShuffle: expected images whose channels are divisible by {h} · {w}, "
                f"not shape {tuple(input.shape)}"
            )
        blocks = input.unflatten(-3, (input.shape[-3] // (h * w), h, w)).movedim((-4, -3), (-3, -1))
        return blocks.flatten(-2).flatten(-3, -2)

    def extra_repr(self) -> str:
        if self.upscale_factor is None:
            return self._settings("h_upscale_factor", "w_upscale_factor")
        return self._settings("upscale_factor")


class PixelUnshuffle(Module):
    """The inverse of `PixelShuffle`."""

    _shown = ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return functional.pixel_unshuffle(input, self.downscale_factor)
