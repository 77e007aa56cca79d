import itertools
import json
import sys

import numpy as np
import pytest

import refflow
from refflow import oracle
from refflow.oracle.case import call
from refflow.oracle.cases.inputs import given
from refflow.oracle.running import checker, quick, runner

MOVERS = ["flip", "fliplr", "flipud", "ravel", "t", "sign", "neg", "isnan", "signbit", "positive"]


def is_small(case):
    return case.rule in ("plain", "dtypes", "NaN, infinities and zeros")


def test_the_report_does_not_depend_on_the_jobs():
    one, two = (oracle.check("numpy", MOVERS, keep=is_small, jobs=jobs) for jobs in (1, 2))
    assert one.findings or one.conventions
    assert json.dumps(one.as_json()) == json.dumps(two.as_json())


def test_ctrl_c_with_jobs_keeps_the_ops_that_were_finished():
    def progress(op, done, total):
        if done == 5:
            raise KeyboardInterrupt

    report = oracle.check("numpy", MOVERS, keep=is_small, jobs=2, progress=progress)
    assert report.interrupted and report.judged and len(report.unreached) >= 5


def test_a_target_that_jobs_cannot_load_says_why():
    with pytest.raises(oracle.CannotCheckError, match="no_such_module"):
        oracle.check("no_such_module", MOVERS, jobs=2)


def test_a_crash_costs_one_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fragile.py").write_text(
        "import os, refflow\nfrom refflow import from_numpy\n"
        "def neg(x): return os.abort() if x.dtype == refflow.int8 else -x if x.ndim else x"
    )
    inputs = [given([1], "int8"), given([1.0]), given(1.0)]
    report = oracle.check("fragile", cases=[call(x).but(op="neg") for x in inputs])
    assert [each.verdict for each in report.findings] == ["crash", "wrong value"]
    assert report.judged == {"neg": 3} and not report.abandoned


def test_a_failure_of_the_oracles_own_costs_one_case_and_is_reported(monkeypatch):
    judge = checker.judge
    monkeypatch.setattr(
        checker, "judge", lambda truth, *rest: judge(truth, *rest) if truth.case.size > 1 else 1 / 0
    )
    report = oracle.check("numpy", cases=[call(given(x)).but(op="neg") for x in ([1], [1, 2])])
    assert report.judged == {"neg": 1} and "ZeroDivisionError" in report.errors["neg"]


@pytest.mark.parametrize(
    ("op", "cause"), [("negate", "not an op"), ("sin", "none of the given cases")]
)
def test_given_cases_must_be_of_a_chosen_op(op, cause):
    with pytest.raises(oracle.CannotCheckError, match=cause):
        oracle.check("numpy", ["neg"], cases=[call(given([1])).but(op=op)], in_process=True)


def test_the_quick_order_is_seeded_and_loses_no_case():
    cases = oracle.cases_of("add")
    order = quick.by_priority(cases, 0)
    assert order[0] == 0 and sorted(order) == list(range(len(cases)))
    assert order == quick.by_priority(cases, 0) != quick.by_priority(cases, 1)


@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        ("relu", lambda x: refflow.relu(x.nan_to_num(0, np.inf, -np.inf))),
        ("log1p", lambda x: (1 + x).log()),
    ],
)
def test_a_quick_check_finds_faults_at_the_edges(planted, op, wrong):
    report = planted(op, wrong, quick=True)
    assert report.judged[op] == quick.SAMPLE and report.skipped[op]
    assert "wrong value" in {each.verdict for each in report.findings}


@pytest.mark.parametrize(("budget", "is_enough"), [(40, False), (10_000, True)])
def test_a_budget_is_shared_among_the_ops(monkeypatch, budget, is_enough):
    clock = type(sys)("time")
    clock.monotonic = itertools.count().__next__  # every look at it takes a second
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(checker, "time", clock)
    ops = ["flipud", "ravel"]
    report = oracle.check("reference", ops, budget=budget, in_process=True)
    assert all(report.judged[op] and report.is_complete(op) == is_enough for op in ops)
    assert report.judged.total() <= budget
