"""Batch normalisation layers."""

from __future__ import annotations

from typing import ClassVar

from refflow.core import dtypes
from refflow.core.devices import Device
from refflow.core.tensor import Tensor
from refflow.nn import functional, init
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.ops.creation import empty


class _BatchNorm(Module):
    """`batch_norm` with parameters and running statistics of its own.

    With `momentum=None` those are plain averages over all batches. Without
    `track_running_stats` there are none, and the batch's own are used in evaluation too.
    """

    _ranks: ClassVar[tuple[int, ...]]
    _optional_state = ("num_batches_tracked",)  # old checkpoints lack it

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, exists in (("weight", affine), ("bias", affine and bias)):
            vector = empty(num_features, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(vector) if exists else None)
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name,
                empty(num_features, device=device, dtype=dtype) if track_running_stats else None,
            )
        counter = empty((), device=device, dtype=dtypes.int64)
        self.register_buffer("num_batches_tracked", counter if track_running_stats else None)
        self.reset_parameters()

    def _fill(self, **values: int) -> None:
        for name, value in values.items():
            if (tensor := getattr(self, name)) is not None:
                init.constant_(tensor, value)

    def reset_running_stats(self) -> None:
        self._fill(running_mean=0, running_var=1, num_batches_tracked=0)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        self._fill(weight=1, bias=0)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__}: expected {'D or '.join(map(str, self._ranks))}D input, "
                f"not {input.ndim}D input of shape {tuple(input.shape)}"
            )
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        counter = self.num_batches_tracked if self.training and mean is not None else None
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (int(counter) + 1)
        from_batch = bool(self.training) or mean is None
        output = functional.batch_norm(
            input, mean, var, self.weight, self.bias, from_batch, momentum, self.eps
        )
        if counter is not None:
            counter += 1
        return output

    def extra_repr(self) -> str:
        shown = self._settings("eps", "momentum", "affine")
        tracking = self._settings("track_running_stats")
        return f"{self.num_features}, {shown}, bias={self.bias is not None}, {tracking}"


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of (batch, channels, height, width)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of (batch, channels, depth, height, width)."""

    _ranks = (5,)
