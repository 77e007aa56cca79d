"""Named distributions that are defined by transforming a simpler one.

Each validates its own parameters and values, so its base distribution does not.
"""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.distributions import constraints
from refflow.distributions.derived import TransformedDistribution
from refflow.distributions.distribution import Value
from refflow.distributions.gammas import Exponential, Gamma
from refflow.distributions.location_scale import Cauchy, LocationScale, Normal, Uniform
from refflow.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    PowerTransform,
    StickBreakingTransform,
    Transform,
)
from refflow.distributions.utils import broadcast_all, euler_constant


class _Mapped(TransformedDistribution):
    has_rsample = True

    def cdf(self, value: Tensor) -> Tensor:
        return super().cdf(self._valid(value))


class _OfNormal(_Mapped):
    arg_constraints = LocationScale.arg_constraints

    @property
    def _normal(self) -> Normal:
        normal: Normal = getattr(self.base_dist, "base_dist", self.base_dist)
        return normal

    loc = property(lambda self: self._normal.loc)
    scale = property(lambda self: self._normal.scale)


class LogNormal(_OfNormal):
    """The exponential of `Normal(loc, scale)`."""

    support = constraints.positive

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    mean = property(lambda self: (self.loc + self.scale.square() / 2).exp())
    mode = property(lambda self: (self.loc - self._normal.variance).exp())
    variance = property(lambda self: self.mean.square() * self.scale.square().expm1())

    def entropy(self) -> Tensor:
        return self._normal.entropy() + self._normal.loc


class LogisticNormal(_OfNormal):
    """Points on a simplex with n + 1 corners, by stick-breaking from n normal draws."""

    support = constraints.simplex

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        loc, scale = rf.atleast_1d(*broadcast_all(loc, scale))
        super().__init__(Normal(loc, scale, False), StickBreakingTransform(), validate_args)


class _Folded(_Mapped):
    """The absolute value of a draw that is symmetric about 0."""

    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    base_dist: LocationScale

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    mode = property(lambda self: rf.zeros_like(self.scale))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._valid(rf.as_tensor(value))
        return (self.base_dist.log_prob(value) + math.log(2)).where(value >= 0, -math.inf)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The absolute value of `Normal(0, scale)`."""

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, False), AbsTransform(), validate_args)

    mean = property(lambda self: math.sqrt(2 / math.pi) * self.scale)
    variance = property(lambda self: (1 - 2 / math.pi) * self.scale.square())

    def cdf(self, value: Tensor) -> Tensor:
        return (self._valid(value) / (self.scale * math.sqrt(2))).erf()

    def icdf(self, value: Tensor) -> Tensor:
        return value.erfinv() * self.scale * math.sqrt(2)


class HalfCauchy(_Folded):
    """The absolute value of `Cauchy(0, scale)`."""

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, False), AbsTransform(), validate_args)

    mean = variance = property(lambda self: rf.full_like(self.scale, math.inf))

    def cdf(self, value: Tensor) -> Tensor:
        return (self._valid(value) / self.scale).atan() * (2 / math.pi)

    def icdf(self, value: Tensor) -> Tensor:
        return (value.double() * (math.pi / 2)).tan().to(value.dtype) * self.scale


class Gumbel(_Mapped):
    """The limit of maxima: below z = (x - loc) / scale with probability exp(-exp(-z))."""

    arg_constraints, support = LocationScale.arg_constraints, constraints.real
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._keep_broadcast(loc=loc, scale=scale)
        limits, log = finfo(self.loc.dtype), ExpTransform().inv
        base = Uniform(rf.full_like(self.loc, limits.tiny), 1 - limits.eps, False)
        steps: list[Transform] = [
            log,
            AffineTransform(0, -1),
            log,
            AffineTransform(self.loc, -self.scale),
        ]
        super().__init__(base, steps, validate_args)

    mean = property(lambda self: self.loc + euler_constant * self.scale)
    mode = property(lambda self: self.loc)
    stddev = property(lambda self: self.scale * (math.pi / math.sqrt(6)))
    variance = property(lambda self: self.stddev.square())

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._valid(value) - self.loc) / self.scale
        return -z - (-z).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-((self.loc - self._valid(value)) / self.scale).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return 1 + euler_constant + self.scale.log()


class Pareto(_Mapped):
    """Exceeds x with probability (scale / x)^alpha. Moments that diverge are inf."""

    arg_constraints = dict.fromkeys(("alpha", "scale"), constraints.positive)
    alpha: Tensor
    scale: Tensor

    def __init__(self, scale: Value, alpha: Value, validate_args: bool | None = None) -> None:
        self._keep_broadcast(scale=scale, alpha=alpha)
        steps: list[Transform] = [ExpTransform(), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.alpha, False), steps, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    mean = property(lambda self: _over_excess(self.scale * self.alpha, self.alpha, 1))
    mode = property(lambda self: self.scale)

    @property
    def variance(self) -> Tensor:
        spread = (self.scale / (self.alpha.clamp(min=2) - 1)).square()
        return _over_excess(spread * self.alpha, self.alpha, 2)

    def entropy(self) -> Tensor:
        return 1 + 1 / self.alpha + (self.scale / self.alpha).log()


def _over_excess(x: Tensor, shape: Tensor, order: int) -> Tensor:
    """x / (shape - order), or inf where the moment of that order diverges."""
    return (x / (shape - order).where(shape > order, 1)).where(shape > order, math.inf)


class InverseGamma(_Mapped):
    """The reciprocal of `Gamma(concentration, rate)`. Moments that diverge are inf."""

    arg_constraints = dict(Gamma.arg_constraints)
    support = constraints.positive
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Value, rate: Value, validate_args: bool | None = None
    ) -> None:
        self._keep_broadcast(concentration=concentration, rate=rate)
        reciprocal = PowerTransform(self.rate.new_tensor(-1))
        super().__init__(Gamma(self.concentration, self.rate, False), reciprocal, validate_args)

    mean = property(lambda self: _over_excess(self.rate, self.concentration, 1))
    mode = property(lambda self: self.rate / (1 + self.concentration))

    @property
    def variance(self) -> Tensor:
        spread = (self.rate / (self.concentration.clamp(min=2) - 1)).square()
        return _over_excess(spread, self.concentration, 2)

    def cdf(self, value: Tensor) -> Tensor:
        return rf.igammac(self.concentration, self.rate / self._valid(value))

    def entropy(self) -> Tensor:
        mean_log = self.rate.log() - self.concentration.digamma()
        return 2 * mean_log + Gamma.entropy(self.base_dist)


class Weibull(_Mapped):
    """Exceeds x with probability exp(-(x / scale)^concentration)."""

    arg_constraints = dict.fromkeys(("scale", "concentration"), constraints.positive)
    support = constraints.positive
    scale: Tensor
    concentration: Tensor

    def __init__(
        self, scale: Value, concentration: Value, validate_args: bool | None = None
    ) -> None:
        self._keep_broadcast(scale=scale, concentration=concentration)
        steps: list[Transform] = [
            PowerTransform(1 / self.concentration),
            AffineTransform(0, self.scale),
        ]
        super().__init__(Exponential(rf.ones_like(self.scale), False), steps, validate_args)

    def _moment(self, order: int) -> Tensor:
        return (
            1 + order / self.concentration.double()
        ).lgamma().exp() * self.scale.double() ** order

    mean = property(lambda self: self._moment(1).to(self.scale.dtype))
    variance = property(lambda self: (self._moment(2) - self._moment(1) ** 2).to(self.scale.dtype))

    @property
    def mode(self) -> Tensor:
        power = 1 / self.concentration
        return self.scale * (1 - power).clamp(min=0) ** power

    def log_prob(self, value: Tensor) -> Tensor:
        k, z = self.concentration, self._valid(value) / self.scale
        return (k / self.scale).log() + rf.xlogy(k - 1, z) - z**k

    def entropy(self) -> Tensor:
        k = self.concentration
        return 1 + (self.scale / k).log() + euler_constant * (k - 1) / k


class Kumaraswamy(_Mapped):
    """Exceeds x with probability (1 - x^concentration1)^concentration0."""

    arg_constraints = dict.fromkeys(("concentration1", "concentration0"), constraints.positive)
    support = constraints.unit_interval
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Value, concentration0: Value, validate_args: bool | None = None
    ) -> None:
        self._keep_broadcast(concentration1=concentration1, concentration0=concentration0)
        a, b = self.concentration1, self.concentration0
        steps: list[Transform] = [
            PowerTransform(1 / b),
            AffineTransform(1, -1),
            PowerTransform(1 / a),
        ]
        super().__init__(Uniform(rf.zeros_like(a), 1, False), steps, validate_args)

    def _moment(self, order: int) -> Tensor:
        power, b = order / self.concentration1.double(), self.concentration0.double()
        return ((1 + power).lgamma() + (1 + b).lgamma() - (1 + power + b).lgamma()).exp()

    def _narrow(self, x: Tensor) -> Tensor:
        return x.to(self.concentration1.dtype)

    mean = property(lambda self: self._narrow(self._moment(1)))
    variance = property(lambda self: self._narrow(self._moment(2) - self._moment(1) ** 2))

    @property
    def mode(self) -> Tensor:
        """NaN where the density is flat or unbounded."""
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).where((a >= 1) & (b >= 1), math.nan)

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, x = self.concentration1, self.concentration0, self._valid(value)
        return (a * b).log() + rf.xlogy(a - 1, x) + rf.xlogy(b - 1, -(a * x.log()).expm1())

    def cdf(self, value: Tensor) -> Tensor:
        power = self._valid(value) ** self.concentration1
        return -(self.concentration0 * (-power).log1p()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return (-((-value).log1p() / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        harmonic = (b + 1).digamma() + euler_constant
        return (b - 1) / b + (a - 1) / a * harmonic - (a * b).log()
