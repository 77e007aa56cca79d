import platform
import subprocess
import sys
from pathlib import Path

import pytest

import refflow
from refflow._fast.runtime import native
from refflow.core.dispatch.backend import BackendUnavailableError
from refflow.core.tensor import dtypes


@pytest.fixture
def unchosen():
    native.isa.cache_clear()
    yield
    native.isa.cache_clear()


def test_the_instruction_sets_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = ["baseline"]
    if platform.machine() == "x86_64" and {"avx2", "fma"} <= flags:
        expected.append("avx2")
        if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
            expected.append("avx512")
    assert native.supported_isas() == expected


def test_the_best_instruction_set_is_the_default(unchosen, monkeypatch):
    monkeypatch.delenv("REFFLOW_ISA", raising=False)
    assert native.isa() == native.supported_isas()[-1]


def test_kernels_come_from_the_instruction_set_asked_for(isa):
    assert native.ffi.string(native.find("matmul").isa).decode() == isa


def test_an_instruction_set_that_cannot_run_is_refused(unchosen, monkeypatch):
    for name in {"mmx", "avx2", "avx512"} - set(native.supported_isas()):
        monkeypatch.setenv("REFFLOW_ISA", name)
        with pytest.raises(BackendUnavailableError, match=f"REFFLOW_ISA={name} .* baseline"):
            refflow.set_backend("fast")


def test_loading_the_backend_leaves_scipy_alone():
    script = "import sys, refflow._fast; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_c_numbers_the_dtypes_as_python_does():
    for name, dtype in dtypes.BY_NAME.items():
        if not dtype.is_narrow:
            assert getattr(native.lib, dtype.name.upper()) == dtype.code, name
