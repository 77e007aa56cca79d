"""Continuous relaxations of the Bernoulli and categorical distributions, which pass gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions import constraints
from refflow.distributions.categories import Chances, Weighted
from refflow.distributions.derived import TransformedDistribution
from refflow.distributions.distribution import SCALAR, ExponentialFamily, Shape, Value
from refflow.distributions.transforms import ExpTransform, SigmoidTransform
from refflow.distributions.utils import clamp_probs
from refflow.nn.functional import logsigmoid

_BERNOULLI_NUMBERS = (
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798,
    -174611 / 330, 854513 / 138,
)  # fmt: skip


def _cumulant(order: int, t: Tensor, closed_form: Callable[[Tensor], Tensor]) -> Tensor:
    """A derivative of log(sinh(t/2) / (t/2)) = Σ Bₙ tⁿ / (n·n!), over even n > 0.

    The closed forms cancel near 0, so the series serves for |t| < 1.
    """
    near = t.abs() < 1
    small, series = t.where(near, 0), t.new_zeros(())
    for k, number in reversed(list(enumerate(_BERNOULLI_NUMBERS, 1))):
        series = series * small.square() + number / (2 * k * math.factorial(2 * k - order))
    return (series * small ** (2 - order)).where(near, closed_form(t.where(~near, 1)))


class ContinuousBernoulli(Chances, ExponentialFamily):
    """Density proportional to exp(logits·x) on [0, 1].

    Where `probs` is within `lims`, `cdf` and `icdf` are those of the uniform distribution, as in
    PyTorch; `lims=(0.5, 0.5)` turns that off. Nothing else depends on `lims`.
    """

    support, has_rsample = constraints.unit_interval, True
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Value | None = None,
        logits: Value | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        self._define(validate_args, **self._either(probs, logits))

    _natural_params = property(lambda self: (self.logits,))

    def _log_normalizer(self, x: Tensor) -> Tensor:
        def closed_form(t: Tensor) -> Tensor:
            return t.abs() / 2 + (-(-t.abs()).expm1() / t.abs()).log()

        return x / 2 + _cumulant(0, x, closed_form)

    @property
    def mean(self) -> Tensor:
        t = self.logits.double()
        return (0.5 + _cumulant(1, t, lambda t: 0.5 / (t / 2).tanh() - 1 / t)).to(self._param.dtype)

    @property
    def variance(self) -> Tensor:
        def closed_form(t: Tensor) -> Tensor:
            return t**-2 - (-t.abs()).exp() / (-t.abs()).expm1().square()

        return _cumulant(2, self.logits.double(), closed_form).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        t = self.logits.double()
        density = t * self._valid(value).double() - self._log_normalizer(t)
        return density.to(rf.result_type(value, self._param))

    def entropy(self) -> Tensor:
        wide = ContinuousBernoulli(logits=self.logits.double(), validate_args=False)
        return -wide.log_prob(wide.mean).to(self._param.dtype)

    def _unless_flat(self, exact: Tensor, value: Tensor) -> Tensor:
        return value.where((self.probs > self._lims[0]) & (self.probs <= self._lims[1]), exact)

    def cdf(self, value: Tensor) -> Tensor:
        # The mass below x is x times the mean of exp(logits·y) over y in [0, x].
        x, t = self._valid(value).double().clamp(0, 1), self.logits.double()
        share = x * (self._log_normalizer(t * x) - self._log_normalizer(t)).exp()
        return self._unless_flat(share, x).to(rf.result_type(value, self._param))

    def _quantile(self, p: Tensor) -> Tensor:
        """log(1 + p·(exp(t) - 1)) / t, without its 0 / 0 and its overflow."""
        u, t = p.double(), self.logits.double()
        flat, steep = t.abs() < 1e-5, t.abs() > 30
        mild, far = t.where(~flat & ~steep, 1), t.where(steep, 1)
        series = u + u * (1 - u) * t * (1 / 2 + (1 - 2 * u) * t / 6)
        mixed = (1 - u) * (-far.relu()).exp() + u * (-(-far).relu()).exp()
        x = ((mixed.log() + far.relu()) / far).where(steep, (u * mild.expm1()).log1p() / mild)
        return series.where(flat, x).clamp(0, 1).to(rf.result_type(p, self._param))

    def icdf(self, value: Tensor) -> Tensor:
        return self._unless_flat(self._quantile(value), value)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._quantile(self._blank(sample_shape, self._param).uniform_())


class LogitRelaxedBernoulli(Chances):
    """The logit of a `RelaxedBernoulli`: (logits + logistic noise) / temperature."""

    support, has_rsample = constraints.real, True

    def __init__(
        self,
        temperature: Tensor,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        self._define(validate_args, **self._either(probs, logits))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        noise = clamp_probs(self._blank(sample_shape, self._param).uniform_()).logit()
        return (self.logits + noise) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._valid(value) * self.temperature - self.logits
        return logsigmoid(noise) + logsigmoid(-noise) + rf.as_tensor(self.temperature).log()


class ExpRelaxedCategorical(Weighted):
    """The logarithm of a `RelaxedOneHotCategorical`, which does not underflow."""

    support, has_rsample = constraints.real_vector, True

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        self._weigh(probs, logits, validate_args, vectors=True)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        waits = -clamp_probs(self._blank(sample_shape, self._param).uniform_()).log()
        return ((self.logits - waits.log()) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        shares = (self.logits - self._valid(value) * self.temperature).log_softmax(-1)
        stretch = (self._num_events - 1) * rf.as_tensor(self.temperature).log()
        return shares.sum(-1) + stretch + math.lgamma(self._num_events)


class _Relaxed(TransformedDistribution):
    has_rsample = True
    temperature = property(lambda self: self.base_dist.temperature)
    probs = property(lambda self: self.base_dist.probs)
    logits = property(lambda self: self.base_dist.logits)


class RelaxedBernoulli(_Relaxed):
    """Numbers in (0, 1) that approach Bernoulli draws as `temperature` falls to 0."""

    arg_constraints, support = Chances.arg_constraints, constraints.unit_interval

    def __init__(
        self,
        temperature: Tensor,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel-softmax: vectors that approach one-hot draws as `temperature` falls to 0."""

    arg_constraints, support = Weighted.arg_constraints, constraints.simplex

    def __init__(
        self,
        temperature: Tensor,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)
