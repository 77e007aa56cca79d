"""The gamma distribution, its special cases, and ratios of its draws."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.distributions import constraints
from refflow.distributions.distribution import SCALAR, Builtin, ExponentialFamily, Shape, Value
from refflow.nn.functional import one_hot
from refflow.ops.random.standard_gamma import _sample_dirichlet, _standard_gamma, log_gamma_draws


def _positive(x: Tensor) -> Tensor:
    """Clamps draws that underflowed to zero, where the density could not be evaluated."""
    return x.clamp(min=finfo(x.dtype).tiny)


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the beta function of the last dim."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


class Exponential(Builtin, ExponentialFamily):
    """The waiting time for an event that occurs at `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support, has_rsample = constraints.nonnegative, True
    _mean_carrier_measure = 0
    rate: Tensor

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, rate=rate)

    mean = stddev = property(lambda self: 1 / self.rate)
    mode = property(lambda self: rf.zeros_like(self.rate))
    variance = property(lambda self: self.mean.square())
    _natural_params = property(lambda self: (-self.rate,))

    def _log_normalizer(self, x: Tensor) -> Tensor:
        return -(-x).log()

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._blank(sample_shape, self.rate).exponential_() / self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._valid(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._valid(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(Builtin, ExponentialFamily):
    """Density proportional to x^(concentration - 1)·exp(-rate·x)."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support, has_rsample = constraints.nonnegative, True
    _mean_carrier_measure = 0
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Value, rate: Value, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration=concentration, rate=rate)

    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: (self.concentration - 1).clamp(min=0) / self.rate)
    variance = property(lambda self: self.mean / self.rate)
    _natural_params = property(lambda self: (self.concentration - 1, -self.rate))

    def _log_normalizer(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + 1).lgamma() - (x + 1) * (-y).log()

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shapes = self.concentration.expand(self._extended_shape(sample_shape))
        return _positive(_standard_gamma(shapes) / self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._valid(rf.as_tensor(value, dtype=self.rate.dtype, device=self.rate.device))
        a, rate = self.concentration.double(), self.rate.double()  # Large terms cancel here.
        x = rate * value
        return (rf.xlogy(a - 1, x) - x + (rate.log() - a.lgamma())).to(value.dtype)

    def cdf(self, value: Tensor) -> Tensor:
        return rf.igamma(self.concentration, self._valid(value) * self.rate)

    def entropy(self) -> Tensor:
        a = self.concentration.double()
        return (a.lgamma() + a - (a - 1) * a.digamma() - self.rate.log()).to(self.rate.dtype)


class Chi2(Gamma):
    """The sum of `df` squared standard normals."""

    arg_constraints = {"df": constraints.positive}

    def __init__(self, df: Value, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    df = property(lambda self: 2 * self.concentration)


class Dirichlet(Builtin, ExponentialFamily):
    """Vectors that sum to 1, with density proportional to Π xᵢ^(concentrationᵢ - 1)."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support, has_rsample = constraints.simplex, True
    _mean_carrier_measure = 0
    concentration: Tensor

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("concentration needs a dim of categories, but has no dims")
        self._keep_broadcast(concentration=concentration)
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    _total = property(lambda self: self.concentration.sum(-1, keepdim=True))
    mean = property(lambda self: self.concentration / self._total)
    variance = property(
        lambda self: self.mean * (1 - self.concentration / self._total) / (self._total + 1)
    )
    _natural_params = property(lambda self: (self.concentration - 1,))

    def _log_normalizer(self, x: Tensor) -> Tensor:
        return log_beta(x + 1)

    @property
    def mode(self) -> Tensor:
        """The mode. If every corner is a peak it is the first, and if an edge is
        highest it is NaN.
        """
        excess = (self.concentration - 1).clamp(min=0)
        corners = (self.concentration < 1).all(-1, keepdim=True)
        first = one_hot(excess.argmax(-1), excess.shape[-1]).to(excess.dtype)
        excess = first.where(corners, excess)
        return excess / excess.sum(-1, keepdim=True)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return _sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        a = self.concentration.double()
        density = rf.xlogy(a - 1, self._valid(value).double()).sum(-1) - log_beta(a)
        return density.to(rf.result_type(value, self.concentration))

    def _mean_log(self) -> Tensor:
        a = self.concentration.double()
        return a.digamma() - a.sum(-1, keepdim=True).digamma()

    def entropy(self) -> Tensor:
        a = self.concentration.double()
        return (log_beta(a) - ((a - 1) * self._mean_log()).sum(-1)).to(self.concentration.dtype)


class Beta(Builtin, ExponentialFamily):
    """The first component of a `Dirichlet` with two components."""

    arg_constraints = dict.fromkeys(("concentration1", "concentration0"), constraints.positive)
    support, has_rsample = constraints.unit_interval, True
    _mean_carrier_measure = 0
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Value, concentration0: Value, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(rf.stack([self.concentration1, self.concentration0], -1), False)

    mean = property(lambda self: self._dirichlet.mean[..., 0])
    variance = property(lambda self: self._dirichlet.mean.prod(-1) / (self._total + 1))
    mode = property(lambda self: self._dirichlet.mode[..., 0])
    _total = property(lambda self: self.concentration1 + self.concentration0)
    _natural_params = property(lambda self: (self.concentration1 - 1, self.concentration0 - 1))

    def _log_normalizer(self, x: Tensor, y: Tensor) -> Tensor:
        return log_beta(rf.stack([x, y], -1) + 1)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        x = self._valid(value).double()
        density = self._dirichlet.log_prob(rf.stack([x, 1 - x], -1))
        return density.to(rf.result_type(value, self.concentration1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class FisherSnedecor(Builtin):
    """The ratio of two chi-squared draws, each per degree of freedom. Absent moments are NaN."""

    arg_constraints = dict.fromkeys(("df1", "df2"), constraints.positive)
    support, has_rsample = constraints.positive, True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Value, df2: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        return self.df2 / (self.df2 - 2).where(self.df2 > 2, math.nan)

    @property
    def mode(self) -> Tensor:
        peak = (1 - 2 / self.df1) / (1 + 2 / self.df2)
        return peak.where(self.df1 > 2, math.nan)

    @property
    def variance(self) -> Tensor:
        spread = (self.df1 + self.df2 - 2) / (self.df2 - 4).where(self.df2 > 4, math.nan)
        return 2 * self.mean.square() * spread / self.df1

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape = self._extended_shape(sample_shape)
        top, bottom = (
            log_gamma_draws(df.expand(shape) / 2) - df.log() for df in (self.df1, self.df2)
        )
        most = math.log(finfo(self.df1.dtype).max / 2)
        return _positive((top - bottom).clamp(max=most).exp().to(self.df1.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self.df1.double() / 2, self.df2.double() / 2
        odds = self._valid(value).double() * a / b
        density = rf.xlogy(a - 1, odds) - (a + b) * odds.log1p() + (a / b).log()
        return (density - log_beta(rf.stack([a, b], -1))).to(rf.result_type(value, self.df1))
