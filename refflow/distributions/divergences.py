"""KL divergences between two members of one family."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions.categories import Categorical, OneHotCategorical, Weighted
from refflow.distributions.counts import Bernoulli, Binomial, Geometric, Poisson
from refflow.distributions.derived import Independent, TransformedDistribution
from refflow.distributions.distribution import Distribution, ExponentialFamily
from refflow.distributions.gammas import Beta, Dirichlet, Exponential, Gamma, log_beta
from refflow.distributions.kl import kl_divergence, register_kl
from refflow.distributions.location_scale import Cauchy, Laplace, Normal
from refflow.distributions.mapped import Gumbel, HalfNormal
from refflow.distributions.matrices import Wishart
from refflow.distributions.multivariate import Gaussian
from refflow.distributions.relaxed import ContinuousBernoulli
from refflow.distributions.utils import _sum_rightmost, euler_constant
from refflow.nn.functional import logsigmoid


def _outcome(p: Tensor, log_p: Tensor, impossible: Tensor, log_q: Tensor) -> Tensor:
    """p·log(p / q): 0 where p is 0, and otherwise inf where q finds the outcome impossible."""
    never = p == 0
    ratio = (log_p - log_q).masked_fill(never | impossible, 0)
    return (p * ratio).masked_fill(impossible & ~never, math.inf)


def _same_events(p: Distribution, q: Distribution, error: type[Exception]) -> None:
    if p.event_shape != q.event_shape:
        raise error(f"the event shapes {tuple(p.event_shape)} and {tuple(q.event_shape)} differ")


def _trial(p: Bernoulli | Binomial | Geometric, q: Bernoulli | Binomial | Geometric) -> Tensor:
    # Finite logits rule nothing out, even where their probabilities round to 0.
    never, always = (
        (q.probs == 0, q.probs == 1)
        if q._given == "probs"
        else (q.logits.isneginf(), q.logits.isposinf())
    )
    success = _outcome(p.probs, logsigmoid(p.logits), never, logsigmoid(q.logits))
    return success + _outcome(p._complement, logsigmoid(-p.logits), always, logsigmoid(-q.logits))


register_kl(Bernoulli, Bernoulli)(_trial)


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("no KL divergence is known to a Binomial with more trials")
    each = _trial(p, q).masked_fill(p.total_count == 0, 0)
    return (p.total_count * each).masked_fill(p.total_count > q.total_count, math.inf)


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return p._log_mass(p.mean) - q._log_mass(p.mean)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _choices(p: Weighted, q: Weighted) -> Tensor:
    impossible = q.probs == 0 if q._given == "probs" else q.logits.isneginf()
    return _outcome(p.probs, p.logits, impossible, q.logits).sum(-1)


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) + (q.rate - p.rate)


@register_kl(Bernoulli, Poisson)
def _coin_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs.xlogy(q.rate) - p.entropy()


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return ((ratio - 1) * (ratio + 1) + shift.square()) / 2 - ratio.log()


@register_kl(HalfNormal, HalfNormal)
def _half_normals(p: HalfNormal, q: HalfNormal) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    distance = (p.scale - q.scale).square() + (p.loc - q.loc).square()
    return (distance / (4 * p.scale * q.scale)).log1p()


@register_kl(Laplace, Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc).abs() / p.scale
    return ratio * (gap + (-gap).expm1()) + (ratio - 1 - ratio.log())


@register_kl(Gumbel, Gumbel)
def _gumbels(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    tail = ((1 + ratio).lgamma() - shift).expm1()
    return shift + euler_constant * (ratio - 1) - ratio.log() + tail


@register_kl(Exponential, Exponential)
def _exponentials(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - 1 - ratio.log()


@register_kl(Gamma, Gamma)
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration.double(), q.concentration.double(), q.rate.double() / p.rate
    shapes = (a - b) * a.digamma() + b.lgamma() - a.lgamma()
    return (shapes + a * (ratio - 1) - b * ratio.log()).to(rf.result_type(p.rate, q.rate))


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration.double(), q.concentration.double()
    divergence = log_beta(b) - log_beta(a) + ((a - b) * p._mean_log()).sum(-1)
    return divergence.to(rf.result_type(p.concentration, q.concentration))


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
def _continuous_bernoullis(p: ContinuousBernoulli, q: ContinuousBernoulli) -> Tensor:
    return p.log_prob(p.mean) - q.log_prob(p.mean)


@register_kl(Gaussian, Gaussian)
def _gaussians(p: Gaussian, q: Gaussian) -> Tensor:
    _same_events(p, q, ValueError)
    shift = p.loc - q.loc
    factor, diagonal = p._factors()
    # The trace of Σq⁻¹·Σp, column by column of p's factor.
    columns = factor[(None,) * (shift.ndim + 1 - factor.ndim)].movedim(-1, 0)
    trace = q._mahalanobis(columns).sum(0)
    if diagonal is not None:
        trace = trace + (diagonal * q._precision_diagonal()).sum(-1)
    volumes = q._half_log_det() - p._half_log_det()
    return volumes + (trace - shift.shape[-1] + q._mahalanobis(shift)) / 2


@register_kl(Wishart, Wishart)
def _wisharts(p: Wishart, q: Wishart) -> Tensor:
    _same_events(p, q, ValueError)
    return -p.entropy() - q._log_density(p.mean, p._mean_log_det())


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    """How far the log-normaliser at q lies above its tangent at p."""
    if type(p) is not type(q):
        raise NotImplementedError(
            f"no KL divergence is known from {type(p).__name__} to {type(q).__name__}"
        )
    return q._log_normalizer(*q._natural_params) - p._tangent(q._natural_params)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms:
        raise NotImplementedError("no KL divergence is known between different transforms")
    _same_events(p, q, NotImplementedError)
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    dims = p.reinterpreted_batch_ndims
    if dims != q.reinterpreted_batch_ndims:
        raise NotImplementedError(f"p joins {dims} dims, but q {q.reinterpreted_batch_ndims}")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), dims)
