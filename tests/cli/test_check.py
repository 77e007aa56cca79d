import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from refflow.cli import app

WRAPPER = """
import refflow

def __getattr__(name):
    return getattr(refflow, name)

def cos(x):
    return refflow.cos(x) * 1.001
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_faults_exit_with_1_and_their_repros_run(folder):
    (folder / "wrapper.py").write_text(WRAPPER)
    run = python("-m", "refflow", "check", "wrapper", "--only", "cos, t", "--json", "report.json")
    assert run.returncode == 1, run.stderr
    findings = json.loads((folder / "report.json").read_text())["findings"]
    assert {each["op"] for each in findings} == {"cos"}
    assert findings[0]["verdict"] in run.stdout
    shown = python("-c", findings[0]["repro"])
    assert float(shown.stdout) == pytest.approx(float(findings[0]["actual"]))


def test_with_a_baseline_only_news_fails_and_a_fix_is_told(folder):
    def check(*options):
        arguments = ["check", "wrapper", "--only", "neg", "--baseline", "known.json", *options]
        return CliRunner().invoke(app, arguments)

    def wrong_in(dtype):
        neg = f"def neg(x): return x if x.dtype == refflow.{dtype} else refflow.neg(x)\n"
        (folder / "wrapper.py").write_text(WRAPPER + neg)

    wrong_in("float64")
    assert check("--update-baseline").exit_code == 0
    run = check("--junit", "junit.xml", "--html", "page.html")
    assert run.exit_code == 0 and "no new faults" in run.stdout
    assert 'failures="0"' in (folder / "junit.xml").read_text()
    assert "<i>known</i>" in (folder / "page.html").read_text(encoding="utf-8")
    wrong_in("bfloat16")
    run = check()
    assert run.exit_code == 1 and "fixed since the baseline: neg (wrong value)" in run.stdout


def test_a_clean_target_exits_with_0(folder):
    run = CliRunner().invoke(app, ["check", "reference", "--only", "t", "--json", "report.json"])
    assert run.exit_code == 0
    assert "no faults" in run.stdout
    assert json.loads((folder / "report.json").read_text())["findings"] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no_such_module"], "unknown target 'no_such_module'"),
        (["wrapper.py"], "no adapter file wrapper.py"),
        (["json"], "no way to make a tensor"),
        (["numpy", "--only", "conv2d"], "supports none"),
        (["numpy", "--only", "nothing*"], "no op matches 'nothing*'"),
        (["numpy", "--only", ","], "--only needs"),
        (["numpy", "--json", "absent/report.json"], "cannot write absent/report.json"),
        (["numpy", "--json", "."], "cannot write ."),
        (["numpy", "--timeout", "0"], "--timeout must be"),
        (["numpy", "--budget", "nan"], "--budget must be"),
        (["numpy", "--html", "absent/page.html"], "cannot write absent/page.html"),
        (["numpy", "--json", "same", "--junit", "same"], "two purposes"),
        (["numpy", "--baseline", "absent.json"], "--update-baseline writes it"),
        (["numpy", "--update-baseline"], "needs --baseline"),
    ],
)
def test_a_check_that_cannot_run_exits_with_2_and_says_why(arguments, cause):
    run = CliRunner().invoke(app, ["check", *arguments])
    assert run.exit_code == 2
    assert cause in run.stderr


def test_a_backend_that_cannot_run_exits_with_2(monkeypatch):
    monkeypatch.setenv("REFFLOW_ISA", "abacus")
    run = CliRunner().invoke(app, ["check", "fast"])
    assert run.exit_code == 2
    assert "abacus" in run.stderr


def test_a_check_that_cannot_run_leaves_the_json_path_as_it_was(folder):
    (folder / "old.json").write_text("kept")
    for name in ("old.json", "new.json"):
        CliRunner().invoke(app, ["check", "numpy", "--only", "nothing", "--json", name])
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("old.json", "kept")]


def test_refflow_loads_no_oracle_and_the_oracle_no_torch():
    program = """
import sys, refflow
assert "refflow.oracle" not in sys.modules
import refflow.cli
refflow.oracle.check("numpy", ["neg"], in_process=True)
assert "torch" not in sys.modules
"""
    run = python("-c", program)
    assert run.returncode == 0, run.stderr
