import textwrap

import pytest

from refflow import oracle

PREAMBLE = (
    "import os, signal, sys, time\nimport refflow\nfrom refflow import from_numpy, cos, sin\n"
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a module in the current directory, in a worker, on a few cases."""
    monkeypatch.chdir(tmp_path)

    def run(text, **options):
        (tmp_path / "mine.py").write_text(PREAMBLE + textwrap.dedent(text))
        rules = ("plain", "0-d and 0-size", "ties")
        return oracle.check("mine", ["exp", "sin"], keep=lambda case: case.rule in rules, **options)

    return run


@pytest.mark.parametrize(
    ("death", "cause"),
    [("os.kill(os.getpid(), signal.SIGSEGV)", "signal 11"), ("os._exit(3)", "status 3")],
)
def test_a_crash_is_a_finding_and_the_run_goes_on(check, death, cause):
    report = check(f"def exp(x): return refflow.exp(x) if x.numel() else {death}")
    (finding,) = report.findings
    assert (finding.op, finding.verdict) == ("exp", "crash")
    assert cause in finding.actual
    assert "mine.exp(x)" in finding.repro
    assert report.judged["exp"] > 3 and report.judged["sin"] > 3


def test_a_broken_cuda_context_costs_only_the_case_that_broke_it(check):
    breaks_for_good = """
    errors = []
    def exp(x):
        errors.extend([] if x.numel() else ["CUDA_ERROR_ILLEGAL_ADDRESS"])
        if errors:
            raise RuntimeError(errors[0])
        return refflow.exp(x)
    def sin(x):
        assert not errors
        return refflow.sin(x)
    """
    (finding,) = check(breaks_for_good).findings
    assert (finding.op, finding.verdict) == ("exp", "crash") and "ILLEGAL_ADDRESS" in finding.actual


def test_a_hang_is_a_finding_and_the_run_goes_on(check):
    hangs_once = """
    def exp(x):
        if not os.path.exists("hung"):
            os.mkdir("hung")
            time.sleep(3600)
        return refflow.exp(x)
    """
    report = check(hangs_once, timeout=5)
    assert [(each.op, each.verdict) for each in report.findings] == [("exp", "hang")]
    assert report.judged["exp"] > 3 and report.judged["sin"] > 3 and not report.abandoned


def test_an_op_that_keeps_crashing_is_given_up(check, monkeypatch):
    monkeypatch.setattr("refflow.oracle.running.checker._PATIENCE_WITH_OP", 1)
    report = check("def exp(x): os.abort()")
    assert report.judged["exp"] == 1 and report.abandoned["exp"] and report.judged["sin"] > 3


def test_what_a_target_prints_or_reads_does_not_disturb_the_check(check, capfd):
    report = check(
        """
        print("loading")
        def exp(x):
            os.write(1, b"\\x80\\x05" * 50_000)
            print("noise", sys.stdin.read(), file=sys.stderr)
            return refflow.exp(x)
        """
    )
    assert report.judged["exp"] > 3 and not report.findings
    assert capfd.readouterr() == ("", "")


def test_a_missing_op_is_unsupported(check):
    report = check("")
    assert not report.findings and not report.judged["exp"]
    assert "exp" in report.unsupported


def test_a_wrapper_without_a_way_to_make_tensors_borrows_one(check):
    (finding,) = check("del from_numpy\ndef exp(x): return refflow.exp(x) * 2").findings[:1]
    assert "refflow.from_numpy(" in finding.repro and "mine.exp(x)" in finding.repro


@pytest.mark.parametrize(
    ("text", "cause"),
    [("raise OSError('no licence')", "OSError: no licence"), ("os.abort()", "signal 6")],
)
def test_a_target_that_cannot_load_says_why(check, text, cause):
    with pytest.raises(oracle.CannotCheckError, match=cause):
        check(text)


def test_ctrl_c_keeps_the_findings_so_far():
    started = []

    def progress(op, done, total):
        if done:
            raise KeyboardInterrupt
        started.append(op)

    report = oracle.check("numpy", ["sign", "sin"], in_process=True, progress=progress)
    assert report.interrupted
    assert {each.op for each in report.findings + report.conventions} == {*started}
