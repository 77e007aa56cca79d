"""Inductor and ONNX Runtime as targets."""

import contextlib
import io

import pytest
import torch

from refflow import oracle


def is_plain(case):
    return case.rule == "plain" and case.form == case.op


def test_every_spelling_for_onnx_runtime_gives_a_result_of_the_right_kind():
    adapter = oracle.targets.adapter_of("onnxruntime")
    report = oracle.check("onnxruntime", list(adapter.ops), in_process=True, keep=is_plain)
    assert len(report.judged) > 80
    assert [each.call for each in report.findings if each.harm != "small error"] == []


def test_a_fault_of_onnx_runtime_has_a_repro_that_needs_no_refflow():
    report = oracle.check(
        "onnxruntime", ["linalg.vector_norm"], in_process=True, keep=lambda x: "huge" in x.rule
    )
    finding = next(each for each in report.findings if each.actual == "inf")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(finding.repro, {})
    assert printed.getvalue() == "inf\n" and "refflow" not in finding.repro


@pytest.mark.thorough
def test_inductor_is_judged_on_the_code_that_it_generates(monkeypatch):
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    assert not oracle.check("inductor", ["cos"], in_process=True, keep=is_plain).findings
    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "cos", staticmethod(overrides.sin))
    with torch._inductor.config.patch(force_disable_caches=True):
        report = oracle.check("inductor", ["cos"], in_process=True, keep=is_plain, quick=True)
    assert "torch.compile(lambda: torch.cos(x)" in report.findings[0].repro
