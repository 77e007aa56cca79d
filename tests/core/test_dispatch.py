"""The path of a call remembers nothing, and runs both compiled and as plain Python."""

import gc
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import refflow
from refflow import _compiled
from refflow._fast.runtime.allocator import empty_cache
from refflow.core.dispatch.backend import load
from refflow.core.dispatch.primitive_modes import TransformMode
from refflow.nn import functional as F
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
        if call.primitive.is_decomposition and out is None and not call.is_empty:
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


def on_matrices(rows, columns):
    x = refflow.rand(rows + 1, columns, requires_grad=True)
    y = (x * (rows + columns / 1000)).t()[1:].softmax(0).cumsum(1)
    y = F.layer_norm(y, y.shape[1:]).sum(0, keepdim=True).t() @ refflow.ones(1, 2)
    F.avg_pool1d(refflow.cat([y, y]).t(), 2).amax().backward()


def on_images(rows, columns):
    x = refflow.ones(2, 2, rows, columns, requires_grad=True)
    y = F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate"), refflow.ones(2, 2, 3, 3))
    y = F.batch_norm(F.conv2d(y, refflow.ones(2, 1, 1, 1), groups=2), None, None, training=True)
    y = F.interpolate(y, (columns, rows + 1), mode="bilinear")
    F.adaptive_avg_pool2d(F.max_pool2d(y, 2), 3).sum().backward()


def on_sequences(rows, columns):
    table = refflow.randn(columns, 8, requires_grad=True)
    tokens = refflow.randint(columns, (rows,))
    y = F.dropout(F.embedding(tokens, table), 1 / columns)
    y = F.scaled_dot_product_attention(y, table, table)
    F.cross_entropy(y @ table.t(), tokens).backward()
    refflow.optim.SGD([table], lr=1 / rows).step()


@pytest.mark.parametrize("step", [on_matrices, on_images, on_sequences])
def test_memory_is_flat_over_many_shapes_and_numbers(step):
    def held_after(sizes):
        for rows in sizes:
            for columns in range(2, 42):
                step(rows, columns)
        gc.collect()
        empty_cache()
        return tracemalloc.get_traced_memory()[0]

    with refflow.set_backend("fast"):
        step(1, 2)  # Tracing the imports would take long.
        tracemalloc.start()
        try:
            before, after = held_after(range(1, 6)), held_after(range(6, 56))
        finally:
            tracemalloc.stop()
    assert after - before < 20_000  # ten bytes for each new shape
