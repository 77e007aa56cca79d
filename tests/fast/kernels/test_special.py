"""The special functions, against the reference, at arguments in every branch of their kernels."""

import math

import numpy as np
import pytest
from fast.differential import assert_exact, on_fast, on_kernels, on_reference, tensor_of, values

import refflow
from refflow import special
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")
WIDE = [refflow.float32, refflow.float64]
FUNCTIONS = {
    **{
        name: getattr(special, name)
        for name in [
            "gammaln",
            "digamma",
            "erfcx",
            "log_ndtr",
            "i0",
            "i0e",
            "i1",
            "i1e",
            "modified_bessel_k0",
            "modified_bessel_k1",
            "scaled_modified_bessel_k0",
            "scaled_modified_bessel_k1",
            "bessel_j0",
            "bessel_j1",
            "bessel_y0",
            "bessel_y1",
            "spherical_bessel_j0",
            "sinc",
            "ndtr",
        ]
    },
    "ndtri": lambda x: special.ndtri(x),
    "erfinv": lambda x: special.erfinv(x),
    "trigamma": lambda x: special.polygamma(1, x),
    "polygamma": lambda x: special.polygamma(6, x),
    "tanhshrink": F.tanhshrink,
}


def arguments(dtype):
    random = np.random.default_rng(0)
    sizes = [10 ** random.uniform(-30, 4, 300), random.uniform(0, 30, 500), random.random(201)]
    edges = [0, 0.5, 1, 2, 3, 10, 14, 20, 26, math.inf, math.nan]
    x = np.concatenate([*sizes, 1 - 10 ** random.uniform(-7, -1, 50), edges])
    return tensor_of(np.concatenate([x, -x]), dtype)


def assert_accurate(function, *operands, roundings=8, run=on_kernels):
    """The error is at most that of a few roundings of the result and of each operand."""
    unit, wide = refflow.finfo(operands[0].dtype).eps, [x.double() for x in operands]
    found, truth = values(run(function, *operands)), values(on_reference(function, *wide))
    with np.errstate(all="ignore"):
        slack = np.abs(truth) + refflow.finfo(operands[0].dtype).tiny
        for at in range(len(wide)):
            moved = [x * (1 - 1e-9) if i == at else x for i, x in enumerate(wide)]
            slack += np.nan_to_num(np.abs(values(on_reference(function, *moved)) - truth) * 1e9)
        rounded = values(tensor_of(truth, operands[0].dtype))
        is_right = (np.abs(found - truth) <= roundings * unit * slack) & np.isfinite(rounded)
    is_right |= (found == rounded) | (np.isnan(found) & np.isnan(truth))
    where = [np.broadcast_to(values(x), found.shape)[~is_right][:5] for x in operands]
    assert is_right.all(), (where, found[~is_right][:5], truth[~is_right][:5])


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_one_argument_are_accurate(name, dtype):
    assert_accurate(FUNCTIONS[name], arguments(dtype))


def test_airy_is_accurate_in_float32():
    assert_accurate(special.airy_ai, arguments(refflow.float32), roundings=2)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_zeta_is_accurate(dtype):
    s = tensor_of([[0.5], [1], [1.001], [1.5], [2], [3], [7.25], [40], [300], [math.nan]], dtype)
    assert_accurate(special.zeta, s, arguments(dtype)[::7])


@pytest.mark.parametrize("function", [refflow.igamma, refflow.igammac])
def test_incomplete_gamma_is_accurate_in_float32(function):
    random = np.random.default_rng(0)
    a = 10 ** random.uniform(-3.9, 3.9, 2000)
    x = np.where(random.random(2000) < 0.5, a * random.lognormal(0, 0.2, 2000), a[::-1])
    assert_accurate(function, *(tensor_of(each, refflow.float32) for each in (a, x)), roundings=2)
    beyond = [tensor_of(each, refflow.float32) for each in ([0, 1e7, 1e-9], [1, 1e7, 1])]
    assert_accurate(function, *beyond, run=on_fast)


@pytest.mark.parametrize("function", [refflow.igamma, refflow.igammac])
def test_incomplete_gamma_is_accurate_in_float64(function):
    random = np.random.default_rng(0)
    a, x = 10 ** random.uniform(-6, 0.9, 2000), 10 ** random.uniform(-4, 2, 2000)
    # SciPy, which is the truth here, is itself off by a few dozen roundings.
    assert_accurate(function, *(tensor_of(each, refflow.float64) for each in (a, x)), roundings=64)


def test_incomplete_gamma_never_exceeds_1():
    a = tensor_of(np.logspace(-300, -10, 59)[:, None], refflow.float64)
    x = tensor_of(np.linspace(0.01, 2, 50), refflow.float64)
    assert values(on_kernels(refflow.igamma, a, x)).max() <= 1


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("family", [name for name in dir(special) if "polynomial" in name])
def test_polynomials_follow_their_recurrences(family, dtype):
    x = tensor_of(np.linspace(-1, 1, 9)[:, None], dtype)
    n = tensor_of([-1, 0, 1, 2, 3, 7, *[300] * ("chebyshev" in family)], dtype)
    found, wanted = (run(getattr(special, family), x, n) for run in (on_kernels, on_reference))
    np.testing.assert_allclose(values(found), values(wanted), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_functions_of_a_float_s_parts_are_exact(dtype):
    info = refflow.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, 1, 3.7, info.max, math.inf]
    row = tensor_of([*sizes, *(-size for size in sizes), math.nan], dtype)
    exponents = tensor_of([-5000, -1100, -150, -70, -1, 0, 5, 70, 150, 1100, 5000], refflow.int64)
    assert_exact(lambda: (row.nextafter(row[:, None]), row.nan_to_num(1), row.isinf()))
    assert_exact(lambda: (row.fmax(row[:, None]), row.fmin(row[:, None]), row.isfinite()))
    assert_exact(lambda: row[:, None].ldexp(exponents))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_remainders_are_exact_at_any_ratio(dtype):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 3001)) * 10 ** random.uniform(-9, 9, (2, 3001))
    x, y = tensor_of(np.where(x > 1, np.rint(x / y) * y, x), dtype), tensor_of(y, dtype)
    assert_exact(lambda: (x.fmod(y), x % y, x // y))


def test_a_large_pointwise_body_without_a_kernel_runs_in_blocks():
    x = tensor_of(np.linspace(-9, 9, 60_000).reshape(3, 100, 200), refflow.float64).transpose(0, 2)
    found, wanted = on_fast(special.airy_ai, x), on_reference(special.airy_ai, x)
    np.testing.assert_array_equal(values(found), values(wanted))
