"""The kernel of the Fourier transforms, against NumPy in float64."""

import numpy as np
import pytest

import refflow

pytestmark = pytest.mark.usefixtures("isa")

# Powers of two, each unrolled radix, a general one, and primes that need Bluestein's method.
LENGTHS = [1, 2, 3, 4, 6, 8, 14, 25, 30, 61, 64, 67, 122, 134, 143, 400, 509, 1024]
TRANSFORMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def signals(name, shape, dtype):
    parts = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    return parts[0] if name.startswith(("rfft", "ihfft")) else parts[0] + 1j * parts[1]


def assert_near(result, truth, dtype):
    error = np.abs(result.resolve_conj().numpy() - truth).max()
    assert error <= 8 * np.finfo(dtype).eps * np.abs(truth).max()


def widened(x):
    return x.astype(np.promote_types(x.dtype, np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_kind_of_length_along_each_dim(name, dtype):
    for n in LENGTHS:
        for shape, dim in [((19, n), 1), ((n, 37), 0), ((3, n, 5), 1)]:
            x = signals(name, shape, dtype)
            result = getattr(refflow.fft, name)(refflow.from_numpy(x), n, dim, "ortho")
            assert_near(result, getattr(np.fft, name)(widened(x), n, dim, "ortho"), dtype)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_long_signals(name):
    x = signals(name, (2, 20_000), np.float32)
    result = getattr(refflow.fft, name)(refflow.from_numpy(x), 20_000)
    assert_near(result, getattr(np.fft, name)(widened(x), 20_000), np.float32)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_several_dims_of_a_strided_input(name):
    x = signals(name, (12, 35, 40), np.float32)[:, :, ::2]
    for dims in [(0, 1, 2), (2, 0), (1, 2)]:
        result = getattr(refflow.fft, name)(refflow.from_numpy(x), dim=dims)
        assert_near(result, getattr(np.fft, name)(widened(x), axes=dims), np.float32)


@pytest.mark.parametrize("n", [16, 21, 67])
def test_real_signals_stay_apart_and_their_real_bins_are_real(n):
    x = signals("rfft", (20, n), np.float32)
    x[3, 1], x[8] = np.nan, 1e30
    for name in ("fft", "ifft", "rfft"):
        result = getattr(refflow.fft, name)(refflow.from_numpy(x))
        others = [row for row in range(20) if row not in (3, 8)]
        assert_near(result[others], getattr(np.fft, name)(widened(x[others])), np.float32)
        assert result[3].isnan().all()
        assert not result[others, 0].imag.view(refflow.int32).any()
