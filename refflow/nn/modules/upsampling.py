"""Layers that resize images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module


class Upsample(Module):
    """Resizes its input with `interpolate`, to a size or by a factor."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.name, self.size, self.mode = type(self).__name__, size, mode
        if isinstance(scale_factor, Sequence):
            self.scale_factor: Any = tuple(map(float, scale_factor))
        else:
            self.scale_factor = float(scale_factor) if scale_factor else None
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads pickles from before PyTorch had the option, when it always recomputed
        the factor.
        """
        before = True if state.get("scale_factor") else None
        super().__setstate__({"recompute_scale_factor": before} | state)

    def forward(self, input: Tensor) -> Tensor:
        how = self.mode, self.align_corners, self.recompute_scale_factor
        return functional.interpolate(input, self.size, self.scale_factor, *how)

    def extra_repr(self) -> str:
        target = self._settings("size" if self.scale_factor is None else "scale_factor")
        return f"{target}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    """An `Upsample` that repeats pixels."""

    def __init__(
        self, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """A bilinear `Upsample` with aligned corners."""

    def __init__(
        self, size: Ints | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
