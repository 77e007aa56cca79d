import sys

import pytest


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    return str(tmp_path_factory.mktemp("bytecode"))


@pytest.fixture(autouse=True)
def quick_starts(bytecode, monkeypatch):
    """Where Python may not cache beside the sources, each rank would compile them anew."""
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", bytecode)


@pytest.fixture(scope="session")
def jobs():
    """The running jobs, by their number of ranks."""
    running = {}
    yield running
    for job in running.values():
        job.close()


@pytest.fixture(params=[2, 3])
def count(request):
    return request.param
