"""Common ops and their gradients take a launch each, and keep 16-bit data in 16 bits."""

import math

import pytest
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.kernels.test_attention import normal

import refflow
from refflow import oracle
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")

CLASSES = [3, 0, -100, 44] * 12
# Each has the shapes of its operands, and the launches of its forward and backward passes.
OPS = {
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), [(2100,)], 2),
    "silu": (F.silu, [(2100,)], 2),
    "leaky_relu": (F.leaky_relu, [(2100,)], 2),
    "relu6": (F.relu6, [(2100,)], 2),
    "rms_norm": (lambda x, w: F.rms_norm(x, [264], w), [(9, 264), (264,)], 2),
    "layer_norm": (lambda x, *w: F.layer_norm(x, [260], *w), [(9, 260), (260,), (260,)], 3),
    "group_norm": (lambda x, *w: F.group_norm(x, 2, *w), [(3, 4, 16, 12), (4,), (4,)], 3),
    "batch_norm": (
        lambda x, *w: F.batch_norm(x, None, None, *w, True),
        [(3, 4, 16, 12), (4,), (4,)],
        4,
    ),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 9, 12)], 2),
    "global average": (lambda x: F.adaptive_avg_pool2d(x, 1), [(2, 3, 7, 7)], 2),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 4)), [(2, 3, 5, 4)], 2),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, refflow.tensor(CLASSES, device=x.device)),
        [(48, 45)],
        3,
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_in_bfloat16_is_right_in_few_launches(name, traffic):
    function, shapes, launches = OPS[name]

    def with_gradients(grad, *inputs):
        with refflow.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs]
            y = function(*leaves)
            return y.detach(), *refflow.autograd.grad(y, leaves, grad)

    inputs = [normal(*shape, dtype=refflow.bfloat16, seed=at) for at, shape in enumerate(shapes)]
    grad = normal(*function(*inputs).shape, dtype=refflow.bfloat16, seed=9)
    found = with_gradients(*(x.cuda() for x in (grad, *inputs)))
    assert traffic["launches"] == launches
    oracle.assert_matches(tuple(x.cpu() for x in found), with_gradients, grad, *inputs)


@pytest.mark.parametrize("name", OPS)
def test_the_oracle_can_shadow_an_op_in_bfloat16(name, cuda_backend):
    function, shapes, _ = OPS[name]
    inputs = [normal(*shape, dtype=refflow.bfloat16).requires_grad_() for shape in shapes]
    with oracle.shadow() as checked:
        y = function(*inputs)
        y.backward(y.detach())
    assert checked.total() >= 2


IMAGE_OPS = {
    "max_pool1d": lambda x: F.max_pool1d(x.flatten(2), 5, 1, 2),
    "max_pool2d": lambda x: F.max_pool2d(x, (3, 2), (1, 3), (1, 0)),
    "max_pool3d": lambda x: F.max_pool3d(x, 2, 1),
    "dilated max_pool": lambda x: F.max_pool2d(x, 2, 1, 1, dilation=3),
    "nearest": lambda x: F.interpolate(x, (5, 28)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
    "nearest with a factor that is not whole": lambda x: F.interpolate(x, scale_factor=2.1),
}


@pytest.mark.parametrize("format", [refflow.contiguous_format, refflow.channels_last], ids=str)
@pytest.mark.parametrize("name", IMAGE_OPS)
def test_an_image_op_and_its_gradient_are_right_in_any_layout(name, format):
    def gradient(x):
        y = IMAGE_OPS[name](x.requires_grad_())
        return refflow.autograd.grad(y, x, y.detach().mT.contiguous().mT)[0].contiguous()

    x = whole(2, 4, 5, 7).contiguous(memory_format=format)
    assert_as_reference(IMAGE_OPS[name], x)
    assert_as_reference(gradient, x)


def test_dropout_stores_no_mask_and_its_gradient_finds_the_same_one(traffic):
    with refflow.set_backend("cuda", exact_rng=False):
        x = refflow.full((60, 50), 3.0, device="cuda").t().requires_grad_()
        traffic.clear()
        y = F.dropout(x, 0.5)
        (grad,) = refflow.autograd.grad(y, x, x.detach().contiguous())
    assert traffic["launches"] == 2 + 1  # One makes the contiguous copy.
    assert grad.equal(y) and set(y.flatten().tolist()) == {0, 6}


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_many_gradients_are_clipped_in_a_few_launches(order, traffic):
    def clipped(*gradients):
        parameters = [refflow.nn.Parameter(refflow.empty_like(x)) for x in gradients]
        for parameter, grad in zip(parameters, gradients, strict=True):
            parameter.grad = grad.clone()
        norm = refflow.nn.utils.clip_grad_norm_(parameters, 0.5, order)
        return norm, *(x.grad for x in parameters)

    gradients = [normal(size, seed=at) for at, size in enumerate([*range(1, 40), 9000, 2051])]
    found = clipped(*(x.cuda() for x in gradients))
    assert traffic["launches"] <= 7
    oracle.assert_matches(tuple(x.cpu() for x in found), clipped, *gradients)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16, refflow.int64], ids=str)
def test_topk_selects_without_sorting_its_rows(dtype, largest, traffic):
    x = whole(3, 9000, dtype=dtype, low=-120, high=120)  # It has many ties.
    if dtype.is_floating_point:
        x[0, 7], x[1, 8], x[1, 9], x[2, :60] = math.nan, math.inf, -math.inf, -0.0
    assert_as_reference(lambda x: x.topk(50, largest=largest).indices, x)
    assert traffic["launches"] <= 2


COMPLEX = {
    "arithmetic": lambda z, w: (z * w.conj() - z) / 2j + (-w) * 3,
    "real operands": lambda z, w: z.real / 4 - w + (z.imag / 8).to(w.dtype),
    "selection": lambda z, w: z.where(z == w, w),
    "sum": lambda z, w: z.sum(0) + w.mean(0),
    "parts": lambda z, w: refflow.complex(z.imag, (w * w.conj()).abs()),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_arithmetic_stays_on_the_gpu(name):
    z, w = (refflow.complex(whole(4, 600, seed=n), whole(4, 600, seed=n + 1)) for n in (0, 2))
    assert_as_reference(COMPLEX[name], z, w)
