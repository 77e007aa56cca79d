import pytest


@pytest.fixture(autouse=True)
def quick_starts(monkeypatch):
    """Without cached bytecode, each rank would compile refflow anew."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(scope="session")
def jobs():
    """The running jobs, by their number of ranks."""
    running = {}
    yield running
    for job in running.values():
        job.close()


@pytest.fixture(params=[pytest.param(2, marks=pytest.mark.thorough), 3])
def count(request):
    return request.param
