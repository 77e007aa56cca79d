"""Linear layers, and the base class of all layers that have one weight and one bias."""

from __future__ import annotations

import math
from typing import Any

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import Shape
from refflow.nn import functional, init
from refflow.nn.modules.lazy import LazyModuleMixin, materialize
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter, UninitializedParameter, unset_parameter


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Weighted(Module):
    """A layer with a weight, and optionally a bias for each output."""

    weight: Parameter
    bias: Parameter | None

    def _add_weights(
        self,
        shape: Shape,
        outputs: int,
        bias: bool,
        device: Device | None,
        dtype: dtypes.dtype | None,
    ) -> None:
        self.register_parameter("weight", unset_parameter(shape, device, dtype))
        self.register_parameter("bias", unset_parameter(outputs, device, dtype, bias))
        self.reset_parameters()

    def _fan_in(self) -> int:
        return self.weight.shape[1:].numel()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly from `±1 / √fan_in`."""
        bound = 1 / math.sqrt(self._fan_in() or math.inf)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class LazyWeighted(LazyModuleMixin, Weighted):
    """A `Weighted` layer that is initialised only once the weight's shape is known."""

    def _add_weights(
        self,
        shape: Shape,
        outputs: int,
        bias: bool,
        device: Device | None,
        dtype: dtypes.dtype | None,
    ) -> None:
        for name, wanted in (("weight", True), ("bias", bias)):
            self.register_parameter(
                name, UninitializedParameter(True, device, dtype) if wanted else None
            )

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()

    def _materialize(self, shape: Shape, outputs: int) -> None:
        if self.has_uninitialized_params():
            materialize((self.weight, shape), (self.bias, (outputs,)))
            self.reset_parameters()


class Linear(Weighted):
    """Computes `input @ weight.T + bias`."""

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._add_weights((out_features, in_features), out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class NonDynamicallyQuantizableLinear(Linear):
    """A `Linear` whose owner reads its weight rather than calling it."""


class LazyLinear(LazyWeighted, Linear):
    """A `Linear` that takes `in_features` from its first input."""

    cls_to_become = Linear

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)

    def initialize_parameters(self, input: Tensor) -> None:
        self._materialize((self.out_features, input.shape[-1]), self.out_features)
        self.in_features = self.weight.shape[1]


class Bilinear(Weighted):
    """Computes `input1ᵀ · weight[k] · input2 + bias[k]` for each output `k`."""

    _shown = ("in1_features", "in2_features", "out_features")

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if in1_features <= 0:
            raise ValueError(f"Bilinear(): in1_features must be positive, not {in1_features}")
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        self._add_weights(
            (out_features, in1_features, in2_features), out_features, bias, device, dtype
        )

    def _fan_in(self) -> int:
        return self.weight.shape[1]

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)
