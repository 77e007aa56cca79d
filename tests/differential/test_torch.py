"""The reference against PyTorch, strictly. Only what docs/differences.md lists may differ."""

import re
from pathlib import Path

import mpmath
import numpy as np
import pytest

import refflow
from refflow import oracle
from refflow.oracle.cases import public_ops, select

PAGE = Path(__file__).parents[2] / "docs" / "differences.md"


def listed_differences():
    """From the page's last table: for each op, the verdicts, rules and dtypes of each row."""
    table = PAGE.read_text(encoding="utf-8").rpartition("\n## ")[2]
    for row in re.findall(r"^\| `.*", table, re.MULTILINE):
        ops, *rest = (set(re.findall("`(.*?)`", cell)) for cell in row.split("|")[1:5])
        yield from ((op, *rest) for op in ops)


LISTED = list(listed_differences())


def is_listed(finding):
    rows = [row for op, *row in LISTED if op == finding.op and finding.verdict in row[0]]
    return any(
        set(finding.rules) <= (rules or set(finding.rules))
        and set(finding.dtypes) <= (dtypes or set(finding.dtypes))
        for _, rules, dtypes in rows
    )


NOT_IN_TORCH = {"gather_nd", "broadcast_like"}  # OneFlow's; tests/acceptance holds them to NumPy
NOT_IN_TORCH |= {*select(["vision.*"])}  # tests/ops/test_vision.py holds them to torchvision.


@pytest.mark.parametrize("op", [op for op in public_ops() if op not in NOT_IN_TORCH])
def test_the_reference_agrees_with_torch(op):
    crashes = any(name == op and "crash" in verdicts for name, verdicts, *_ in LISTED)
    report = oracle.check("torch", [op], strict=True, in_process=not crashes)
    unlisted = [finding for finding in report.findings if not is_listed(finding)]
    assert not unlisted, "\n".join(map(str, unlisted))
    assert report.judged[op]


def test_the_page_lists_only_ops_that_exist():
    assert LISTED and {op for op, *_ in LISTED} <= set(public_ops())


def gelu_tanh(x):
    return (
        x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))) / 2
    )


@pytest.mark.parametrize(
    ("function", "exact", "operands", "dtype"),
    [
        (refflow.nn.functional.gelu, lambda x: x * mpmath.ncdf(x), [-6], refflow.float32),
        (
            lambda x: refflow.nn.functional.gelu(x, approximate="tanh"),
            gelu_tanh,
            [-6],
            refflow.float32,
        ),
        (refflow.erf, mpmath.erf, [1e-20], refflow.bfloat16),
        (refflow.fmod, mpmath.fmod, [1e38, 1e-3], refflow.float32),
        (refflow.remainder, mpmath.fmod, [1e38, 1e-3], refflow.float32),
        (
            refflow.floor_divide,
            lambda x, y: mpmath.floor(x / y),
            [4.05, -0.007381],
            refflow.float16,
        ),
    ],
    ids=["gelu", "gelu by tanh", "erf", "fmod", "remainder", "floor_divide"],
)
def test_where_torch_differs_mpmath_sides_with_the_reference(function, exact, operands, dtype):
    with refflow.set_backend("reference"), mpmath.workdps(100):
        tensors = [refflow.tensor(float(each), dtype=dtype) for each in operands]
        truth = float(exact(*(mpmath.mpf(each.item()) for each in tensors)))
        assert function(*tensors).item() == refflow.tensor(truth, dtype=dtype).item()


@pytest.mark.parametrize("measure", [refflow.var, refflow.std])
def test_the_gradient_over_no_dims_agrees_with_finite_differences(measure):
    x = refflow.tensor(np.random.default_rng(0).normal(size=(2, 3)), requires_grad=True)
    assert refflow.autograd.gradcheck(lambda x: measure(x, ()), (x,))
