"""Deterministic mode keeps floats away from atomic sums, whose order a GPU does not fix."""

import pytest

import refflow
from refflow.nn import functional as F

SCATTERS = {
    "index_add": lambda x, i: x.index_add(0, i[:, 0], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, x, "prod"),
    "index_put": lambda x, i: x.index_put((i[:, 0],), x, accumulate=True),
    "embedding": lambda x, i: refflow.autograd.grad(F.embedding(i, x).square().sum(), x)[0],
    "max_pool": lambda x, i: refflow.autograd.grad(F.max_pool2d(x[None], 2, 1).sum(), x)[0],
    "interpolate": lambda x, i: refflow.autograd.grad(
        F.interpolate(x[None], scale_factor=2, mode="linear").sum(), x
    )[0],
}


@pytest.fixture
def deterministic():
    yield lambda: refflow.use_deterministic_algorithms(True)
    refflow.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:the primitive")
@pytest.mark.parametrize("scatter", SCATTERS.values(), ids=SCATTERS)
def test_the_host_adds_floats_in_deterministic_mode(device, deterministic, scatter):
    x = refflow.arange(12.0, device=device).view(4, 3).requires_grad_()
    index = refflow.zeros(4, 3, dtype=refflow.int64, device=device)
    expected = scatter(x, index).tolist()
    deterministic()
    with pytest.raises(NotImplementedError, match="no deterministic CUDA kernel"):
        scatter(x, index)
    refflow.cuda.set_strict(False)
    assert scatter(x, index).tolist() == expected


def test_integer_sums_and_maxima_stay_on_the_gpu(device, deterministic):
    deterministic()
    x = refflow.ones(3, dtype=refflow.int64, device=device)
    assert x.scatter_add(0, x, x).tolist() == [1, 4, 1]
    assert x.float().scatter_reduce(0, x, x * 2.0, "amax").tolist() == [1, 2, 1]
    assert refflow.empty(2, device=device).isnan().all()
