import pytest

from refflow import get_num_threads, set_num_threads
from refflow._fast import backend
from refflow._fast.runtime import native


@pytest.fixture(autouse=True)
def three_threads():
    """An odd number, so that work is split unevenly, and split at all on a single core."""
    before = get_num_threads()
    set_num_threads(3)
    yield
    set_num_threads(before)


def look_up_again():
    """A process otherwise keeps the instruction set that it began with."""
    native.isa.cache_clear()
    for kernel in backend.kernels.values():
        kernel.entry_address = 0


@pytest.fixture(params=native.supported_isas())
def isa(request, monkeypatch):
    """Runs a test once on each instruction set that this CPU has."""
    monkeypatch.setenv("REFFLOW_ISA", request.param)
    look_up_again()
    yield request.param
    look_up_again()
