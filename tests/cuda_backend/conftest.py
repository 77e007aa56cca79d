"""These tests run on a GPU, or on the stand-in under tests/with-standin-gpu."""

import gc
from collections import Counter

import pytest

import refflow
from refflow.core.dispatch.backend import BackendUnavailableError, load


@pytest.fixture
def gpu():
    """The GPU, in strict mode: a test fails if the host computes in a kernel's place."""
    from refflow._cuda.runtime import driver

    try:
        load("cuda")
    except BackendUnavailableError as error:
        pytest.skip(f"{error} (tests/with-standin-gpu provides a stand-in driver)")
    was_strict = refflow.cuda.is_strict()
    refflow.cuda.set_strict(True)
    yield driver.gpu(0)
    refflow.cuda.set_strict(was_strict)
    refflow.cuda.synchronize()


@pytest.fixture
def cuda_backend(gpu):
    with refflow.set_backend("cuda"):
        yield


@pytest.fixture(params=["backend", "device"])
def device(request, gpu):
    """The device to make tensors on, for each of the two ways to compute on the GPU."""
    if request.param == "device":
        return "cuda"
    request.getfixturevalue("cuda_backend")
    return "cpu"


@pytest.fixture
def traffic(gpu, monkeypatch):
    """Counts launches and the bytes sent `up` to the GPU and `down` from it."""
    counts, call, launch = Counter(), gpu.call, gpu.launch_kernel

    def counted(name, *arguments):
        if direction := {"cuMemcpyHtoDAsync": "up", "cuMemcpyDtoHAsync": "down"}.get(name):
            counts[direction] += arguments[2]
        return call(name, *arguments)

    def launched(*arguments):
        counts["launches"] += 1
        return launch(*arguments)

    monkeypatch.setattr(gpu, "call", counted)
    monkeypatch.setattr(gpu, "launch_kernel", launched)
    return counts


@pytest.fixture
def standin(gpu):
    if not gpu.name.startswith("Stand-in"):
        pytest.skip("needs the checks or the settings of the stand-in driver")


@pytest.fixture
def caching(gpu, monkeypatch):
    """The allocator as users have it, with nothing in its cache."""
    gc.collect()
    refflow.cuda.empty_cache()
    monkeypatch.setattr("refflow._cuda.runtime.memory.caching", True)
    yield
    refflow.cuda.empty_cache()


@pytest.fixture
def driver_calls(gpu, monkeypatch):
    """The names of the driver's functions that have been called, launches aside."""
    names, call = [], gpu.call
    monkeypatch.setattr(gpu, "call", lambda *each: names.append(each[0]) or call(*each))
    return names
