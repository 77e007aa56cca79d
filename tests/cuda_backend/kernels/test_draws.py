"""Random numbers that the GPU draws itself."""

import numpy as np
import pytest
import scipy.stats
from cuda_backend.exact import values_of

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")

COUNT = 20_001


@pytest.fixture(autouse=True)
def own_stream(gpu):
    with refflow.set_backend("cuda", exact_rng=False):
        refflow.manual_seed(0)
        yield


def test_the_generator_is_philox(monkeypatch):
    generator = refflow.Generator("cuda")
    monkeypatch.setattr(generator, "words", lambda count: np.zeros(count, np.uint32))
    known = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # of Philox4x32-10 for all zeros
    drawn = refflow.rand(4, device="cuda", generator=generator)
    assert drawn.tolist() == [(word >> 8) / 2**24 for word in known]


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
def test_draws_have_their_distribution_and_are_made_on_the_gpu(dtype, traffic):
    blank = refflow.empty(COUNT, dtype=dtype, device="cuda")
    uniform, normal = values_of(blank.uniform_(-1, 3)), values_of(blank.normal_(2, 3))
    assert traffic["up"] == 0
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal, scipy.stats.norm(2, 3).cdf).pvalue > 0.001
    spectrum = np.abs(np.fft.rfft(normal - normal.mean(), 2 * COUNT)) ** 2
    correlations = np.fft.irfft(spectrum)
    assert np.abs(correlations[1:COUNT]).max() < 6 * correlations[0] / COUNT**0.5


def test_uniform_never_rounds_up_to_its_end():
    assert values_of(refflow.rand(COUNT, dtype=refflow.bfloat16, device="cuda")).max() < 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_seed_decides_the_masks_and_each_is_new(device, traffic):
    def masks(seed):
        refflow.manual_seed(seed)
        return [values_of(F.dropout(refflow.ones(COUNT, device=device), 0.75)) for _ in range(2)]

    first, second = masks(1)
    assert traffic["up"] < COUNT
    assert set(first) == {0, 4}
    assert scipy.stats.binomtest(np.count_nonzero(first), COUNT, 0.25).pvalue > 0.001
    assert (first != second).any()
    assert (first != masks(2)[0]).any()
    np.testing.assert_array_equal([first, second], masks(1))


def test_tensors_that_say_cpu_start_from_the_cpus_stream():
    found = refflow.randn(20).tolist(), refflow.rand(5).tolist()
    refflow.manual_seed(0)
    with refflow.set_backend("reference"):
        assert found == (refflow.randn(20).tolist(), refflow.rand(5).tolist())
