"""Deterministic mode adds floats in a fixed order, which atomic sums on a GPU do not have."""

import re

import pytest

import refflow
from refflow._cuda import backend
from refflow._cuda.runtime import compiler
from refflow._cuda.runtime.source import Source
from refflow.nn import functional as F

SCATTERS = {
    "index_add": lambda x, i: x.index_add(0, i[:, 0], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, x, "prod"),
    "index_put": lambda x, i: x.index_put((i[:, 0],), x, accumulate=True),
    "embedding": lambda x, i: refflow.autograd.grad(F.embedding(i, x).square().sum(), x)[0],
    "dilated max_pool": lambda x, i: refflow.autograd.grad(
        F.max_pool2d(x[None], 2, 1, dilation=2).sum(), x
    )[0],
    "interpolate": lambda x, i: refflow.autograd.grad(
        F.interpolate(x[None], scale_factor=2, mode="linear").sum(), x
    )[0],
}


@pytest.fixture
def deterministic():
    yield lambda: refflow.use_deterministic_algorithms(True)
    refflow.use_deterministic_algorithms(False)


@pytest.fixture
def machine_code(monkeypatch):
    """The cubins of the kernels that are loaded from now on, each of which contains its PTX."""
    found, load = [], Source.load

    def noting(source):
        found.append(compiler.cubin(source.text, "sm_90"))
        return load(source)

    monkeypatch.setattr(Source, "load", noting)
    backend.memo.clear()
    return found


def adds_floats_atomically(cubin):
    return bool(re.search(rb"\b(atom|red)[.\w]*\.(add\.f\d\d|cas\.b32)", cubin))


@pytest.mark.parametrize("scatter", SCATTERS.values(), ids=SCATTERS)
def test_no_float_is_added_atomically(gpu, deterministic, machine_code, scatter):
    x = refflow.arange(12.0, device="cuda").view(4, 3).requires_grad_()
    index = refflow.tensor([0, 3, 0, 0] * 3, device="cuda").view(4, 3)
    expected = scatter(x, index).tolist()
    assert any(map(adds_floats_atomically, machine_code))
    machine_code.clear()
    deterministic()
    assert scatter(x, index).tolist() == expected
    assert machine_code and not any(map(adds_floats_atomically, machine_code))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_terms_are_added_in_the_order_of_their_indices(gpu, deterministic, is_compiled):
    def totals(terms, index):
        return terms.new_zeros(2).index_add(0, index, terms * 1) * 1

    function = refflow.compile(totals) if is_compiled else totals
    terms = refflow.tensor([2.0**60, 1, -(2.0**60), *[0] * 2000, 2], device="cuda")
    index = refflow.zeros(len(terms), dtype=refflow.int64, device="cuda")
    for _ in range(5):
        function(terms, index)
    deterministic()
    assert [function(terms, index).tolist() for _ in range(5)] == [[2, 0]] * 5


def test_integer_sums_and_maxima_stay_on_the_gpu(device, deterministic):
    deterministic()
    x = refflow.ones(3, dtype=refflow.int64, device=device)
    assert x.scatter_add(0, x, x).tolist() == [1, 4, 1]
    assert x.float().scatter_reduce(0, x, x * 2.0, "amax").tolist() == [1, 2, 1]
    assert refflow.empty(2, device=device).isnan().all()
