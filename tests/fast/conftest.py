import pytest

from refflow import get_num_threads, set_num_threads
from refflow._fast import native


@pytest.fixture(autouse=True)
def three_threads():
    """An odd number, so that work is split unevenly, and split at all on a single core."""
    before = get_num_threads()
    set_num_threads(3)
    yield
    set_num_threads(before)


@pytest.fixture(params=native.supported_isas())
def isa(request, monkeypatch):
    """Runs a test once on each instruction set that this CPU has."""
    monkeypatch.setenv("REFFLOW_ISA", request.param)
    native.isa.cache_clear()
    yield request.param
    native.isa.cache_clear()
