"""Matrix products and convolutions, on whole numbers whose sums are exact in any order."""

import math

import pytest
from cuda_backend.exact import assert_as_reference, whole

import refflow
from refflow._cuda.kernels.templates import contraction
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")


def flipped(x):
    return x.mT.contiguous().mT


def shifted(x):
    """The same strides, from an address at which no pack starts."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def use_tile(monkeypatch, tile):
    """Large tiles are otherwise for products that would take the stand-in minutes."""
    monkeypatch.setattr(contraction, "TILES", (tile,))
    monkeypatch.setattr(contraction._Plan, "_tile", lambda plan, multiprocessors: tile)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        ("float32", (128, 128)),
        ("float32", (128, 64)),
        ("float32", (32, 32)),
        ("float16", (128, 128)),
        ("bfloat16", (32, 32)),
        ("float64", (64, 64)),
        ("int8", (32, 32)),
    ],
    ids=str,
)
def test_tiles_are_right_at_their_edges_however_operands_are_read(dtype, tile, monkeypatch):
    use_tile(monkeypatch, tile)
    dtype = getattr(refflow, dtype)
    a, b = whole(tile[0] + 8, 40, dtype=dtype), whole(40, tile[1] + 8, dtype=dtype)
    assert_as_reference(lambda a, b: a @ b, a, b)
    assert_as_reference(lambda a, b: flipped(a) @ flipped(b), a, b)
    assert_as_reference(lambda a, b: shifted(a) @ shifted(b), a, b)
    assert_as_reference(lambda a, b: flipped(a)[1:, 3:] @ flipped(b)[3:, 1:], a, b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((11, 1100), (1100, 9)),  # in parts, each longer than a table of terms
        ((5000,), (5000,)),
        ((70, 130), (130,)),
        ((130,), (130, 70)),
        ((300, 3, 3), (300, 3, 3)),
        ((2, 1, 12, 5), (3, 5, 10)),
        ((2, 1, 2, 1, 2, 1, 2, 1, 2, 3, 2), (2, 1, 2, 1, 2, 1, 2, 2, 2, 3)),
        ((12, 0), (0, 12)),
    ],
    ids=str,
)
def test_matmul_takes_any_shapes(left, right):
    assert_as_reference(refflow.matmul, whole(*left), whole(*right, seed=1))


@pytest.mark.parametrize("shape", [(600,), (2, 600), (3, 7, 600)])
def test_linear_adds_its_bias_once(shape):
    operands = whole(*shape), whole(12, 600), whole(24)
    assert_as_reference(lambda x, weight, bias: F.linear(x, weight, bias[::2]), *operands)


def test_integer_products_wrap():
    a, b = (whole(9, 9, dtype=refflow.int64, low=-(2**62), high=2**62, seed=i) for i in (0, 1))
    assert_as_reference(refflow.matmul, a, b)


def with_gradients(convolve, channels_last=False, **options):
    def run(x, weight, bias):
        if channels_last:
            x, weight = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, weight))
        leaves = [each.requires_grad_() for each in (x, weight, bias)]
        y = convolve(*leaves, **options)
        grad = refflow.empty_like(y).copy_(whole(*y.shape, dtype=y.dtype))
        found = y, *refflow.autograd.grad(y, leaves, grad)
        with refflow.set_backend("reference"):
            return refflow.cat([each.detach().cpu().flatten() for each in found]).to(x.device)

    return run


CONVOLUTIONS = {
    "3x3": (F.conv2d, (2, 8, 7, 6), (36, 8, 3, 3), {"padding": 1}),
    "1x1": (F.conv2d, (2, 12, 4, 6), (16, 12, 1, 1), {}),
    "stride beyond the kernel": (F.conv2d, (2, 12, 7, 8), (16, 12, 1, 2), {"stride": 3}),
    "groups": (F.conv2d, (2, 8, 9, 8), (10, 4, 3, 2), {"groups": 2, "stride": 2, "padding": 2}),
    "depthwise": (F.conv2d, (3, 5, 12, 11), (5, 1, 3, 3), {"groups": 5, "padding": 1}),
    "multiplier": (F.conv2d, (2, 3, 9, 9), (6, 1, 5, 5), {"groups": 3, "stride": 2, "padding": 2}),
    "dilated": (F.conv1d, (3, 4, 900), (5, 4, 5), {"stride": 4, "dilation": 6, "padding": 7}),
    "3d": (F.conv3d, (2, 3, 5, 4, 6), (4, 3, 2, 3, 3), {"stride": (2, 1, 2), "padding": (1, 0, 2)}),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients_are_right(name, channels_last):
    convolve, image, filters, options = CONVOLUTIONS[name]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(convolve, channels_last, **options), *operands)


def test_convolution_runs_on_tensor_cores():
    operands = (
        whole(*shape, dtype=refflow.bfloat16) for shape in [(1, 8, 6, 6), (16, 8, 3, 3), (16,)]
    )
    assert_as_reference(with_gradients(F.conv2d, True, padding=1, stride=2), *operands)


@pytest.mark.parametrize("name", ["groups", "depthwise"])
def test_indices_may_have_64_bits(name, monkeypatch):
    monkeypatch.setattr(contraction, "NARROW_LIMIT", 0)
    convolve, image, filters, options = CONVOLUTIONS[name]
    operands = whole(1, *image[1:]), whole(*filters), whole(filters[0])  # a shape not yet planned
    assert_as_reference(with_gradients(convolve, **options), *operands)


@pytest.mark.parametrize("channels", [1, 12])
def test_an_infinite_tap_spoils_only_the_inputs_that_it_reaches(channels):
    weight = whole(2, channels, 3)
    weight[0, 0, 0] = math.inf
    assert_as_reference(F.conv_transpose1d, whole(2, 2, 9, low=1), weight)


@pytest.mark.parametrize("tile", [(128, 128), (64, 64)], ids=str)
def test_16_bit_tiles_pass_through_a_pipeline_however_they_lie(tile, monkeypatch):
    used, source = [], contraction.pipelined_source
    monkeypatch.setattr(contraction._Plan, "_tile", lambda plan, multiprocessors: tile)
    monkeypatch.setattr(contraction, "pipelined_source", lambda *x: used.append(x) or source(*x))
    shapes = (tile[0] + 8, 136), (136, tile[1] + 16), (tile[1] + 16,)
    a, b, bias = (whole(*shape, dtype=refflow.bfloat16, low=-1, high=2) for shape in shapes)
    assert_as_reference(lambda a, b, bias: F.linear(a, flipped(b).mT, bias), a, b, bias)
    assert_as_reference(lambda a, b: flipped(a) @ b, a, b)
    assert [each[2] for each in used] == [(True, True), (False, False)]


def test_a_padded_convolution_passes_through_the_pipeline(monkeypatch):
    monkeypatch.setattr(contraction._Plan, "_tile", lambda plan, multiprocessors: (64, 64))
    shapes = (1, 32, 8, 8), (40, 32, 3, 3), (40,)
    operands = (whole(*shape, dtype=refflow.float16) for shape in shapes)
    assert_as_reference(with_gradients(F.conv2d, True, padding=1), *operands)
