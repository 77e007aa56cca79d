"""Every distribution against PyTorch's in float64, and its draws against its own moments."""

import copy
import importlib
import pickle
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from distribution_families import FAMILIES, agree, attempt, build, plain, with_gradients

import refflow

every_family = pytest.mark.parametrize("name", FAMILIES)
# PyTorch's is wrong, as test_mathematics.py shows.
WRONG_IN_TORCH = {
    ("Kumaraswamy", "mode"),
    ("VonMises", "variance"),
    ("VonMises", "stddev"),
    ("VonMises", "log_prob"),
}
DRAWN_OTHERWISE = {"Binomial", "LKJCholesky", "NegativeBinomial", "Poisson", "Wishart"}


@pytest.fixture(autouse=True)
def torch_with_wide_constants():
    """Some of its distributions mix in tensors of the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@every_family
def test_quantities_and_their_gradients_are_those_of_torch(name):
    torch.manual_seed(0)
    value = build(torch, name)[0].sample((4,)).numpy()
    quantities = {
        **{
            key: lambda d, t, key=key: getattr(d, key)
            for key in ("mean", "mode", "variance", "stddev")
        },
        "entropy": lambda d, t: d.entropy(),
        "log_prob": lambda d, t: d.log_prob(t(value)),
        "cdf": lambda d, t: d.cdf(t(value)).detach(),
        "icdf": lambda d, t: d.icdf(t(np.array([[0.1], [0.7]]))),
        "enumerate_support": lambda d, t: d.enumerate_support(),
    }
    for key, quantity in quantities.items():
        if (name, key) not in WRONG_IN_TORCH:

            def run(library, quantity=quantity):
                d, leaves = build(library, name)
                return with_gradients(library, quantity(d, library.tensor), leaves)

            agree(attempt(run, refflow), attempt(run, torch), key)


@every_family
def test_shapes_flags_and_supports_are_those_of_torch_also_when_expanded(name):
    def facts(library):
        small = build(library, name)[0]
        for d in small, small.expand((3, *small.batch_shape)):
            x = d.sample((2,))
            yield type(d).__name__, d.has_rsample, d.has_enumerate_support, list(d.arg_constraints)
            yield d.batch_shape, d.event_shape, x.shape, d.log_prob(x).shape, x.requires_grad
            yield d.support.event_dim, d.support.is_discrete, bool(d.support.check(x).all())
            yield str(x.dtype).split(".")[1], [getattr(d, k).shape for k in d.arg_constraints]

    assert list(facts(refflow)) == list(facts(torch))


@every_family
def test_copies_and_expansions_keep_the_density(name):
    d = build(refflow, name, grad=False)[0]
    x = d.sample()
    for twin in pickle.loads(pickle.dumps(d)), copy.deepcopy(d), d.expand((1, *d.batch_shape)):
        agree(plain(twin.log_prob(x)).ravel(), plain(d.log_prob(x)).ravel())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in DRAWN_OTHERWISE])
def test_a_seed_gives_the_draws_of_torch(name, dtype):
    def draws(library):
        library.manual_seed(3)
        d = build(library, name, dtype=dtype)[0]
        return [plain(d.sample(shape)) for shape in ((), (3,), (5, 4))]

    for ours, theirs in zip(draws(refflow), draws(torch), strict=True):
        assert ours.dtype == theirs.dtype
        half_the_digits = np.finfo(dtype).eps ** 0.5
        np.testing.assert_allclose(ours, theirs, rtol=half_the_digits, atol=half_the_digits)


def within_five_errors(draws, expected):
    error = draws.std(0) / len(draws) ** 0.5
    assert (abs(draws.mean(0) - expected) <= 5 * error).all()


@pytest.mark.parametrize("backend", ["reference", "fast"])
def test_gamma_and_beta_draws_leave_the_stream_where_torch_does(backend):
    def draws(library):
        library.manual_seed(5)
        shapes = library.arange(20, 520, dtype=library.float32) / 128
        found = [library.randn(1), library.distributions.Gamma(shapes, 2).sample()]
        found += [library.distributions.Beta(0.4, 0.4).sample((7,)), library.randn(3)]
        return plain(library.cat([*found, library.rand(2, dtype=library.float32)]))

    with refflow.set_backend(backend):
        np.testing.assert_allclose(draws(refflow), draws(torch), rtol=1e-5)


def test_each_dirichlet_draw_has_the_gradient_that_it_has_in_torch():
    def gradient(library):
        library.manual_seed(1)
        a = library.linspace(0.2, 30, 60).view(3, 20).t().requires_grad_()
        (library.distributions.Dirichlet(a).rsample() * library.arange(3)).sum().backward()
        return plain(a.grad)

    # PyTorch approximates the slope by a rational function.
    np.testing.assert_allclose(gradient(refflow), gradient(torch), rtol=1e-2)


@pytest.mark.parametrize("name", sorted(DRAWN_OTHERWISE - {"LKJCholesky"}))
def test_draws_have_the_stated_mean_and_variance(name):
    refflow.manual_seed(0)
    d = build(refflow, name)[0]
    x = plain(d.sample((20_000,)))
    within_five_errors(x, plain(d.mean))
    within_five_errors((x - plain(d.mean)) ** 2, plain(d.variance))


def test_each_lkj_correlation_has_the_variance_of_its_beta_marginal():
    refflow.manual_seed(0)
    root = refflow.distributions.LKJCholesky(4, 1.5).sample((20_000,))
    correlations = plain(refflow.distributions.utils.tril_matrix_to_vec(root @ root.mT, -1))
    within_five_errors(correlations**2, 1 / (2 * 1.5 + 4 - 1))


@pytest.mark.parametrize(
    "name", ["Beta", "Chi2", "ContinuousBernoulli", "FisherSnedecor", "Gamma", "InverseGamma"]
)
def test_the_mean_gradient_of_draws_is_the_gradient_of_the_mean(name):
    refflow.manual_seed(0)
    d, leaves = build(refflow, name)
    expected = refflow.autograd.grad(d.mean.sum() + 0 * sum(leaves).sum(), leaves)
    copies = [leaf.detach().expand(10_000, -1).clone().requires_grad_() for leaf in leaves]
    getattr(refflow.distributions, name)(*copies).rsample().sum().backward()
    for each, slope in zip(copies, expected, strict=True):
        within_five_errors(plain(each.grad), plain(slope))


def test_every_name_and_module_path_of_torch_exists():
    assert set(refflow.distributions.__all__) == set(torch.distributions.__all__)
    for found in pkgutil.iter_modules(torch.distributions.__path__):
        ours = importlib.import_module(f"refflow.distributions.{found.name}")
        theirs = importlib.import_module(f"torch.distributions.{found.name}")
        assert getattr(refflow.distributions, found.name) is ours
        assert set(theirs.__all__) <= set(dir(ours))


def test_the_package_loads_on_first_use():
    code = "import sys, refflow; assert 'refflow.distributions' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; refflow.distributions.Normal"], check=True)
