"""Findings are ranked by the harm that they would do."""

import sys
from types import ModuleType

import refflow
from refflow import oracle
from refflow.cli import summary


def test_a_wrong_sign_comes_before_an_underflow_and_a_difference_of_api_last(monkeypatch, capsys):
    module = ModuleType("planted")
    vars(module).update(
        from_numpy=refflow.from_numpy,
        abs=lambda x: x.abs().double(),
        asinh=lambda x: x.asinh().where(~(x.abs() < 1e-19), 0),
        atan=lambda x: x.atan().nan_to_num(),
        sin=lambda x: x.sin() * 1.00001,
        tanh=lambda x: x.tanh().abs(),
    )
    monkeypatch.setitem(sys.modules, "planted", module)
    rules = ("plain", "tiny and huge", "NaN, infinities and zeros")
    report = oracle.check(
        "planted",
        ["abs", "asinh", "atan", "sin", "tanh"],
        in_process=True,
        keep=lambda x: x.form == x.op and x.rule in rules and x.dtypes == ("float32",),
    )
    assert list({each.op: each.harm for each in reversed(report.findings)}.items())[::-1] == [
        ("tanh", "wrong number"),
        ("atan", "NaN or infinity mishandled"),
        ("sin", "small error"),
        ("asinh", "overflow or underflow"),
        ("abs", "difference of API"),
    ]
    summary.show(report, has_file=False)
    printed = capsys.readouterr().out
    places = [printed.index(f"  {op}(") for op in ("tanh", "atan", "sin", "asinh", "abs")]
    assert places == sorted(places)
