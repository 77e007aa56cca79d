import pytest

from refflow._cuda import backend
from refflow._cuda.kernels import cufft
from refflow._cuda.kernels.linalg import cublas, cusolver
from refflow._cuda.kernels.nn import cudnn
from refflow._cuda.runtime import libraries


@pytest.fixture
def unloaded(gpu, monkeypatch):
    """Each library's module, with the library switched on, not yet loaded, and offered any size."""
    modules = {"cublas": cublas, "cudnn": cudnn, "cusolver": cusolver, "cufft": cufft}
    for name, module in modules.items():
        monkeypatch.delenv(f"REFFLOW_{name.upper()}", raising=False)
        monkeypatch.setattr(module, "library", type(module.library)())
    monkeypatch.setattr(libraries, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(cusolver, "LEAST_ELEMENTS", 1)
    backend.memo.clear()  # A kernel keeps the library that it was made with.
    yield modules
    backend.memo.clear()
