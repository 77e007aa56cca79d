"""Distributions of counts.

The logarithms of their factorials and powers largely cancel, so they are added up in float64.
"""

from __future__ import annotations

import math

import refflow as rf
from refflow.autograd.grad_mode import no_grad
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.distributions import constraints
from refflow.distributions.categories import Chances, Weighted
from refflow.distributions.distribution import SCALAR, Builtin, ExponentialFamily, Shape, Value
from refflow.distributions.utils import broadcast_all
from refflow.nn.functional import logsigmoid
from refflow.ops.random.standard_gamma import _standard_gamma
from refflow.ops.rules.transforms import may_be_differentiated


def _log_factorial(n: Tensor) -> Tensor:
    return (n.double() + 1).lgamma()


def _times(count: Tensor, log_chance: Tensor) -> Tensor:
    """Returns `count · log_chance`, where 0 times minus infinity is 0."""
    return count * log_chance.masked_fill(log_chance.isinf() & (count == 0), 0)


def _log_sequence(logits: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """The log-probability of one sequence of trials with these outcomes."""
    return _times(successes, logsigmoid(logits)) + _times(failures, logsigmoid(-logits))


class Bernoulli(Chances, ExponentialFamily):
    """Draws 1 with probability `probs`, and otherwise 0. The mode of a fair coin is NaN."""

    support, has_enumerate_support = constraints.boolean, True
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define(validate_args, **self._either(probs, logits))

    mean = property(lambda self: self.probs)
    variance = property(lambda self: self.probs * self._complement)
    _natural_params = property(lambda self: (self.logits,))

    @property
    def mode(self) -> Tensor:
        return self.probs.detach().round().masked_fill(self.probs == 0.5, math.nan)

    def _log_normalizer(self, x: Tensor) -> Tensor:
        return -logsigmoid(-x)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        value, _ = broadcast_all(self._valid(value), self.logits)
        dtype = rf.result_type(value, self.logits)
        if self._validate_args and dtype is self.logits.dtype and not may_be_differentiated(value):
            return logsigmoid(self.logits * (2 * value.to(dtype) - 1))  # It is 0 or 1.
        value = value.to(dtype)
        return _log_sequence(self.logits, value, 1 - value)

    def entropy(self) -> Tensor:
        return -_log_sequence(self.logits, self.probs, self._complement)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._param.new_tensor([0, 1]), expand)


class _Trials(Chances):
    total_count: Tensor

    def _define_trials(
        self, count: Value, probs: Value | None, logits: Value | None, validate_args: bool | None
    ) -> None:
        ((name, chance),) = self._either(probs, logits).items()
        count, chance = broadcast_all(count, chance)
        self._define(validate_args, total_count=count.to(chance.dtype), **{name: chance})

    def _wide_logits(self) -> Tensor:
        if self._given == "logits":
            return self.logits.double()
        margin = finfo(self.probs.dtype).eps
        return self.probs.double().clamp(margin, 1 - margin).logit()


class Binomial(_Trials):
    """The number of successes in `total_count` independent trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Chances.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Value = 1,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define_trials(total_count, probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    mean = property(lambda self: self.total_count * self.probs)
    mode = property(lambda self: (self.mean + self.probs).floor().minimum(self.total_count))
    variance = property(lambda self: self.mean * self._complement)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return rf.binomial(self.total_count.detach().expand(shape), self.probs.detach())

    def _log_mass(self, successes: Tensor) -> Tensor:
        failures = self.total_count.double() - successes
        orders = _log_factorial(self.total_count) - _log_factorial(successes)
        sequence = _log_sequence(self._wide_logits(), successes.double(), failures)
        return orders - _log_factorial(failures) + sequence

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_mass(self._valid(value)).to(rf.result_type(value, self._param))

    def entropy(self) -> Tensor:
        log_mass = self._log_mass(self.enumerate_support(False))
        return -_times(log_mass.exp(), log_mass).sum(0).to(self._param.dtype)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        fewest, most = map(int, self.total_count.aminmax())
        if fewest != most:
            raise NotImplementedError(
                f"the batch has no common support: total_count goes from {fewest} to {most}"
            )
        counts = rf.arange(most + 1, dtype=self._param.dtype, device=self._param.device)
        return self._enumerated(counts, expand)


class NegativeBinomial(_Trials):
    """The number of successes before `total_count` failures, which need not be an integer."""

    arg_constraints = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define_trials(total_count, probs, logits, validate_args)

    _odds = property(lambda self: self.probs / self._complement)
    mean = property(lambda self: self.total_count * self._odds)
    mode = property(lambda self: ((self.total_count - 1) * self._odds).floor().clamp(min=0))
    variance = property(lambda self: self.mean / self._complement)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape = self.total_count.expand(self._extended_shape(sample_shape))
        with no_grad():
            return rf.poisson(_standard_gamma(shape) * self._odds)

    def log_prob(self, value: Tensor) -> Tensor:
        k, n = self._valid(value).double(), self.total_count.double()
        # With n = k = 0 the binomial coefficient is 1.
        stand_in = n.masked_fill((n == 0) & (k == 0), 1)
        orders = (stand_in + k).lgamma() - stand_in.lgamma() - _log_factorial(k)
        log_mass = orders + _log_sequence(self._wide_logits(), k, n)
        return log_mass.to(rf.result_type(value, self._param))


class Geometric(Chances):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._define(validate_args, **self._either(probs, logits))
        if self._validate_args and probs is not None:
            self._require(constraints.positive, self.probs, "the parameter probs")

    mean = property(lambda self: self._complement / self.probs)
    mode = property(lambda self: rf.zeros_like(self._param))
    variance = property(lambda self: self.mean / self.probs)

    def _log_failures(self, count: Tensor) -> Tensor:
        if self._given == "logits":
            return _times(count, logsigmoid(-self.logits))
        return count * (-self.probs.masked_fill((self.probs == 1) & (count == 0), 0)).log1p()

    def _log_mass(self, failures: Tensor) -> Tensor:
        success = self.probs.log() if self._given == "probs" else logsigmoid(self.logits)
        return self._log_failures(failures) + success

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        u = self._blank(sample_shape, self._param).uniform_(finfo(self._param.dtype).tiny, 1)
        return (u.log() / self._log_failures(u.new_ones(())).detach()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_mass(broadcast_all(self._valid(value), self._param)[0])

    def entropy(self) -> Tensor:
        return -self._log_mass(self.mean)


class Poisson(Builtin, ExponentialFamily):
    """The number of events in an interval in which `rate` events are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, rate=rate)

    mean = variance = property(lambda self: self.rate)
    mode = property(lambda self: self.rate.floor())
    _natural_params = property(lambda self: (self.rate.log(),))

    def _log_normalizer(self, x: Tensor) -> Tensor:
        return x.exp()

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return rf.poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        k, rate = broadcast_all(self._valid(value), self.rate)
        log_mass = k.double().xlogy(rate.double()) - rate - _log_factorial(k)
        return log_mass.to(rf.result_type(k, rate))


class Multinomial(Weighted):
    """The count of each category in `total_count` independent draws.

    `log_prob` takes the number of draws from the value, which may be smaller.
    """

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(f"total_count must be one int, not {total_count!r}")
        self.total_count = total_count
        self._weigh(probs, logits, validate_args, vectors=True)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        choices = self._indices((self.total_count, *sample_shape)).movedim(0, -1)
        tally = choices.new_zeros(self._extended_shape(sample_shape))
        return tally.scatter_add(-1, choices, rf.ones_like(choices)).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._valid(value).double()
        each = _times(counts, self.logits.double()) - _log_factorial(counts)
        log_mass = _log_factorial(counts.sum(-1)) + each.sum(-1)
        return log_mass.to(rf.result_type(value, self._param))

    def entropy(self) -> Tensor:
        """Computes the entropy as the mean of `-log_prob`, in which each count is binomial."""
        each = Binomial(self.total_count, self.probs.double(), validate_args=False)
        counts = each.enumerate_support(False)
        factorials = (each.log_prob(counts).exp() * _log_factorial(counts)).sum((0, -1))
        choices = self.total_count * self._choice_entropy().double()
        return (choices + factorials - math.lgamma(self.total_count + 1)).to(self._param.dtype)
