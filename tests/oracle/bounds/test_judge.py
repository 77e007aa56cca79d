"""The oracle on planted faults, and on implementations that only round differently."""

import math
from dataclasses import replace

import numpy as np
import pytest

import refflow as rf
from refflow.nn import functional as F
from refflow.oracle.bounds.elements import departure
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import call
from refflow.oracle.cases.inputs import cycle, given


def scaled(function, ulps):
    """`function`, with its float32 results too large by at least so many ulp."""

    def wrong(*args, **kwargs):
        result = function(*args, **kwargs)
        return result * (1 + ulps * 2.0**-23) if result.dtype is rf.float32 else result

    return wrong


def in_numpy(op, function, dtype=rf.float32):
    """`op`, but computed by `function` on arrays wherever that can be done in `dtype`."""

    def replaced(*args):
        result = op(*args)
        tensors = [each for each in args if isinstance(each, rf.Tensor)]
        if not all(x.dtype is dtype and x.numel() and x.ndim for x in tensors):
            return result
        if result.requires_grad:
            return result
        arrays = [each.numpy() if isinstance(each, rf.Tensor) else each for each in args]
        return rf.from_numpy(np.array(function(*arrays)))

    return replaced


def serial_sum(x, dim=None):
    if isinstance(dim, int):
        return np.cumsum(x, dim, dtype=x.dtype).take(-1, dim)
    return x.sum(dim or None)


def with_gradient(op, gradient):
    class Wrong(rf.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return op(x)

        @staticmethod
        def backward(ctx, grad):
            return gradient(grad, *ctx.saved_tensors)

    return lambda x: Wrong.apply(x)


def without_last_term(a, b):
    rf.mm(a, b)
    return a[:, :-1] @ b[:-1]


def loses_a_term_when_long(x, dim):
    is_long = isinstance(dim, int) and x.ndim and x.shape[dim] > 1000
    return rf.sum(x.narrow(dim, 0, x.shape[dim] - 1) if is_long else x, dim)


def in_tf32(x):
    return (x.view(np.int32) & ~0x1FFF).view(np.float32)


def naive_softmax(x, dim):
    rf.softmax(x, dim)
    return x.exp() / x.exp().sum(dim, keepdim=True)


def naive_var(x, dim):
    n = x.size // x.sum(dim or None).size
    return ((x * x).sum(dim or None) - x.sum(dim or None) ** 2 / n) / np.float32(n - 1)


def ignores_strides(x):
    if not x.is_contiguous() and 0 not in x.stride():
        x = x.as_strided(x.shape, rf.empty(x.shape).stride())
    return rf.exp(x)


def overwrites_its_input(x):
    return (
        x.exp_() if x.is_floating_point() and not x.requires_grad and all(x.stride()) else x.exp()
    )


def inflated_statistics(x, mean, var, *args, training=False):
    result = F.batch_norm(x, mean, var, *args, training=training)
    if training and var is not None:
        var.mul_(1.0001)
    return result


FAULTS = {
    "exp off by 50 ulp": ("exp", scaled(rf.exp, 50), "inaccurate"),
    "sum off by 50 ulp": ("sum", scaled(rf.sum, 50), "inaccurate"),
    "mean off by 50 ulp": ("mean", scaled(rf.mean, 50), "inaccurate"),
    "softmax off by 50 ulp": ("softmax", scaled(rf.softmax, 50), "inaccurate"),
    "mm off by 50 ulp": ("mm", scaled(rf.mm, 50), "inaccurate"),
    "inv off by 100 ulp": ("linalg.inv", scaled(rf.linalg.inv, 100), "inaccurate"),
    "a loss off by 100 ulp": (
        "nn.functional.cross_entropy",
        scaled(F.cross_entropy, 100),
        "inaccurate",
    ),
    "flip off by an ulp": ("flip", scaled(rf.flip, 1), "wrong value"),
    "mm drops a term": ("mm", without_last_term, "wrong value"),
    "a long sum drops a term": ("sum", loses_a_term_when_long, "wrong value"),
    "mm in TF32": ("mm", in_numpy(rf.mm, lambda a, b: in_tf32(a) @ in_tf32(b)), "inaccurate"),
    "a float16 accumulator": ("sum", in_numpy(rf.sum, serial_sum, rf.float16), "wrong value"),
    "expm1 by subtraction": ("expm1", in_numpy(rf.expm1, lambda x: np.exp(x) - 1), "wrong value"),
    "softmax without its shift": ("softmax", naive_softmax, "wrong value"),
    "var in one pass": (
        "var",
        in_numpy(rf.var, lambda x, dim=None: naive_var(x, dim)),
        "wrong value",
    ),
    "gelu through erf": (
        "nn.functional.gelu",
        lambda x: x * (1 + rf.erf(x / math.sqrt(2))) / 2,
        "wrong value",
    ),
    "relu loses NaN": ("relu", in_numpy(rf.relu, lambda x: np.fmax(x, 0)), "wrong value"),
    "ignored strides": ("exp", ignores_strides, "wrong value"),
    "an overwritten input": ("exp", overwrites_its_input, "wrong value"),
    "wrong running statistics": ("nn.functional.batch_norm", inflated_statistics, "inaccurate"),
    "indices out of order": ("argsort", lambda x, dim: rf.argsort(x, dim, True), "wrong value"),
    "a gradient 0.01% off": (
        "sin",
        with_gradient(rf.sin, lambda grad, x: grad * x.cos().conj() * 1.0001),
        "wrong gradient",
    ),
    "a gradient that ignores grad": (
        "sin",
        with_gradient(rf.sin, lambda grad, x: x.cos().conj()),
        "wrong gradient",
    ),
    "a wrong gradient at a kink": (
        "relu",
        with_gradient(rf.relu, lambda grad, x: grad * (x >= 0)),
        "wrong gradient",
    ),
    "no gradient": ("exp", lambda x: rf.exp(x).detach(), "wrong gradient"),
    "a widened result": ("exp", lambda x: rf.exp(x).to(rf.complex128), "wrong dtype"),
    "a kept dim": ("sum", lambda x, dim: rf.sum(x, dim, keepdim=True), "wrong shape"),
    "a dim that wraps twice": (
        "cumsum",
        lambda x, dim: rf.cumsum(x, dim % max(x.ndim, 1)),
        "missing error",
    ),
    "no empty tensors": ("exp", lambda x: rf.exp(x) if 1 / x.numel() else x, "unexpected error"),
}


@pytest.mark.parametrize(("op", "function", "verdict"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found_and_its_repro_shows_it(planted, capsys, op, function, verdict):
    findings = [each for each in planted(op, function).findings if each.verdict == verdict]
    assert findings
    for finding in findings:
        assert finding.op == op
        assert f"# expected: {finding.expected}\n# actual: {finding.actual}" in finding.repro
        exec(finding.repro, {})
        printed = capsys.readouterr().out.strip()
        if verdict in ("inaccurate", "wrong value") and "float32" in finding.call:
            assert np.array_equal(np.float32(printed), np.float32(finding.actual), equal_nan=True)
        elif verdict in ("wrong dtype", "wrong shape"):
            assert printed.endswith(finding.actual)


def log_softmax_by_parts(x, dim):
    result = rf.log_softmax(x, dim)
    if not x.numel() or x.dtype is not rf.float32:
        return result
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def unstable_topk(x, k, dim=-1):
    """Prefers the last of equal values."""
    result = rf.topk(x, k, dim)
    if not x.ndim:
        return result
    values, indices = rf.topk(x.flip(dim), k, dim)
    return result if x.requires_grad else (values, x.shape[dim] - 1 - indices)


def by_qr(a):
    q, r = np.linalg.qr(a)
    return np.linalg.solve(r, np.swapaxes(q, -1, -2))


def term_by_term(a, b):
    return sum(a[:, [k]] * b[[k]] for k in reversed(range(len(b))))


def softmax_by_reciprocal(x, dim):
    weights = np.exp(x - x.max(dim, keepdims=True))
    return weights * (1 / weights.sum(dim, keepdims=True))


RIGHT = {
    "exp off by a few ulp": ("exp", scaled(rf.exp, 2)),
    "exp through exp2": (
        "exp",
        in_numpy(rf.exp, lambda x: np.exp2(x * np.float32(1 / math.log(2)))),
    ),
    "sigmoid in one form": ("sigmoid", in_numpy(rf.sigmoid, lambda x: 1 / (1 + np.exp(-x)))),
    "a serial sum": ("sum", in_numpy(rf.sum, serial_sum)),
    "a serial float64 sum": ("sum", in_numpy(rf.sum, serial_sum, rf.float64)),
    "mm backwards, in float32": ("mm", in_numpy(rf.mm, term_by_term)),
    "softmax in float32": ("softmax", in_numpy(rf.softmax, softmax_by_reciprocal)),
    "log_softmax and its gradient by parts": ("log_softmax", log_softmax_by_parts),
    "inv by QR": ("linalg.inv", in_numpy(rf.linalg.inv, by_qr)),
    "tanh's gradient from its input": (
        "tanh",
        with_gradient(rf.tanh, lambda grad, x: grad * (4 / (x.exp() + (-x).exp()) ** 2).conj()),
    ),
    "ties broken the other way": ("topk", unstable_topk),
    "another random stream": ("randn", lambda *size: -rf.randn(*size)),
}


@pytest.mark.parametrize(("op", "function"), RIGHT.values(), ids=RIGHT)
def test_an_implementation_that_only_rounds_differently_is_not_blamed(planted, op, function):
    report = planted(op, function)
    assert report.judged[op] >= 5
    assert not report.findings, "\n".join(map(str, report.findings))


@pytest.mark.parametrize("on_whole_numbers", [False, True])
def test_an_error_that_only_the_worst_order_explains_is_settled_by_probes(
    planted, on_whole_numbers
):
    def drifts(x, dim):
        is_exact = not on_whole_numbers and bool((x == x.round()).all())
        return rf.sum(x, dim) * (1 if is_exact else 1 + 5e-5)

    def is_long_and_not_whole(case):
        return case.rule == "long" and case.inputs["x"].base.shape == (4099,)

    report = planted(
        "sum", drifts, keep=lambda c: is_long_and_not_whole(c) and "float32" in c.dtypes
    )
    found = [each.verdict for each in (*report.findings, *report.suspects)]
    assert found == ["inaccurate" if on_whole_numbers else "suspect"]


def test_the_repro_of_a_suspect_gradient_calls_backward(planted, capsys):
    def drifts(x, dim):
        result = rf.logsumexp(x, dim)
        if x.requires_grad:
            x.register_hook(lambda grad: grad * (1 + 5e-4))
        return result

    x = cycle([1.0], (4099,))
    case = call(replace(x, requires_grad=True), 0).but(op="logsumexp", form="logsumexp")
    (suspect,) = planted("logsumexp", drifts, cases=[case]).suspects
    exec(suspect.repro, {})
    assert np.float32(capsys.readouterr().out) == np.float32(suspect.actual)


def test_one_cause_is_one_finding_with_a_one_element_repro(planted):
    (finding,) = planted(
        "neg", scaled(rf.neg, 50), keep=lambda case: case.rule != "tiny and huge"
    ).findings
    assert finding.cases > 10
    assert finding.call.count(",") == 0


def test_a_missing_parameter_is_unsupported_and_no_fault(planted):
    report = planted("sum", lambda x, dim=None: rf.sum(x, dim))
    assert not report.findings
    assert any("keepdim" in reason for reason in report.unsupported["sum"])


def test_computing_what_pytorch_does_not_implement_is_a_convention(planted):
    report = planted("floor", lambda x: x.clone() if x.dtype is rf.bool else rf.floor(x))
    assert not report.findings
    assert [each.dtypes for each in report.conventions] == [["bool"]]


def raises_value_errors(x, dim):
    try:
        return rf.cumsum(x, dim)
    except IndexError as error:
        raise ValueError(str(error)) from None


@pytest.mark.parametrize(
    ("op", "function", "verdict"),
    [
        ("exp", lambda x: rf.exp(x).contiguous(), "wrong layout"),
        ("t", lambda x: rf.t(x).clone(), "wrong layout"),
        (
            "zero_",
            lambda x: (x.data.zero_(), x)[1] if not x.requires_grad else x.zero_(),
            "wrong layout",
        ),
        ("cumsum", raises_value_errors, "wrong error"),
    ],
    ids=["strides", "aliasing", "version", "exception class"],
)
def test_only_a_strict_check_looks_beyond_values(planted, op, function, verdict):
    assert not planted(op, function).findings
    assert {each.verdict for each in planted(op, function, strict=True).findings} == {verdict}


def test_a_pointwise_op_is_bounded_as_one_function_however_it_is_written(planted, monkeypatch):
    def through_erf(x):
        return x * (1 + rf.erf(x / math.sqrt(2))) / 2

    monkeypatch.setattr(F, "gelu", through_erf)  # the reference's steps now lose the tail too
    report = planted(
        "nn.functional.gelu", through_erf, keep=lambda c: c.rule == "a range of values"
    )
    assert "wrong value" in {each.verdict for each in report.findings}


def test_a_float_that_no_integer_stands_for_may_be_cast_to_any():
    x = given([np.nan, 1e30, 2.5])
    truth = Truth(call(x).but(op="Tensor.int", form="Tensor.int"))
    assert departure(truth, "result", np.array([0, 2**31 - 1, 2])) is None
    assert departure(truth, "result", np.array([0, 2**31 - 1, 3])).place == (2,)


def test_a_check_leaves_the_random_stream_as_it_was(planted):
    before = rf.get_rng_state().tolist()
    planted("rand", rf.rand)
    assert rf.get_rng_state().tolist() == before
