"""Where PyTorch is inaccurate, SciPy and mpmath decide."""

import math

import mpmath
import numpy as np
import pytest
import scipy.stats
from distribution_families import agree, plain

import refflow
from refflow import distributions as d


def t(values, **options):
    return refflow.tensor(values, dtype=refflow.float64, **options)


@pytest.mark.parametrize("a", [0.02, 0.7, 3.0, 250.0])
def test_a_gamma_draw_moves_as_its_quantile_does(a):
    refflow.manual_seed(0)
    shapes = t([a] * 4, requires_grad=True)
    draws = d.Gamma(shapes, 1).rsample()
    draws.sum().backward()
    with mpmath.workdps(30):
        for x, slope in zip(draws.tolist(), shapes.grad.tolist(), strict=True):
            gain = mpmath.diff(lambda s, x=x: mpmath.gammainc(s, 0, x, regularized=True), a)
            agree(
                slope / float(-gain * mpmath.gamma(a) * mpmath.exp(x) / mpmath.power(x, a - 1)), 1.0
            )


def test_a_dirichlet_of_tiny_concentrations_picks_corners():
    refflow.manual_seed(0)
    assert (d.Dirichlet(refflow.full((3,), 1e-6)).sample((50,)).amax(-1) > 0.99).all()


@pytest.mark.parametrize("logit", [-60.0, -1.01, 0.0, 1e-7, 0.005, 0.99, 40.0])
def test_the_continuous_bernoulli_follows_its_integrals(logit):
    def integral(power, end=1):
        return float(mpmath.quad(lambda x: x**power * mpmath.exp(logit * x), [0, end / 2, end]))

    area, coin = integral(0), d.ContinuousBernoulli(logits=t(logit), lims=(0.5, 0.5))
    mean = integral(1) / area
    agree(coin.mean.item(), mean)
    agree(coin.variance.item(), integral(2) / area - mean**2)
    agree(coin.log_prob(t(0.25)).item(), logit / 4 - math.log(area))
    agree(coin.cdf(t(0.9)).item(), integral(0, 0.9) / area)
    agree(coin.cdf(coin.icdf(t(0.3))).item(), 0.3)


def test_von_mises_has_the_density_and_variance_of_scipy():
    k = np.array([0.1, 3.0, 500.0])
    angle = d.VonMises(0.5, t(k))
    agree(plain(angle.log_prob(t(0.6))), scipy.stats.vonmises(k, 0.5).logpdf(0.6))
    agree(plain(angle.variance), 1 - scipy.special.iv(1, k) / scipy.special.iv(0, k))


def test_multinomial_has_the_entropy_of_scipy():
    weights = [0.2, 0.3, 0.5]
    agree(
        d.Multinomial(7, t(weights)).entropy().item(),
        float(scipy.stats.multinomial(7, weights).entropy()),
    )


def test_modes_are_where_the_density_peaks():
    agree(d.Kumaraswamy(t(2.0), 3).mode.item(), 0.2**0.5)
    assert d.Weibull(1, 0.5).mode == 0


def test_large_counts_keep_their_digits_in_float32():
    n = refflow.tensor(1e6)
    assert d.Poisson(n).log_prob(n) == np.float32(scipy.stats.poisson(1e6).logpmf(1e6))
    assert d.Binomial(n, 0.5).log_prob(n / 2) == np.float32(scipy.stats.binom(1e6, 0.5).logpmf(5e5))


def test_a_fraction_beside_an_integer_tensor_is_kept():
    assert d.Binomial(refflow.tensor([4]), 0.25).mean.tolist() == [1]


def test_integer_parameters_do_not_truncate_results():
    two, one = refflow.tensor(2), refflow.tensor(1)
    assert d.Poisson(two).log_prob(one) == d.Poisson(2.0).log_prob(one) != -1
    assert d.Gamma(two, one).log_prob(t(1.5)) == d.Gamma(2.0, 1.0).log_prob(t(1.5))


def test_a_support_that_just_fits_keeps_the_divergence_finite():
    coin = d.ContinuousBernoulli(t(0.3))
    assert d.kl_divergence(coin, d.Uniform(t(0.0), 1)) == -coin.entropy()


def test_a_batch_of_mixtures_may_share_its_weights():
    refflow.manual_seed(0)
    parts = d.Normal(t([[0.0, 100]] * 2), 1)
    high = d.MixtureSameFamily(d.Categorical(t([1.0, 1])), parts).sample((100,)) > 50
    assert len(high.unique(dim=0)) == 4
