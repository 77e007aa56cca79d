"""Convolution layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from refflow.core import dtypes
from refflow.core.arguments import Ints
from refflow.core.devices import Device
from refflow.core.layout import Shape
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.linear import Weighted

_FUNCTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class _ConvNd(Weighted):
    _rank: ClassVar[int]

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
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}(): in_channels={in_channels} and out_channels={out_channels} "
                f"must be divisible by groups={groups}"
            )
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ValueError(f"{name}(): unknown padding_mode {padding_mode!r}")
        kernel_size, stride = self._per_dim(kernel_size), self._per_dim(stride)
        if (
            isinstance(padding, str)
            and padding != "valid"
            and (padding, max(stride)) != ("same", 1)
        ):
            raise ValueError(f"{name}(): padding={padding!r} is not possible with stride={stride}")
        super().__init__((out_channels, in_channels // groups, *kernel_size), bias, device, dtype)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, self._per_dim(dilation)
        self.padding = padding if isinstance(padding, str) else self._per_dim(padding)
        self.padding_mode = padding_mode

    def _per_dim(self, value: Ints) -> Shape:
        return tuple(value) if isinstance(value, Iterable) else (value,) * self._rank

    def forward(self, input: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = functional.pad(input, self._widths(), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return _FUNCTIONS[self._rank](input, self.weight, self.bias, *settings)

    def _widths(self) -> list[int]:
        """The padding as `pad` takes it. Where "same" needs an odd amount, the end gets more."""
        if isinstance(self.padding, str):
            spans = zip(self.kernel_size, self.dilation, strict=True)
            totals = [(size - 1) * step if self.padding == "same" else 0 for size, step in spans]
        else:
            totals = [2 * each for each in self.padding]
        return [width for total in reversed(totals) for width in (total // 2, total - total // 2)]

    def extra_repr(self) -> str:
        defaults = {"padding": self._per_dim(0), "dilation": self._per_dim(1), "groups": 1}
        unusual = [name for name, default in defaults.items() if getattr(self, name) != default]
        shown = self._settings("kernel_size", "stride", *unusual)
        unbiased = ", bias=False" if self.bias is None else ""
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode}"
        return f"{self.in_channels}, {self.out_channels}, {shown}{unbiased}{mode}"


class Conv1d(_ConvNd):
    """`conv1d` with a weight and a bias of its own."""

    _rank = 1


class Conv2d(_ConvNd):
    """`conv2d` with a weight and a bias of its own."""

    _rank = 2


class Conv3d(_ConvNd):
    """`conv3d` with a weight and a bias of its own."""

    _rank = 3
