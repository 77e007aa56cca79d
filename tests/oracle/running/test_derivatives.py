"""A target's JVPs and second derivatives are judged where it has them."""

import contextlib
import io
import sys
from types import ModuleType

import pytest

import refflow
from refflow import oracle

HIGHER = ("JVP", "second derivative")


def exp_with(fault):
    class Exp(refflow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            bent = x + (x - x.detach()) * (fault == "second derivative")
            return grad * bent.exp()

        @staticmethod
        def jvp(ctx, tangent):
            if fault == "no JVP":
                raise NotImplementedError("forward mode")
            return tangent * ctx.saved_tensors[0].exp() * (1.001 if fault == "JVP" else 1)

    return Exp.apply


def is_plain_gradient(case):
    return case.form == "exp" and case.rule in ("gradient", *HIGHER) and "32" in case.dtypes[0]


def checked(monkeypatch, fault, has_autograd=True):
    module = ModuleType("planted")
    vars(module).update(from_numpy=refflow.from_numpy, exp=exp_with(fault))
    if has_autograd:
        module.autograd = refflow.autograd
    monkeypatch.setitem(sys.modules, "planted", module)
    return oracle.check("planted", ["exp"], in_process=True, keep=is_plain_gradient)


@pytest.mark.parametrize("fault", HIGHER)
def test_a_wrong_derivative_is_found_and_its_repro_shows_it(monkeypatch, fault):
    (finding,) = checked(monkeypatch, fault).findings
    assert (finding.verdict, finding.rules) == ("wrong gradient", [fault])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(finding.repro, {})
    assert float(printed.getvalue()) == pytest.approx(float(finding.actual))


def test_derivatives_that_a_target_lacks_are_no_fault(monkeypatch):
    report = checked(monkeypatch, "no JVP")
    assert not report.findings and report.rules.keys() == {"gradient", "second derivative"}
    assert checked(monkeypatch, "JVP", has_autograd=False).rules.keys() == {"gradient"}


ADAPTER = """
from refflow.oracle import Adapter, Vjp, formula

adapter = Adapter(
    imports="import refflow as rf",
    module="rf",
    tensor="rf.from_numpy({array})",
    numpy="{x}.detach().numpy()",
    jvp="rf.func.jvp({f}, ({inputs},), ({tangents},))[1]",
    hvp="gradients = lambda *xs: rf.func.vjp({f}, *xs)[1]({grad})\\n"
    "rf.func.jvp(gradients, ({inputs},), ({tangents},))[1]",
    ops={"atan2": formula("rf.atan2({input}, {other})"), "exp": formula("{input}.detach().exp()")},
)
"""


def test_an_adapter_states_its_own_derivatives(tmp_path):
    (path := tmp_path / "adapter.py").write_text(ADAPTER)
    report = oracle.check(
        str(path), ["atan2", "exp"], in_process=True, keep=lambda case: case.rule in HIGHER
    )
    assert report.judged["atan2"] == 4
    assert {(each.op, rule) for each in report.findings for rule in each.rules} == {
        ("exp", rule) for rule in HIGHER
    }
