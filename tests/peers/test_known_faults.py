"""A plain check finds what is known to be wrong in real frameworks, and its programs show it.

REFFLOW_PEERS_PYTHON names the interpreter that has them; torch and ONNX Runtime come from this one.
"""

import functools
import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase

import numpy as np
import pytest

from refflow import oracle

F = "nn.functional."

# The target, the op, the verdict, and a rule and a dtype of the cases that fail.
KNOWN = [
    ("paddle", "log_softmax", "wrong value", "tiny and huge", "float32"),
    ("paddle", "logsumexp", "wrong value", "NaN*", "float32"),
    ("paddle", "amax", "missing error", "0-d and 0-size", "float32"),
    ("paddle", "sum", "convention", "integer limits", "int8"),
    ("paddle", F + "relu", "wrong value", "NaN*", "float32"),
    ("paddle", "prod", "wrong gradient", "*kinks and zeros", "float32"),
    ("paddle", "floor_divide", "crash", "integer*", "int*"),
    ("mlx", "mean", "wrong value", "tiny and huge", "float16"),
    ("mlx", "exp", "wrong value", "tiny and huge", "float32"),
    ("mlx", "erf", "wrong value", "tiny and huge", "float32"),
    ("mlx", "linalg.vector_norm", "wrong gradient", "*kinks*", "float32"),
    ("mlx", "floor_divide", "crash", "integer*", "int*"),
    ("tinygrad", "sort", "wrong value", "NaN*", "float32"),
    ("tinygrad", "asinh", "wrong value", "tiny and huge", "float32"),
    ("tinygrad", "tanh", "wrong value", "tiny and huge", "float32"),
    ("tinygrad", "floor_divide", "crash", "integer*", "int*"),
    ("jax", "Tensor.__getitem__", "convention", "invalid call", "float32"),
    ("jax", "abs", "convention", "*kinks and zeros", "float32"),
    ("numpy", "sum", "wrong value", "long", "float16"),
    ("numpy", "sum", "convention", "several dims", "float32"),
    ("numpy", "add", "convention", "promotion", "int64"),
    ("numpy", "sign", "convention", "NaN*", "float32"),
    ("onnxruntime", "amax", "wrong value", "NaN*", "float32"),
    ("onnxruntime", "sigmoid", "wrong value", "a range of values", "float32"),
    ("tensorflow", "cumsum", "wrong value", "long", "float16"),
    ("tensorflow", "digamma", "wrong gradient", "gradient*", "float32"),
    ("torch", "scatter_reduce", "wrong gradient", "JVP", "float32"),
    ("torch", "special.ndtr", "wrong value", "a range of values", "float32"),
    ("torch", F + "gelu", "wrong value", "a range of values", "float32"),
    ("torch", "special.bessel_j0", "wrong value", "a range of values", "float64"),
    ("torch", "linalg.vector_norm", "wrong value", "tiny and huge", "float32"),
    ("torch", "index_add", "wrong value", "long", "bfloat16"),
    ("torch", "fmod", "wrong value", "tiny and huge", "float32"),
]

RUN_EACH = """
import contextlib, io, json, sys
printed = []
for program in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(program, {})
        except Exception as error:
            print("the program failed:", repr(error))
    printed.append(output.getvalue().strip())
print(json.dumps(printed))
"""

TINYGRAD_DTYPES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
}


@functools.cache
def python_of(target):
    """A framework that is missing is skipped, unless an interpreter was named for it."""
    if target not in ("torch", "onnxruntime") and (named := os.environ.get("REFFLOW_PEERS_PYTHON")):
        return named
    pytest.importorskip(target)
    return sys.executable


@functools.cache
def findings_of(target):
    rules = {op: rule for name, op, _, rule, _ in KNOWN if name == target}

    def is_affordable(case):
        """tinygrad compiles many kernels for each case, so it gets only those of the row's rule."""
        if target == "tinygrad":
            return fnmatchcase(case.rule, rules.get(case.op, ""))
        return case.rule != "large"

    python = python_of(target)
    report = oracle.check(target, list(rules), python=python, keep=is_affordable, timeout=600)
    assert not report.errors
    return report.findings + report.conventions


def shows(finding, printed):
    actual = finding.actual
    if actual == "no error":
        return not printed.startswith("the program failed")
    if finding.expected == "no error":
        return printed.startswith(actual.partition(":")[0] + "(")
    name = printed.rpartition(".")[2]
    if actual in (printed, name, TINYGRAD_DTYPES.get(name)):
        return True
    try:  # `actual` has the fewest digits that round to the value
        pair = np.array([complex(printed), complex(actual)])
    except ValueError:
        return False
    with np.errstate(over="ignore"):
        roundings = [pair.view(float).astype(dtype) for dtype in ("f8", "f4", "f2")]
    value = roundings[0][:2]
    return any(np.array_equal(value, each[2:], equal_nan=True) for each in roundings)


@pytest.mark.parametrize(("target", "op", "verdict", "rule", "dtype"), KNOWN)
def test_a_plain_check_reports(target, op, verdict, rule, dtype):
    of_op = [each for each in findings_of(target) if each.op == op]
    assert any(
        each.verdict == verdict
        and any(fnmatchcase(name, rule) for name in each.rules)
        and any(fnmatchcase(name, dtype) for name in each.dtypes)
        for each in of_op
    ), [f"{each.verdict}: {each.call}: {each.contrast} ({each.scope})" for each in of_op]


@pytest.mark.parametrize("target", dict.fromkeys(row[0] for row in KNOWN))
def test_each_reproduction_shows_what_it_claims(target):
    python, findings = python_of(target), findings_of(target)
    for finding in findings:
        assert "refflow" not in finding.repro
        if finding.verdict == "crash":
            ended = subprocess.run([python, "-c", finding.repro], capture_output=True)
            assert f"signal {-ended.returncode} " in finding.actual, finding.repro
    survivable = [each for each in findings if each.verdict != "crash"]
    programs = json.dumps([each.repro for each in survivable])
    ended = subprocess.run([python, "-c", RUN_EACH], input=programs, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    printed = json.loads(ended.stdout.splitlines()[-1])
    assert not [
        f"{each.repro}# printed: {text}"
        for each, text in zip(survivable, printed, strict=True)
        if not shows(each, text)
    ]
