"""Layers that are one weight and one bias."""

from __future__ import annotations

import math

from refflow.core import dtypes
from refflow.core.devices import Device
from refflow.core.layout import Shape
from refflow.core.tensor import Tensor
from refflow.nn import functional, init
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.ops.creation import empty


class Weighted(Module):
    """A weight whose dim 0 is the outputs, and optionally a bias for each of those."""

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, shape: Shape, bias: bool, device: Device | None, dtype: dtypes.dtype | None
    ) -> None:
        super().__init__()
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(shape[0])) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws both uniformly within `1 / √inputs`, where `inputs` feed each output."""
        bound = 1 / math.sqrt(self.weight.shape[1:].numel() or math.inf)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(Weighted):
    """`input @ weight.T + bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features = in_features
        self.out_features = out_features

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self._settings('in_features', 'out_features')}, bias={self.bias is not None}"
