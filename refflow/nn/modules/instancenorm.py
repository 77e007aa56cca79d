"""Instance normalisation layers."""

from __future__ import annotations

import warnings

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.nn import functional
from refflow.nn.modules.batchnorm import _LazyNormBase, _NormBase


class _InstanceNorm(_NormBase):
    """Applies `instance_norm`. By default it has neither parameters nor running statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def _channels_of(self, input: Tensor) -> int:
        return input.shape[-self._ranks[0]]

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (channels := self._channels_of(input)) != self.num_features:
            problem = f"the input has {channels} channels, but num_features is {self.num_features}"
            if self.affine:
                raise ValueError(f"{type(self).__name__}: {problem}")
            warnings.warn(problem, stacklevel=2)
        is_single = input.ndim == self._ranks[0]
        state = self.running_mean, self.running_var, self.weight, self.bias
        from_input = bool(self.training or not self.track_running_stats)
        output = functional.instance_norm(
            input.unsqueeze(0) if is_single else input,
            *state,
            from_input,
            self.momentum or 0.0,
            self.eps,
        )
        return output.squeeze(0) if is_single else output


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of ([batch,] channels, length)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of ([batch,] channels, height, width)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of ([batch,] channels, depth, height, width)."""

    _ranks = (4, 5)


class LazyInstanceNorm1d(_LazyNormBase, _InstanceNorm):
    """A lazy `InstanceNorm1d`, which takes `num_features` from its first input."""

    cls_to_become = InstanceNorm1d
    _ranks = InstanceNorm1d._ranks


class LazyInstanceNorm2d(_LazyNormBase, _InstanceNorm):
    """A lazy `InstanceNorm2d`, which takes `num_features` from its first input."""

    cls_to_become = InstanceNorm2d
    _ranks = InstanceNorm2d._ranks


class LazyInstanceNorm3d(_LazyNormBase, _InstanceNorm):
    """A lazy `InstanceNorm3d`, which takes `num_features` from its first input."""

    cls_to_become = InstanceNorm3d
    _ranks = InstanceNorm3d._ranks
