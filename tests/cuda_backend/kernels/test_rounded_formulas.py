"""The formulas whose results are rounded, within the bounds that the oracle derives."""

import pytest

from refflow import oracle

FUNCTIONS = "reciprocal sqrt rsqrt exp expm1 log log2 log1p sin cos tanh sigmoid erf erfc erfinv"
OPS = [*FUNCTIONS.split(), "pow", "nn.functional.gelu"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPS)
def test_formula_is_within_its_bound(gpu, op, dtype):
    def keep(case):
        is_real = not any(isinstance(argument, complex) for argument in case.args)
        return case.dtypes == (dtype,) and is_real and not case.has_gradient

    report = oracle.check("cuda", [op], in_process=True, keep=keep)
    assert report.findings == []
    assert report.kernels[op.rpartition(".")[2]] and not report.unsupported
