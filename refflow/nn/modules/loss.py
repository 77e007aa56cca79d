"""Loss layers."""

from __future__ import annotations

from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module
from refflow.ops.nn.losses import reduction_named


class CrossEntropyLoss(Module):
    """`cross_entropy`. The classes' weights are a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.reduction = reduction_named(reduction, size_average, reduce)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        settings = self.ignore_index, None, self.reduction, self.label_smoothing
        return functional.cross_entropy(input, target, self.weight, None, *settings)
