import pytest

import refflow
from refflow.core.dispatch.backend import BackendUnavailableError, load


def chosen(name):
    try:
        load(name)
    except BackendUnavailableError as error:
        pytest.skip(f"{error} (tests/with-standin-gpu provides a stand-in driver)")
    return refflow.set_backend(name)


@pytest.fixture(params=["reference", "fast", "cuda"])
def backend(request):
    with chosen(request.param):
        yield request.param


@pytest.fixture(params=["fast", "cuda"])
def kernels(request):
    with chosen(request.param):
        yield request.param


@pytest.fixture
def cuda():
    with chosen("cuda"):
        yield
