"""Location-scale families, which shift and scale one standard distribution."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.distributions import constraints
from refflow.distributions.distribution import SCALAR, Builtin, ExponentialFamily, Shape, Value
from refflow.ops.random.standard_gamma import _standard_gamma

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class LocationScale(Builtin):
    """The distribution of loc + scale·z. A subclass describes z."""

    arg_constraints: dict[str, constraints.Constraint] = {
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    support: constraints.Constraint = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    def _fill(self, blank: Tensor) -> Tensor:
        """Fills `blank` with draws of the standard distribution z."""
        return self._quantile(blank.uniform_())

    def _log_density(self, z: Tensor) -> Tensor:
        raise self._missing("log_prob")

    def _share_below(self, z: Tensor) -> Tensor:
        raise self._missing("cdf")

    def _quantile(self, p: Tensor) -> Tensor:
        raise self._missing("icdf")

    def _standard_entropy(self) -> Value:
        raise self._missing("entropy")

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._valid(value) - self.loc) / self.scale

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._fill(self._blank(sample_shape, self.loc)) * self.scale + self.loc

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(self._standardized(value)) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._share_below(self._standardized(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._quantile(rf.as_tensor(value)) * self.scale + self.loc

    def entropy(self) -> Tensor:
        return self.scale.log() + self._standard_entropy()


class Normal(LocationScale, ExponentialFamily):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    _mean_carrier_measure = 0

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    stddev = property(lambda self: self.scale)
    variance = property(lambda self: self.scale.square())
    _natural_params = property(lambda self: (self.loc / self.variance, -0.5 / self.variance))

    def _log_normalizer(self, x: Tensor, y: Tensor) -> Tensor:
        return (-math.pi / y).log() / 2 - x.square() / (4 * y)

    def _fill(self, blank: Tensor) -> Tensor:
        return blank.normal_()

    def _log_density(self, z: Tensor) -> Tensor:
        return z.square() * -0.5 - LOG_ROOT_TWO_PI

    def _share_below(self, z: Tensor) -> Tensor:
        return rf.special.ndtr(z)

    def _quantile(self, p: Tensor) -> Tensor:
        return rf.special.ndtri(p)

    def _standard_entropy(self) -> float:
        return LOG_ROOT_TWO_PI + 0.5


class Cauchy(LocationScale):
    """Density 1 / (π(1 + z²)). Its mean is NaN, and its variance inf."""

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    mean = property(lambda self: rf.full_like(self.loc, math.nan))
    variance = property(lambda self: rf.full_like(self.loc, math.inf))

    def _fill(self, blank: Tensor) -> Tensor:
        return blank.cauchy_()

    def _log_density(self, z: Tensor) -> Tensor:
        return -2 * z.hypot(z.new_ones(())).log() - math.log(math.pi)

    def _share_below(self, z: Tensor) -> Tensor:
        return z.new_ones(()).atan2(-z) / math.pi

    def _quantile(self, p: Tensor) -> Tensor:
        return ((p.double() - 0.5) * math.pi).tan().to(p.dtype)

    def _standard_entropy(self) -> float:
        return math.log(4 * math.pi)


class Laplace(LocationScale):
    """Density exp(-|z|) / 2."""

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    stddev = property(lambda self: self.scale * math.sqrt(2))
    variance = property(lambda self: self.scale.square() * 2)

    def _fill(self, blank: Tensor) -> Tensor:
        u = blank.uniform_(finfo(blank.dtype).eps - 1, 1)
        return (-u.abs()).log1p().copysign(u)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _share_below(self, z: Tensor) -> Tensor:
        tail = z.where(z < 0, -z).exp() / 2
        return tail.where(z < 0, 1 - tail)

    def _quantile(self, p: Tensor) -> Tensor:
        depth = (2 * p.where(p < 0.5, 1 - p)).log()
        return depth.where(p < 0.5, -depth)

    def _standard_entropy(self) -> float:
        return 1 + math.log(2)


class StudentT(LocationScale):
    """A normal draw divided by the root of an independent chi-squared draw per degree
    of freedom.
    """

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Tensor

    def __init__(
        self, df: Value, loc: Value = 0.0, scale: Value = 1.0, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, df=df, loc=loc, scale=scale)

    mean = property(lambda self: self.loc.masked_fill(self.df <= 1, math.nan))

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2).where(self.df > 2, 1)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def _log_area(self) -> Tensor:
        df = self.df.double()
        return (df / 2).lgamma() - (df / 2 + 0.5).lgamma() + (math.pi * df).log() / 2

    def _fill(self, blank: Tensor) -> Tensor:
        half = (self.df / 2).expand(blank.shape)
        return blank.normal_() * half.sqrt() * _standard_gamma(half).rsqrt()

    def _log_density(self, z: Tensor) -> Tensor:
        return (z.square() / self.df).log1p() * (-1 - self.df) / 2 - self._log_area().to(z.dtype)

    def _standard_entropy(self) -> Tensor:
        half = self.df.double() / 2
        tails = (half + 0.5) * ((half + 0.5).digamma() - half.digamma())
        return (tails + self._log_area()).to(self.scale.dtype)


class GeneralizedPareto(LocationScale):
    """Exceeds z with probability (1 + cz)^(-1/c), or exp(-z) where the concentration c is 0."""

    arg_constraints = {**LocationScale.arg_constraints, "concentration": constraints.real}
    concentration: Tensor

    def __init__(
        self, loc: Value, scale: Value, concentration: Value, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.where(self.concentration < 0, math.inf))

    def _below(self, limit: float) -> Tensor:
        """The concentration where a moment exists, and otherwise 0."""
        return self.concentration.where(self.concentration < limit, 0)

    @property
    def mean(self) -> Tensor:
        mean = self.loc + self.scale / (1 - self._below(1))
        return mean.where(self.concentration < 1, math.nan)

    @property
    def variance(self) -> Tensor:
        c = self._below(0.5)
        return ((self.scale / (1 - c)).square() / (1 - 2 * c)).where(
            self.concentration < 0.5, math.nan
        )

    def _hazard(self, z: Tensor) -> Tensor:
        """log(1 + cz) / c. At c = 0 a series gives the value and its gradient."""
        c = self.concentration
        flat, at_zero = c == 0, z.where(c == 0, 0)
        return (at_zero - c * at_zero.square() / 2).where(flat, (c * z).log1p() / c.where(~flat, 1))

    def _log_density(self, z: Tensor) -> Tensor:
        c = self.concentration
        return -(1 + c) * self._hazard(z.masked_fill((c == -1) & (z == 1), 0))

    def _share_below(self, z: Tensor) -> Tensor:
        return -(-self._hazard(z)).expm1()

    def _quantile(self, p: Tensor) -> Tensor:
        c, hazard = self.concentration, -(-p).log1p()
        series = hazard + c * hazard.nan_to_num(posinf=0).square() / 2
        return series.where(c == 0, (c * hazard).expm1() / c.where(c != 0, 1))

    def _standard_entropy(self) -> Tensor:
        return self.concentration + 1

    def log_survival_function(self, value: Tensor) -> Tensor:
        return -self._hazard(self._standardized(value))

    def log_cdf(self, value: Tensor) -> Tensor:
        above = self.log_survival_function(value)
        likely = above < -math.log(2)
        near_zero = (-above.where(likely, -1).exp()).log1p()
        return near_zero.where(likely, (-above.expm1()).log())


class Uniform(Builtin):
    """Every number in [low, high) is as likely as any other. The mode is NaN."""

    has_rsample = True
    low: Tensor
    high: Tensor

    def __init__(self, low: Value, high: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        below, above = constraints.less_than(self.high), constraints.greater_than(self.low)
        return {"low": below, "high": above}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def _width(self) -> Tensor:
        return self.high - self.low

    mean = property(lambda self: (self.low + self.high) / 2)
    mode = property(lambda self: self.high * math.nan)
    stddev = property(lambda self: self._width / math.sqrt(12))
    variance = property(lambda self: self._width.square() / 12)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.icdf(self._blank(sample_shape, self.low).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        inside = (self.low <= self._valid(value)) & (self.high > value)
        return inside.to(self.low.dtype).log() - self._width.log()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._valid(value) - self.low) / self._width).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * self._width

    def entropy(self) -> Tensor:
        return self._width.log()
