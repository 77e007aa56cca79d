"""NVRTC and its cache. These need NVIDIA's packages, but no driver."""

import re

import pytest
from cuda_backend.spills import ptxas_log

from refflow._cuda.kernels import formulas
from refflow._cuda.kernels.templates.loops import USUAL_LOOPS
from refflow._cuda.runtime import compiler
from refflow.core.dispatch.backend import BackendUnavailableError
from refflow.ops.pointwise import (
    arithmetic,
    division,
    error_functions,
    powers,
    selection,
    trigonometry,
)

SOURCE = 'extern "C" __global__ void one(int *out) { *out = 1; }'


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        compiler.version()
    except BackendUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The sources that reach NVRTC, behind an empty cache."""
    sources, compile_with_log = [], compiler.compile_with_log

    def record(source, options):
        sources.append(source)
        return compile_with_log(source, options)

    monkeypatch.setenv("REFFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_with_log", record)
    return sources


def test_second_request_comes_from_the_disk(compiled, tmp_path):
    assert compiler.cubin(SOURCE, "sm_90") == compiler.cubin(SOURCE, "sm_90")
    assert len(compiled) == len(list((tmp_path / "cuda").iterdir())) == 1


def test_whatever_changes_the_code_changes_the_key(compiled, monkeypatch):
    source = f'#define NAMED "outer.cuh"\n#include NAMED\n{SOURCE}'
    headers = {"outer.cuh": '#include "inner.cuh"', "inner.cuh": "", "unused.cuh": ""}
    monkeypatch.setattr(compiler, "headers", lambda: headers)
    compiler.cubin(source, "sm_90")
    compiler.cubin(source, "sm_80")
    compiler.cubin(source.replace("1", "2"), "sm_90")
    for name, value in {"version": lambda: (99, 0), "OPTIONS": ("-lineinfo",)}.items():
        monkeypatch.setattr(compiler, name, value)
        compiler.cubin(source, "sm_90")
    for name in headers:
        headers[name] += "\n// edited"
        compiler.cubin(source, "sm_90")
    assert len(compiled) == 7  # all but the last


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_damaged_entry_is_rebuilt(compiled, tmp_path, kept):
    code = compiler.cubin(SOURCE, "sm_90")
    (entry,) = (tmp_path / "cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert compiler.cubin(SOURCE, "sm_90") == compiler.cubin(SOURCE, "sm_90") == code
    assert len(compiled) == 2


def test_cache_that_cannot_be_written_is_done_without(compiled, tmp_path):
    (tmp_path / "cuda").touch()
    assert compiler.cubin(SOURCE, "sm_90").startswith(b"\x7fELF")


def test_cache_is_in_the_users_cache_folder_by_default(monkeypatch, tmp_path):
    monkeypatch.delenv("REFFLOW_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compiler.cache_folder() == tmp_path / "refflow" / "cuda"


def test_compile_error_carries_the_log(compiled):
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        compiler.cubin(SOURCE.replace("1", "nonsense"), "sm_90")


# The formulas that need the most registers, and the commonest.
HEAVY = {
    "add": (arithmetic._add, ["bfloat16", "bfloat16", "float32"]),
    "pow": (powers._pow, ["float64"] * 3),
    "floor_divide": (division._floor_divide, ["int64"] * 3),
    "sin": (trigonometry._sin, ["float64"] * 2),
    "erfinv": (error_functions._erfinv, ["float64"] * 2),
    "add of bytes": (arithmetic._add, ["uint8"] * 3),
    "add of bools": (arithmetic._add, ["bool"] * 3),
    "clamp": (selection._clamp, ["float16"] * 4),
}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
@pytest.mark.parametrize(("primitive", "types"), HEAVY.values(), ids=HEAVY)
def test_kernel_spills_no_registers(primitive, types, architecture):
    source = formulas.backend.kernels[primitive].source(types, USUAL_LOOPS)
    log = ptxas_log(source.text, architecture)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
