"""The scripts behind `make gpu-check`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

TESTS = """
import os, pytest, refflow

def lost():
    raise RuntimeError("an illegal memory access")

refflow.cuda.synchronize = lambda: None

def test_breaks_the_context():
    refflow.cuda.synchronize = lost
    lost()

def test_after_that():
    refflow.cuda.synchronize()

def test_crashes():
    os._exit(3)

def test_skips():
    pytest.skip("no such library")
"""


def test_a_broken_context_or_a_crash_fails_only_its_own_test(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, BENCHMARKS / "gpu_tests.py", "test_some.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "illegal memory access" in done.stdout and "no such library" in done.stdout
    assert done.stdout.endswith("1 failed, 1 passed, 1 crashed or stopped, 1 skipped\n")


def test_ops_that_the_oracle_did_not_judge_do_not_count_as_passed(tmp_path):
    unjudged_ops = runpy.run_path(str(BENCHMARKS / "gpu_check.py"))["unjudged_ops"]
    report = {"unreached": ["sum"], "judged": {"add": 2, "cos": 0}, "skipped": {"add": 1, "cos": 4}}
    (path := tmp_path / "oracle.json").write_text(json.dumps(report))
    assert unjudged_ops(path) == ["cos", "sum"]


def test_a_race_that_was_stopped_lists_the_workloads_that_it_did_not_reach():
    unraced = runpy.run_path(str(BENCHMARKS / "gpu_check.py"))["unraced"]
    assert unraced("gpu/a\ngpu/a_compiled\n", "a warning\n\ngpu/a   1 ms\n") == ["gpu/a_compiled"]


def test_a_stage_whose_tool_is_missing_does_not_pass(tmp_path, monkeypatch):
    script = runpy.run_path(str(BENCHMARKS / "gpu_check.py"))
    monkeypatch.setenv("PATH", str(tmp_path))
    stage = next(each for each in script["stages"](1, "cuda", None) if each.wrapper)
    assert script["run_stage"](stage, 1, tmp_path)[0].startswith("NOT RUN: compute-sanitizer")
