import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refflow

WITHOUT_C = "import sys; sys.modules['refflow._fast._native'] = None\n"


def run(program, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "REFFLOW_BACKEND"}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=clean | environment, capture_output=True, text=True)


def test_a_with_block_chooses_for_its_thread_alone():
    outer = refflow.get_backend()
    inner = "reference" if outer == "fast" else "fast"
    with refflow.set_backend(inner), ThreadPoolExecutor(1) as pool:
        assert (refflow.get_backend(), pool.submit(refflow.get_backend).result()) == (inner, outer)
    assert refflow.get_backend() == outer


def test_a_plain_call_chooses_for_the_process():
    outer = refflow.get_backend()
    try:
        refflow.set_backend("reference")
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(refflow.get_backend).result() == "reference"
    finally:
        refflow.set_backend(outer)


def test_an_unknown_backend_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'gpu'.*reference, fast, cuda"):
        refflow.set_backend("gpu")


def test_the_environment_chooses_the_first_backend():
    program = "import refflow; print(refflow.get_backend())"
    assert run(program).stdout == "fast\n"
    assert run(program, REFFLOW_BACKEND="reference").stdout == "reference\n"
    assert "REFFLOW_BACKEND=slow: unknown backend" in run(program, REFFLOW_BACKEND="slow").stderr


def test_without_the_c_kernels_first_use_warns_once_and_the_reference_runs():
    done = run(WITHOUT_C + "import refflow as r; print((r.ones(2) + 1).tolist(), r.get_backend())")
    assert done.stdout == "[2.0, 2.0] reference\n"
    assert done.stderr.count("slow NumPy reference") == 1
    assert "cannot run" in run(WITHOUT_C + "import refflow; refflow.set_backend('fast')").stderr


def test_importing_loads_nothing_heavy():
    done = run("import sys, refflow; (refflow.ones(2) + 1).tolist(); print(*sys.modules)")
    loaded = {name.removeprefix("refflow.").partition(".")[0] for name in done.stdout.split()}
    assert "ops" in loaded
    assert not loaded & {"scipy", "ml_dtypes", "torch", "oracle", "safetensors", "typer"}
    assert "cuda.bindings" not in done.stdout


def test_the_reference_rounds_once():
    with refflow.set_backend("reference"):
        assert refflow.tensor([1e8, 1.0, -1e8]).sum().item() == 1
        assert refflow.ones(10000, dtype=refflow.bfloat16).cumsum(0)[-1].item() == 9984
        assert refflow.full((4096, 2), 1.0, dtype=refflow.float16).sum(0).tolist() == [4096] * 2


def test_numpys_warnings_do_not_reach_the_user():
    with refflow.set_backend("reference"), np.errstate(all="raise"):
        assert (refflow.zeros(1) / 0).log().long().shape == (1,)
