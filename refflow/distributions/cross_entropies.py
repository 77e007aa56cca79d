"""KL divergences between different families, computed as a cross-entropy minus an entropy.

The cross-entropy is the expectation of -log q under p. For each family of q, it needs only a few
expectations under p, such as those of x and log x. One formula thus serves every p that has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions.counts import Bernoulli, Binomial, Poisson
from refflow.distributions.distribution import Value
from refflow.distributions.gammas import Beta, Exponential, Gamma, log_beta
from refflow.distributions.kl import Rule, register_kl
from refflow.distributions.location_scale import LOG_ROOT_TWO_PI, Laplace, Normal, Uniform
from refflow.distributions.mapped import Gumbel, Pareto
from refflow.distributions.relaxed import ContinuousBernoulli


def _ends(d: Any) -> tuple[Value, Value]:
    return getattr(d.support, "lower_bound", -math.inf), getattr(d.support, "upper_bound", math.inf)


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    """Returns the mean of log x for a uniform x. Negative supports are handled by the caller."""
    low, high = low.clamp(min=0), high.where(high > 0, 1)
    return (high.xlogy(high) - low.xlogy(low.where(low > 0, 1))) / (high - low) - 1


def _mean_log(p: Beta | Exponential | Pareto | Uniform) -> Tensor:
    if isinstance(p, Beta):
        return p.concentration1.digamma() - (p.concentration1 + p.concentration0).digamma()
    if isinstance(p, Exponential):
        return rf.ones_like(p.rate).digamma() - p.rate.log()
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    return _mean_log_between(p.low, p.high)


def _log_mean_decay(p: Exponential | Gamma | Normal | Uniform, scale: Tensor) -> Tensor:
    """The logarithm of the mean of exp(-x / scale)."""
    if isinstance(p, Normal):
        return (p.scale / scale).square() / 2 - p.loc / scale
    if isinstance(p, Uniform):
        width = (p.high - p.low) / scale
        return (-(-width).expm1() / width).log() - p.low / scale
    return -(p.concentration if isinstance(p, Gamma) else 1) * (1 / (p.rate * scale)).log1p()


def _to_normal(p: Any, q: Normal) -> Tensor:
    squares: Tensor = (p.variance + (p.mean - q.loc).square()) / q.variance
    return squares / 2 + q.scale.log() + LOG_ROOT_TWO_PI


def _to_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / (p.scale * math.sqrt(2))
    distance = p.scale * math.sqrt(2) * (z * z.erf() + (-z.square()).exp() / math.sqrt(math.pi))
    return distance / q.scale + (2 * q.scale).log()


def _to_gumbel(p: Any, q: Gumbel) -> Tensor:
    tail = (_log_mean_decay(p, q.scale) + q.loc / q.scale).exp()
    return q.scale.log() + tail - q.loc.sub(p.mean) / q.scale


def _to_exponential(p: Any, q: Exponential) -> Tensor:
    return -q.rate.log() + q.rate.mul(p.mean)


def _to_gamma(p: Any, q: Gamma) -> Tensor:
    a = q.concentration
    return a.lgamma() - a * q.rate.log() - (a - 1) * _mean_log(p) + q.rate.mul(p.mean)


def _to_pareto(p: Pareto | Uniform, q: Pareto) -> Tensor:
    return (q.alpha + 1) * _mean_log(p) - q.alpha * q.scale.log() - q.alpha.log()


def _to_beta(p: Uniform, q: Beta) -> Tensor:
    ones = (q.concentration1 - 1) * _mean_log(p)
    zeros = (q.concentration0 - 1) * _mean_log_between(1 - p.high, 1 - p.low)
    return log_beta(q._dirichlet.concentration) - ones - zeros


def _to_continuous_bernoulli(p: Any, q: ContinuousBernoulli) -> Tensor:
    return q._log_normalizer(q.logits) - q.logits.mul(p.mean)


def _to_uniform(p: Any, q: Uniform) -> Tensor:
    return q.entropy()


def _divergence(cross_entropy: Rule) -> Callable[[Any, Any], Tensor]:
    def divergence(p: Any, q: Any) -> Tensor:
        (low, high), (floor, ceiling) = _ends(p), _ends(q)
        finite: Tensor = cross_entropy(p, q) - p.entropy()
        escapes = rf.as_tensor((low < floor) | (high > ceiling), device=finite.device)
        return finite.masked_fill(escapes, math.inf)

    return divergence


def _infinite(p: Any, q: Any) -> Tensor:
    mean: Tensor = p.mean
    return mean.new_full(rf.broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


_REALS = Gumbel, Laplace, Normal
_UNBOUNDED = *_REALS, Exponential, Gamma, Pareto
_UNITS = Beta, ContinuousBernoulli
# For each q: its cross-entropy, the p that it covers, and the p that always leave q's support.
_PAIRS: dict[type, tuple[Rule, tuple[type, ...], tuple[type, ...]]] = {
    Normal: (_to_normal, (*_UNITS, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform), ()),
    Laplace: (_to_laplace, (Normal,), ()),
    Gumbel: (_to_gumbel, (Exponential, Gamma, Normal, Uniform), ()),
    Exponential: (_to_exponential, (*_UNITS, Gamma, Pareto, Uniform), _REALS),
    Gamma: (_to_gamma, (Beta, Exponential, Pareto, Uniform), _REALS),
    Pareto: (_to_pareto, (Pareto, Uniform), (*_REALS, *_UNITS, Exponential, Gamma)),
    Beta: (_to_beta, (Uniform,), _UNBOUNDED),
    ContinuousBernoulli: (_to_continuous_bernoulli, (Beta, Uniform), _UNBOUNDED),
    Uniform: (_to_uniform, (*_UNITS, Uniform), _UNBOUNDED),
}

for _q, (_cross_entropy, _served, _escaping) in _PAIRS.items():
    for _p in _served:
        register_kl(_p, _q)(_divergence(_cross_entropy))
    for _p in _escaping:
        register_kl(_p, _q)(_infinite)
register_kl(Poisson, Bernoulli)(_infinite)
register_kl(Poisson, Binomial)(_infinite)
