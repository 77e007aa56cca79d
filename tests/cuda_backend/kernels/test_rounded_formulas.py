"""The formulas whose results are rounded, within the bounds that the oracle derives."""

import numpy as np
import pytest

import refflow
from refflow import oracle

FUNCTIONS = "reciprocal sqrt rsqrt exp expm1 log log2 log1p sin cos tanh sigmoid erf erfc erfinv"
OPS = [*FUNCTIONS.split(), "pow", "nn.functional.gelu"]
RULES = "plain", "NaN, infinities and zeros", "tiny and huge", "a range of values"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPS)
def test_formula_is_within_its_bound(gpu, op, dtype):
    def keep(case):
        is_real = not any(isinstance(argument, complex) for argument in case.args)
        return case.dtypes == (dtype,) and is_real and not case.has_gradient

    report = oracle.check("cuda", [op], in_process=True, keep=keep)
    assert report.findings == []
    assert report.kernels[op.rpartition(".")[2]] and not report.unsupported


@pytest.mark.parametrize(
    "op", ["digamma", "special.zeta", "special.i0e", "special.modified_bessel_k1"]
)
def test_special_function_is_within_its_bound_in_float64(gpu, op):
    def keep(case):
        return set(case.dtypes) == {"float64"} and not case.has_gradient and case.rule in RULES

    report = oracle.check("cuda", [op], in_process=True, keep=keep)
    assert report.findings == []
    assert report.kernels[op.rpartition(".")[2]] and not report.unsupported


@pytest.mark.parametrize("op", [refflow.igamma, refflow.igammac], ids=["lower", "upper"])
def test_incomplete_gamma_is_right_at_every_scale(gpu, op):
    a = refflow.logspace(-12, 12, 49)[:, None]
    steps = refflow.tensor([-6, -1, -0.01, 0, 0.3, 1, 5])
    x = refflow.cat([(a + steps * a.sqrt()).abs(), refflow.logspace(-9, 2, 12).expand(49, -1)], 1)
    with refflow.set_backend("reference"):
        expected = op(a.double(), x.double())
    np.testing.assert_allclose(op(a.cuda(), x.cuda()).cpu(), expected, rtol=2e-7, atol=1e-44)
