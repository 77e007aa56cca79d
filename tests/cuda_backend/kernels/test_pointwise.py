"""The pointwise template and its formulas, where results are exact."""

from math import inf, nan

import numpy as np
import pytest
from cuda_backend.exact import assert_as_reference, values_of, whole

import refflow

pytestmark = pytest.mark.usefixtures("gpu")

EDGES = [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -3.5, 7.0, 1e30, 1e-40, inf, -inf, nan]

LAYOUTS = {
    "dense": lambda x, y: x + y,
    "transposed": lambda x, y: x.transpose(0, 2) + y.permute(2, 1, 0).contiguous(),
    "sliced": lambda x, y: x[1:, ::2, 1::3] + y[:-1, ::2, 2::3],
    "broadcast": lambda x, y: x[:, :1] + y[0, :, :1],
    "expanded": lambda x, y: x[0, 0].expand(3, 5, 9) + y[:3, :5],
    "0-d": lambda x, y: x[1, 2, 3] + y[3, 2, 1],
    "number": lambda x, y: x + 3,
    "in place": lambda x, y: x.add_(y),
    "in place through a view": lambda x, y: (x[:, 1::2].add_(y[0, 0]), x)[1],
    "out": lambda x, y: refflow.add(x[0].t(), x[1].t(), out=y[2].t()),
}


@pytest.mark.parametrize("function", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_walked(function, device):
    assert_as_reference(function, whole(4, 7, 9), whole(4, 7, 9, seed=1), device=device)


def test_more_elements_than_the_grid_has_threads(gpu):
    count = 2 * gpu.multiprocessors * 8 * 256 + 3
    assert_as_reference(lambda x: x + x, whole(count))


def test_more_dims_than_usual():
    dims = range(12)
    assert_as_reference(lambda x: x + x.permute(*reversed(dims)), whole(*(2 for _ in dims)))


def test_offsets_beyond_32_bits():
    far = 2**32 + 5
    try:
        ends = refflow.empty(far + 1, dtype=refflow.int8, device="cuda")[::far]
    except RuntimeError as error:
        pytest.skip(str(error))
    ends.copy_(refflow.tensor([3, 4], dtype=refflow.int8))
    assert (ends + ends).tolist() == [6, 8]
    assert ends.sum(dtype=refflow.int8).item() == 7


def test_empty_tensors_launch_nothing(device, traffic):
    x = refflow.ones(3, 0, device=device, requires_grad=True)
    y = (x + x).relu().t().sum(1)
    y.backward(refflow.ones_like(y))
    assert (y.tolist(), x.grad.shape) == ([], (3, 0))
    assert not traffic


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16"])
def test_arithmetic_wraps_and_rounds_in_the_dtype(dtype):
    x = whole(300, dtype=getattr(refflow, dtype), low=-300, high=300)
    assert_as_reference(lambda x: x[1:] * x[:-1], x)


def test_16_bit_tensor_is_scaled_by_a_float32_number():
    assert_as_reference(lambda x: x * 2.0**-30, refflow.tensor([1024.0, 4096.0]).half())


EXACT_FOR_FLOATS = {
    "sub": refflow.sub,
    "div": refflow.div,
    "floor_divide": refflow.floor_divide,
    "trunc_divide": lambda x, y: x.div(y, rounding_mode="trunc"),
    "remainder": refflow.remainder,
    "fmod": refflow.fmod,
    "maximum": refflow.maximum,
    "clamp": lambda x, y: x.clamp(y, y.t()),
    "where": lambda x, y: x.where(x < y, y),
    "ne": refflow.ne,
    "sign": lambda x, y: x.sign(),
    "round": lambda x, y: x.round(),
    "relu": lambda x, y: x.relu(),
}


@pytest.mark.parametrize("function", EXACT_FOR_FLOATS.values(), ids=EXACT_FOR_FLOATS)
def test_floats_at_their_edges(function):
    edges = refflow.tensor(EDGES)
    assert_as_reference(function, edges[None], edges[:, None])


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
def test_a_power_that_the_dtype_holds_is_exact(dtype):
    bases = refflow.arange(-60, 61, dtype=dtype)[:, None] / 4
    assert_as_reference(refflow.pow, bases, refflow.arange(5, dtype=dtype))
    assert_as_reference(refflow.pow, bases.new_tensor([[2], [-0.5]]), refflow.arange(-120, 120))
    assert_as_reference(refflow.pow, bases * bases, bases.new_tensor([0.5]))


def test_whole_powers_at_their_edges():
    bases = refflow.tensor([0.0, -0.0, -1.0, 2.0**600, -(2.0**-530), inf, -inf, nan], dtype=float)
    assert_as_reference(refflow.pow, bases[:, None], bases.new_tensor([0, 0.5, 1, 2, 3, -1, -2]))


def test_integer_logspace_lands_on_the_whole_powers():
    powers = refflow.logspace(0, 4, 5, 3.0, dtype=refflow.int64, device="cuda")
    assert powers.tolist() == [1, 3, 9, 27, 81]


EXACT_FOR_INTEGERS = {
    **{name: EXACT_FOR_FLOATS[name] for name in ("floor_divide", "trunc_divide", "remainder")},
    "pow": refflow.pow,
    "abs": lambda x, y: x.abs(),
    "not": lambda x, y: ~x,
}


@pytest.mark.parametrize("dtype", [refflow.int8, refflow.int64], ids=str)
@pytest.mark.parametrize("function", EXACT_FOR_INTEGERS.values(), ids=EXACT_FOR_INTEGERS)
def test_integers_at_their_edges(function, dtype):
    limits = refflow.iinfo(dtype)
    edges = refflow.tensor([0, 1, -1, 2, -3, 7, -7, limits.min, limits.max], dtype=dtype)
    assert_as_reference(function, edges[None], edges[1:, None])


CASTS = [
    ("float64", "float16", [*EDGES, 65519.9, 65520.0, 1 + 2**-11 + 2**-40]),
    ("float32", "bfloat16", [*EDGES, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38]),
    ("bfloat16", "float16", EDGES),
    ("float32", "bool", EDGES),
    ("float32", "uint8", [-1.0, 0.9, 255.5, 256.0]),
    ("float16", "int64", [-2.5, 0.9, 65504.0]),
    ("int64", "int8", [-129, 128, 2**40 + 3]),
    ("int64", "float32", [2**62 + 2**38 + 1, -(2**63)]),
    ("uint64", "float64", [2**64 - 1, 5]),
    ("bool", "float64", [True, False]),
]


@pytest.mark.parametrize(("source", "target", "values"), CASTS, ids=lambda x: str(x)[:8])
def test_casts_are_the_references(source, target, values):
    x = refflow.tensor(values, dtype=getattr(refflow, source))
    assert_as_reference(lambda x: x.to(getattr(refflow, target)), x)


@pytest.mark.parametrize("dtype", [refflow.complex64, refflow.complex128], ids=str)
def test_complex_numbers_are_copied_and_filled_on_the_gpu(dtype):
    x = whole(3, 4, dtype=dtype)
    assert_as_reference(lambda x: (x[1].fill_(2 + 3j), x.t().contiguous())[1], x)


def test_new_tensors_are_made_on_the_gpu(device, traffic):
    made = [refflow.full((2, 2), 7.0, device=device), refflow.arange(2, 9, 2, device=device)]
    assert traffic["up"] == 0
    assert [x.tolist() for x in made] == [[[7, 7], [7, 7]], [2, 4, 6, 8]]


def test_gradients_of_gradients(device):
    x = whole(3, 4).to(device).requires_grad_()
    bias = whole(4).to(device).requires_grad_()
    loss = ((x + bias).relu() * x * x).sum()
    slope, bias_slope = refflow.autograd.grad(loss, [x, bias], create_graph=True)
    slope.sum().backward()

    a, b = values_of(x), values_of(bias)
    active = a + b > 0
    assert x.grad.device == x.device
    np.testing.assert_array_equal(values_of(slope), active * (3 * a * a + 2 * a * b))
    np.testing.assert_array_equal(values_of(bias_slope), (active * a * a).sum(0))
    np.testing.assert_array_equal(values_of(x.grad), active * (6 * a + 2 * b))


def test_gradient_returns_to_the_device_of_its_leaf():
    x = refflow.tensor([-1.0, 2.0], requires_grad=True)
    (x.cuda().relu() * 3).sum().backward()
    assert (x.grad.device.type, x.grad.tolist()) == ("cpu", [0, 3])


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("length", [8, 11])
def test_packs_are_used_only_where_they_are_aligned(start, length):
    def sums(x, y):
        rows = x[:, start : start + length] + y[:, :1]
        return rows.flatten()[1:] + x.flatten()[start : start + rows.numel() - 1]

    assert_as_reference(sums, whole(5, 16), whole(5, 16, seed=1))
