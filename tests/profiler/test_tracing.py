import io

import pytest

import refflow
from refflow.profiler import trace


def test_forward_and_backward_primitives_are_shown(capsys):
    x = refflow.ones(2, 3, requires_grad=True)
    with trace() as seen:
        x.t().tanh().backward(refflow.empty(3, 2))
    assert capsys.readouterr().out.splitlines()[:2] == [
        "tanh(float32[3,2]) -> float32[3,2]  [fast]",
        "tanh_backward(float32[3,2], float32[3,2]) -> float32[3,2]  [fast, in TanhBackward0]",
    ]
    assert (seen[0].primitive, seen[0].operands[0].shape, seen[0].node) == ("tanh", (3, 2), None)


def test_a_fallback_is_shown_as_the_reference_and_before_it_raises():
    file, zeros = io.StringIO(), refflow.zeros(2, dtype=refflow.uint16)
    with pytest.raises(RuntimeError), trace(file):
        zeros.div(zeros, rounding_mode="floor")
    assert file.getvalue().endswith("[reference]\n")


def test_quiet_only_collects(capsys):
    with trace(quiet=True) as seen:
        refflow.empty(2).neg()
    assert ([each.primitive for each in seen], capsys.readouterr().out) == (["neg"], "")
