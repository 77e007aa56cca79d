"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module
from refflow.nn.modules.utils import per_dim


class _Pooling(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Any]]


class _MaxPoolNd(_Pooling):
    """Takes the largest value of each window. `return_indices` also returns its position."""

    _shown = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return type(self)._function(input, *window, self.return_indices)


class _MaxUnpoolNd(_Pooling):
    """Puts pooled values back at their indices, and fills the rest with zeros."""

    _shown = ("kernel_size", "stride", "padding")

    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        window = kernel_size, kernel_size if stride is None else stride, padding
        self.kernel_size, self.stride, self.padding = (per_dim(x, self._rank) for x in window)

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return type(self)._function(input, indices, *window, output_size)


class _AvgPoolNd(_Pooling):
    """Takes the mean of each window."""

    _shown = ("kernel_size", "stride", "padding")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return type(self)._function(input, *window, self.count_include_pad, self.divisor_override)


class _LPPoolNd(_Pooling):
    """Computes `(Σ xᵖ)^(1/p)` over each window, where `p` is `norm_type`."""

    _shown = ("norm_type", "kernel_size", "stride", "ceil_mode")

    def __init__(
        self,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.ceil_mode
        return type(self)._function(input, float(self.norm_type), *window)


class _FractionalMaxPoolNd(_Pooling):
    """Applies max pooling with random steps, down to `output_size` or by `output_ratio`."""

    def __init__(
        self,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.kernel_size, self.return_indices = per_dim(kernel_size, self._rank), return_indices
        self.output_size, self.output_ratio = (
            None if x is None else per_dim(x, self._rank) for x in (output_size, output_ratio)
        )
        self.register_buffer("_random_samples", _random_samples)
        if min(self.kernel_size) <= 0:
            raise ValueError(f"{name}(): kernel_size must be positive, not {kernel_size}")
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{name}(): give exactly one of output_size and output_ratio")
        if not all(0 < ratio < 1 for ratio in self.output_ratio or ()):
            raise ValueError(f"{name}(): output_ratio must be between 0 and 1, not {output_ratio}")

    def forward(self, input: Tensor) -> Any:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return type(self)._function(input, *sizes, self.return_indices, self._random_samples)


class _AdaptiveMaxPoolNd(_Pooling):
    """Applies max pooling to reach `output_size`. None in it keeps the input's size."""

    _shown = ("output_size",)

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, self.output_size, self.return_indices)


class _AdaptiveAvgPoolNd(_Pooling):
    """Applies average pooling to reach `output_size`. None in it keeps the input's size."""

    _shown = ("output_size",)

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, self.output_size)


class AvgPool1d(_AvgPoolNd):
    """Applies `nn.functional.avg_pool1d`, with the settings given here."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        steps = None if stride is None else per_dim(stride, 1)
        window = per_dim(kernel_size, 1), steps, per_dim(padding, 1)
        super().__init__(*window, ceil_mode, count_include_pad)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return functional.avg_pool1d(input, *window, self.count_include_pad)


class AvgPool2d(_AvgPoolNd):
    """Applies `nn.functional.avg_pool2d`, with the settings given here."""

    _function = functional.avg_pool2d


class AvgPool3d(_AvgPoolNd):
    """Applies `nn.functional.avg_pool3d`, with the settings given here."""

    _function = functional.avg_pool3d


class MaxPool1d(_MaxPoolNd):
    """Applies `nn.functional.max_pool1d`, with the settings given here."""

    _function = functional.max_pool1d


class MaxPool2d(_MaxPoolNd):
    """Applies `nn.functional.max_pool2d`, with the settings given here."""

    _function = functional.max_pool2d


class MaxPool3d(_MaxPoolNd):
    """Applies `nn.functional.max_pool3d`, with the settings given here."""

    _function = functional.max_pool3d


class MaxUnpool1d(_MaxUnpoolNd):
    """Applies `nn.functional.max_unpool1d`, with the settings given here."""

    _function = functional.max_unpool1d
    _rank = 1


class MaxUnpool2d(_MaxUnpoolNd):
    """Applies `nn.functional.max_unpool2d`, with the settings given here."""

    _function = functional.max_unpool2d
    _rank = 2


class MaxUnpool3d(_MaxUnpoolNd):
    """Applies `nn.functional.max_unpool3d`, with the settings given here."""

    _function = functional.max_unpool3d
    _rank = 3


class LPPool1d(_LPPoolNd):
    """Applies `nn.functional.lp_pool1d`, with the settings given here."""

    _function = functional.lp_pool1d


class LPPool2d(_LPPoolNd):
    """Applies `nn.functional.lp_pool2d`, with the settings given here."""

    _function = functional.lp_pool2d


class LPPool3d(_LPPoolNd):
    """Applies `nn.functional.lp_pool3d`, with the settings given here."""

    _function = functional.lp_pool3d


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    """Applies `nn.functional.fractional_max_pool2d`, with the settings given here."""

    _function = functional.fractional_max_pool2d
    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    """Applies `nn.functional.fractional_max_pool3d`, with the settings given here."""

    _function = functional.fractional_max_pool3d
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Applies `nn.functional.adaptive_max_pool1d`, with the settings given here."""

    _function = functional.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Applies `nn.functional.adaptive_max_pool2d`, with the settings given here."""

    _function = functional.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Applies `nn.functional.adaptive_max_pool3d`, with the settings given here."""

    _function = functional.adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Applies `nn.functional.adaptive_avg_pool1d`, with the settings given here."""

    _function = functional.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Applies `nn.functional.adaptive_avg_pool2d`, with the settings given here."""

    _function = functional.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Applies `nn.functional.adaptive_avg_pool3d`, with the settings given here."""

    _function = functional.adaptive_avg_pool3d
