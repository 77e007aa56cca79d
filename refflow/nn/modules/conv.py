"""Convolution layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from refflow.core.dispatch.arguments import Ints
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import Shape
from refflow.nn import functional
from refflow.nn.modules.linear import LazyWeighted, Weighted
from refflow.nn.modules.utils import per_dim

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}


class _ConvNd(Weighted):
    """Holds the settings and weights of any convolution. Its size arguments are already tuples."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Shape,
        stride: Shape,
        padding: Shape | str,
        dilation: Shape,
        transposed: bool,
        output_padding: Shape,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        modes = ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}(): padding_mode must be one of {modes}, not {padding_mode!r}")
        is_possible = padding == "valid" or (padding == "same" and max(stride) == 1)
        if isinstance(padding, str) and not is_possible:
            raise ValueError(f"{name}(): padding={padding!r} is not possible with stride={stride}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.output_padding, self.padding_mode = padding, output_padding, padding_mode
        self.transposed = transposed
        self._add_weights(self._weight_shape(), out_channels, bias, device, dtype)

    def _weight_shape(self) -> Shape:
        inputs, outputs, groups = self.in_channels, self.out_channels, self.groups
        if groups < 1 or inputs % groups or outputs % groups:
            raise ValueError(
                f"{type(self).__name__}(): in_channels={inputs} and out_channels={outputs} "
                f"must be divisible by groups={groups}"
            )
        first, second = (inputs, outputs) if self.transposed else (outputs, inputs)
        return first, second // groups, *self.kernel_size

    @functools.cached_property
    def _reversed_padding_repeated_twice(self) -> Shape:
        """The padding in the order that `pad` takes. An odd amount for "same" favours the end."""
        if isinstance(self.padding, str):
            spans = zip(self.kernel_size, self.dilation, strict=True)
            totals = [(size - 1) * step if self.padding == "same" else 0 for size, step in spans]
        else:
            totals = [2 * each for each in self.padding]
        return tuple(width for n in reversed(totals) for width in (n // 2, n - n // 2))

    def _torch_attributes(self) -> dict[str, Any]:
        return {"_reversed_padding_repeated_twice": self._reversed_padding_repeated_twice}

    def extra_repr(self) -> str:
        defaults = {"padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}
        unusual = [
            name for name, x in defaults.items() if set(per_dim(getattr(self, name), 1)) != {x}
        ]
        shown = self._settings("kernel_size", "stride", *unusual)
        unbiased = ", bias=False" if self.bias is None else ""
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode}"
        return f"{self.in_channels}, {self.out_channels}, {shown}{unbiased}{mode}"


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        n = self._rank
        padding = padding if isinstance(padding, str) else per_dim(padding, n)
        window = per_dim(kernel_size, n), per_dim(stride, n), padding, per_dim(dilation, n)
        settings = *window, False, (0,) * n, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device=device, dtype=dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            input = functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        convolve = _CONVOLUTIONS[self._rank]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        n = self._rank
        window = per_dim(kernel_size, n), per_dim(stride, n), per_dim(padding, n)
        rest = per_dim(dilation, n), True, per_dim(output_padding, n), groups, bias, padding_mode
        settings = *window, *rest
        super().__init__(in_channels, out_channels, *settings, device=device, dtype=dtype)

    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Sequence[Any],
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> Sequence[int]:
        """Returns the output padding that gives `output_size`. With a stride, several sizes fit."""
        if output_size is None:
            return self.output_padding
        n = num_spatial_dims
        if len(output_size) not in (n, input.ndim):
            raise ValueError(f"output_size must have {n} or {input.ndim} sizes, not {output_size}")
        dims = zip(
            input.shape[-n:], stride, padding, kernel_size, dilation or (1,) * n, strict=True
        )
        least = [(size - 1) * s - 2 * p + d * (k - 1) + 1 for size, s, p, k, d in dims]
        extra = [wanted - size for wanted, size in zip(output_size[-n:], least, strict=True)]
        if not all(0 <= each < step for each, step in zip(extra, stride, strict=True)):
            raise ValueError(
                f"output_size {tuple(output_size)} must be at least {tuple(least)}, "
                f"and exceed that by less than the stride {tuple(stride)}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        padding: Any = self.padding
        geometry = self.stride, padding, self.kernel_size, self._rank, self.dilation
        extra = self._output_padding(input, output_size, *geometry)
        settings = self.stride, padding, extra, self.groups, self.dilation
        return _TRANSPOSED[self._rank](input, self.weight, self.bias, *settings)


class _LazyConvXdMixin(LazyWeighted, _ConvNd):
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        if input.ndim not in (self._rank + 1, self._rank + 2):
            raise RuntimeError(
                f"{type(self).__name__}: expected {self._rank + 1}D or {self._rank + 2}D input, "
                f"not shape {tuple(input.shape)}"
            )
        self.in_channels = input.shape[-self._rank - 1]
        self._materialize(self._weight_shape(), self.out_channels)


class _LazyConv(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(0, out_channels, *window, groups, bias, padding_mode, device, dtype)


class _LazyConvTranspose(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        settings = kernel_size, stride, padding, output_padding, groups, bias, dilation
        super().__init__(0, out_channels, *settings, padding_mode, device, dtype)


class Conv1d(_Conv):
    """Applies `conv1d` with a learned weight and bias."""

    _rank = 1


class Conv2d(_Conv):
    """Applies `conv2d` with a learned weight and bias."""

    _rank = 2


class Conv3d(_Conv):
    """Applies `conv3d` with a learned weight and bias."""

    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    """Applies `conv_transpose1d` with a learned weight and bias."""

    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    """Applies `conv_transpose2d` with a learned weight and bias."""

    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    """Applies `conv_transpose3d` with a learned weight and bias."""

    _rank = 3


class LazyConv1d(_LazyConv, Conv1d):
    """A `Conv1d` that takes `in_channels` from its first input."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """A `Conv2d` that takes `in_channels` from its first input."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """A `Conv3d` that takes `in_channels` from its first input."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """A `ConvTranspose1d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """A `ConvTranspose2d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """A `ConvTranspose3d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose3d
