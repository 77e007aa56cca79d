"""The bound of a Fourier transform passes a sound one in float32, and catches planted faults."""

import numpy as np
import pytest
import scipy.fft

import refflow
from refflow.oracle.bounds.elements import departure
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import call
from refflow.oracle.cases.inputs import given

LENGTHS = [12, 257, 1024]


def signal(length):
    return (np.random.default_rng(length).normal(size=(length, 2)) @ [1, 1j]).astype("complex64")


def is_faulted(x, spectrum):
    case = call(given(x, "complex64")).but(op="fft.fft", form="fft.fft")
    with np.errstate(all="ignore"):
        return departure(Truth(case), "result", spectrum) is not None


def weights(length):
    k = np.arange(length)
    return np.exp(-2j * np.pi * (np.outer(k, k) % length) / length)


def with_16_bit_twiddles(x):
    exact = weights(len(x))
    return (exact.real.astype("float16") + 1j * exact.imag.astype("float16")) @ x


def with_one_bin_a_thousandth_off(x):
    spectrum = scipy.fft.fft(x)
    spectrum[np.abs(spectrum).argmax()] *= 1.001
    return spectrum


def without_the_last_sample(x):
    return scipy.fft.fft(x[:-1], len(x))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_transform_in_float32_is_within_the_bound(length, offset):
    x = signal(length) + offset
    spectrum = scipy.fft.fft(x)
    assert spectrum.dtype == np.complex64
    assert not is_faulted(x, spectrum)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    "fault", [with_16_bit_twiddles, with_one_bin_a_thousandth_off, without_the_last_sample]
)
def test_a_planted_fault_is_caught(fault, length):
    x = signal(length)
    assert is_faulted(x, fault(x))


def test_an_empty_batch_has_an_empty_spectrum():
    assert refflow.fft.rfft(refflow.zeros(0, 4)).shape == (0, 3)
