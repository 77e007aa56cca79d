"""Transforms that map each number on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import refflow as rf
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.distributions import constraints
from refflow.distributions.transforms.base import Described
from refflow.distributions.utils import _sum_rightmost
from refflow.nn.functional import logsigmoid

if TYPE_CHECKING:
    from refflow.distributions.distribution import Distribution


def inside_unit_interval(p: Tensor) -> Tensor:
    """Moves 0 and 1 just far enough inwards to have finite logits."""
    limits = finfo(p.dtype)
    return p.clamp(limits.tiny, 1 - limits.eps)


class _Rising(Described):
    domain, bijective, sign = constraints.real, True, 1


class ExpTransform(_Rising):
    """y = exp(x)"""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """y = 1 / (1 + exp(-x)), which never rounds to 0 or 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(_Rising):
    """y = log(1 + exp(x))"""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return -logsigmoid(-x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """y = tanh(x). That rounds to ±1 early, so use `cache_size=1` to invert it."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (logsigmoid(2 * x) - x + math.log(2))


class CumulativeDistributionTransform(_Rising):
    """y = distribution.cdf(x), as copulas need it."""

    codomain, _fields = constraints.unit_interval, ("distribution",)

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    domain = property(lambda self: self.distribution.support)

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class AbsTransform(Described):
    """y = |x|. The inverse picks the positive side."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Described):
    """Its parameters broadcast against its input."""

    bijective = True

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        own = (getattr(vars(self)[name], "shape", ()) for name in self._fields)
        return rf.broadcast_shapes(shape, *own)

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """y = x ** exponent"""

    domain = codomain = constraints.positive
    _fields = ("exponent",)

    def __init__(self, exponent: Tensor | float, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        is_tensor = isinstance(exponent, Tensor)
        self.exponent = rf.as_tensor(exponent, dtype=None if is_tensor else get_default_dtype())

    @property
    def sign(self) -> Tensor:
        return self.exponent.sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.exponent.abs().log() + rf.xlogy(self.exponent - 1, x)


class AffineTransform(_Broadcasting):
    """y = loc + scale·x, where the last `event_dim` dims count as one event."""

    _fields = ("loc", "scale", "_event_dim")

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim

    domain = codomain = property(
        lambda self: constraints._widened(constraints.real, self._event_dim)
    )

    @property
    def sign(self) -> Tensor | int:
        scale = self.scale
        return scale.sign() if isinstance(scale, Tensor) else int(scale > 0) - int(scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_tensor(self.scale)
        return _sum_rightmost(
            scale.abs().log().expand(self.forward_shape(x.shape)), self._event_dim
        )
