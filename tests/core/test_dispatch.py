"""The path of a call remembers nothing, and runs both compiled and as plain Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import refflow
from refflow import _compiled
from refflow.core.backend import load
from refflow.core.primitive_modes import TransformMode
from refflow.oracle.cases import cases_of, public_ops
from refflow.oracle.targets.backend import BackendTarget

IS_PLAIN = os.environ.get("REFFLOW_PURE_PYTHON") == "1"


def test_the_compiled_modules_are_built_and_current():
    assert _compiled.is_in_use() != IS_PLAIN


def run_plain(*arguments):
    environment = os.environ | {"REFFLOW_PURE_PYTHON": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


TRACE = """
import sys, refflow
refflow.set_backend("reference")
a = refflow.ones(3)
a + a
def note(frame, event, argument):
    if event == "call" and frame.f_code.co_name in ("add", "bind", "_add"):
        print(frame.f_code.co_name)
sys.settrace(note)
a + a
"""


def test_in_plain_python_a_debugger_reaches_the_numpy_body_on_every_call():
    assert run_plain("-c", TRACE).split() == ["add", "bind", "_add"]


@pytest.mark.parametrize("module", _compiled.TYPED_MODULES)
def test_a_pxd_file_holds_declarations_only(module):
    lines = Path(_compiled.sources_of(module)[1]).read_text().splitlines()
    assert [line for line in lines if line.endswith(":") and "class " not in line] == []


class DeclaredLayouts(TransformMode):
    """Runs each formula as it is written, and notes where it differs from what it declared."""

    def __init__(self):
        self.checked, self.wrong = set(), set()

    def bind(self, call, operands, out):
        if call.primitive.is_formula and out is None and not call.is_empty:
            with refflow.no_grad():
                found = call.primitive.body(*call.group(operands), **call.attributes)
            found = found if isinstance(found, tuple) else [found]
            self.checked.add(call.primitive)
            if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in call.results]:
                self.wrong.add(call.primitive)
        return call.bind(operands, out)


def test_a_formula_returns_the_shapes_and_dtypes_that_it_declares_for_its_kernel():
    target = BackendTarget(load("reference"))
    with DeclaredLayouts() as mode:
        for op in public_ops():
            if op.startswith("nn.functional.") or op in ("tanh", "sigmoid", "lstm", "gru"):
                for case in cases_of(op)[::5]:
                    if case.size < 2000:
                        target.run(case)
    assert len(mode.checked) > 20
    assert not mode.wrong
