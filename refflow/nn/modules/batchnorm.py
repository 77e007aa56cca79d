"""Batch normalisation layers, and the base class that they share with instance normalisation."""

from __future__ import annotations

from typing import Any, ClassVar

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.nn import functional, init
from refflow.nn.modules.lazy import LazyModuleMixin, materialize
from refflow.nn.modules.module import Module
from refflow.nn.parameter import (
    UninitializedBuffer,
    UninitializedParameter,
    is_lazy,
    unset_parameter,
)
from refflow.ops.creation.factories import empty, zeros


class _NormBase(Module):
    """Holds an optional scale and shift for each channel, and optional running statistics."""

    _version = 2  # Version 1 had no `num_batches_tracked`.
    _ranks: ClassVar[tuple[int, ...]]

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
        self.register_parameter("weight", unset_parameter(num_features, device, dtype, affine))
        self.register_parameter(
            "bias", unset_parameter(num_features, device, dtype, affine and bias)
        )
        for name in ("running_mean", "running_var"):
            vector = empty(num_features, device=device, dtype=dtype)
            self.register_buffer(name, vector if track_running_stats else None)
        counter = zeros((), device=device, dtype=dtypes.int64)
        self.register_buffer("num_batches_tracked", counter if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        fill(self, running_mean=0, running_var=1, num_batches_tracked=0)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        fill(self, weight=1, bias=0)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__}: expected {'D or '.join(map(str, self._ranks))}D input, "
                f"not {input.ndim}D input of shape {tuple(input.shape)}"
            )

    def _channels_of(self, input: Tensor) -> int:
        return input.shape[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "num_batches_tracked"):  # It was pickled before PyTorch 0.4.1.
            mean = self.running_mean
            counter = None if mean is None else mean.new_zeros((), dtype=dtypes.int64)
            self.register_buffer("num_batches_tracked", counter)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *rest: Any,
        **named: Any,
    ) -> None:
        counter = self.num_batches_tracked
        if local_metadata.get("version", 1) < 2 and counter is not None:
            kept = zeros((), dtype=dtypes.int64) if counter.is_meta else counter
            state_dict.setdefault(prefix + "num_batches_tracked", kept)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)

    def extra_repr(self) -> str:
        shown = self._settings("eps", "momentum", "affine")
        tracking = self._settings("track_running_stats")
        return f"{self.num_features}, {shown}, bias={self.bias is not None}, {tracking}"


def fill(module: Module, **values: int) -> None:
    """Fills each of the named tensors with its value, if the module has that tensor."""
    for name, value in values.items():
        if (tensor := getattr(module, name)) is not None and not is_lazy(tensor):
            init.constant_(tensor, value)


class _LazyNormBase(LazyModuleMixin, _NormBase):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        for name, tensor in list(self._own_state()):
            if tensor.ndim:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=device, dtype=dtype))

    def initialize_parameters(self, input: Tensor) -> None:
        self._check_input_dim(input)
        self.num_features = self._channels_of(input)
        if self.has_uninitialized_params():
            materialize(*((tensor, (self.num_features,)) for _, tensor in self._own_state()))
            self.reset_parameters()


class _BatchNorm(_NormBase):
    """Applies `batch_norm` with its own parameters and running statistics.

    With `momentum=None` the running statistics are plain averages over all batches. Without
    `track_running_stats` there are none, and evaluation uses the statistics of the batch too.
    """

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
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


class BatchNorm1d(_BatchNorm):
    """Applies batch normalisation to (batch, channels) or (batch, channels, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Applies batch normalisation to (batch, channels, height, width)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Applies batch normalisation to (batch, channels, depth, height, width)."""

    _ranks = (5,)


class LazyBatchNorm1d(_LazyNormBase, _BatchNorm):
    """A lazy `BatchNorm1d`, which takes `num_features` from its first input."""

    cls_to_become = BatchNorm1d
    _ranks = BatchNorm1d._ranks


class LazyBatchNorm2d(_LazyNormBase, _BatchNorm):
    """A lazy `BatchNorm2d`, which takes `num_features` from its first input."""

    cls_to_become = BatchNorm2d
    _ranks = BatchNorm2d._ranks


class LazyBatchNorm3d(_LazyNormBase, _BatchNorm):
    """A lazy `BatchNorm3d`, which takes `num_features` from its first input."""

    cls_to_become = BatchNorm3d
    _ranks = BatchNorm3d._ranks
