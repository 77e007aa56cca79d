"""Runs a program of `tests/compat/programs` on PyTorch and under `refflow run`, and compares."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).with_name("compat") / "programs"
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def assert_cases_agree(subtests, folder, program, python=sys.executable, **environment):
    """Each case of the program is a subtest. `python` is the one that runs refflow."""
    commands = [sys.executable], [python, "-m", "refflow", "run"]
    assert_runs_agree(subtests, folder, program, *commands, **environment)


def assert_runs_agree(subtests, folder, program, on_torch, on_refflow, **environment):
    """Runs the program with each of two commands that stand for `python`."""
    found = {}
    for name, command in ("torch", on_torch), ("refflow", on_refflow):
        path = folder / f"{name}.pickle"
        command = [*command, PROGRAMS / f"{program}.py", path]
        subprocess.run(
            command, env=os.environ | _QUIET | environment, cwd=PROGRAMS.parents[2], check=True
        )
        found[name] = pickle.loads(path.read_bytes())
        assert Path(found[name].pop("library")).parent.name == name
    assert found["torch"] and found["torch"].keys() == found["refflow"].keys()
    for case, expected in found["torch"].items():
        with subtests.test(case):
            assert_agree(found["refflow"][case], expected)


def assert_agree(actual, expected, where="result"):
    """All must be equal, but floats only in half the digits of the largest among them."""
    for side in (expected, actual):
        if isinstance(side, Exception):
            raise side
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_agree(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_agree(*pair, f"{where}[{at}]")
    elif np.asarray(expected).dtype.kind == "f":
        precision = np.finfo(np.float32 if isinstance(expected, float) else expected.dtype)
        allowed = np.sqrt(precision.eps) * np.abs(expected).max()
        assert 0 < allowed < np.inf, f"{where} holds nothing to compare"
        np.testing.assert_allclose(actual, expected, 0, allowed, err_msg=where, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, where, strict=True)
