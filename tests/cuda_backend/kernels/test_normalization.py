"""Kernels with totals of rows, held to the oracle's bounds where teams span warps and blocks."""

import pytest

import refflow
from refflow import oracle
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("cuda_backend")


def kernels_checked(function, *shapes, dtype=refflow.float32, offset=0):
    refflow.manual_seed(0)
    inputs = [(refflow.randn(shape) + offset).to(dtype).requires_grad_() for shape in shapes]
    with oracle.shadow() as checked:
        y = function(*inputs)
        y.backward(refflow.randn(y.shape).to(dtype))
    return set(checked)


@pytest.mark.parametrize(("shape", "dim"), [((3, 1500), 1), ((150, 37), 0), ((70, 3), 1)], ids=str)
def test_softmax_along_any_dim(shape, dim):
    assert "softmax_backward" in kernels_checked(lambda x: x.softmax(dim), shape)


def test_log_softmax_of_16_bit_floats():
    found = kernels_checked(lambda x: x.log_softmax(1), (3, 200), dtype=refflow.bfloat16)
    assert "log_softmax" in found


def test_layer_norm_of_long_rows():
    found = kernels_checked(lambda x, *both: F.layer_norm(x, [600], *both), (2, 3, 600), 600, 600)
    assert {"layer_norm", "layer_norm_backward"} <= found


@pytest.mark.parametrize(
    ("norm", "dtype", "shape"),
    [
        (F.layer_norm, refflow.bfloat16, (3, 47, 264)),  # A team is a warp.
        (F.layer_norm, refflow.float32, (75, 600)),  # It is two warps.
        (F.rms_norm, refflow.float16, (19, 4104)),  # It is the block.
    ],
    ids=["warp", "warps", "block"],
)
def test_a_norm_finds_all_its_gradients_in_one_pass(norm, dtype, shape, traffic):
    parameters = [shape[-1]] * (1 + (norm is F.layer_norm))
    x, *weights = [refflow.randn(each).to(dtype).requires_grad_() for each in (shape, *parameters)]
    y, grad = norm(x, shape[-1:], *weights), refflow.randn(shape).to(dtype)
    with oracle.shadow() as checked:
        first = refflow.autograd.grad(y, [x, *weights], grad, retain_graph=True)
    traffic.clear()
    again = refflow.autograd.grad(y, [x, *weights], grad)
    assert traffic["launches"] == 1 and f"{norm.__name__}_backward" in str(checked)
    assert all(map(refflow.equal, first, again))


@pytest.mark.parametrize("format", [refflow.contiguous_format, refflow.channels_last], ids=str)
def test_batch_norm_of_channels_that_are_cut_into_parts(format):
    def normalised(x, weight, bias):
        running = refflow.zeros(4), refflow.ones(4)
        return F.batch_norm(x.contiguous(memory_format=format), *running, weight, bias, True)

    found = kernels_checked(normalised, (6, 4, 40, 40), 4, 4)
    assert {"batch_statistics", "batch_norm", "batch_norm_backward"} <= found


@pytest.mark.parametrize(("dtype", "offset"), [(refflow.float32, 2**23), (refflow.float64, 2**52)])
def test_variance_does_not_cancel_far_from_zero(dtype, offset):
    x = refflow.tensor([offset, offset + 1] * 500, dtype=dtype)
    assert x.var(correction=0).item() == 0.25


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_norm_neither_overflows_nor_underflows(scale):
    x = refflow.tensor([3 * scale, 0, -4 * scale], dtype=refflow.float64)
    assert refflow.linalg.vector_norm(x).item() == 5 * scale
