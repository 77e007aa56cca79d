import itertools
import math

import mpmath
import numpy as np
import pytest
from fast.differential import (
    assert_exact,
    assert_same,
    on_kernels,
    on_reference,
    small_integers,
    tensor_of,
    values,
)

import refflow
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")

INTEGERS = [refflow.uint8, refflow.int8, refflow.int16, refflow.int32, refflow.int64]
FLOATS = [refflow.float16, refflow.bfloat16, refflow.float32, refflow.float64]
REALS = [refflow.bool, *INTEGERS, *FLOATS]

# Each takes a function that makes a tensor of a given shape, and gives two operands.
ARRANGEMENTS = {
    "0-d": lambda make: (make(), make()),
    "short": lambda make: (make(13), make(13)),
    "threaded": lambda make: (make(100_003), make(100_003)),
    "number": lambda make: (make(70_001), make()),
    "row": lambda make: (make(301, 300), make(300)),
    "short rows": lambda make: (make(9001, 7), make(7)),
    "column": lambda make: (make(70, 1500), make(70, 1)),
    "channel": lambda make: (make(3, 50, 7, 7), make(50, 1, 1)),
    "outer": lambda make: (make(333, 1), make(1, 222)),
    "transposed": lambda make: (make(257, 301), make(301, 257).t()),
    "thin transposed": lambda make: (make(3, 2000), make(2000, 3).t()),
    "stepped": lambda make: (make(90, 2100)[::2, 1::2], make(45, 1100)[:, 50:]),
    "sliced": lambda make: (make(40, 1200)[:, :1100], make(40, 1101)[:, 1:]),
    "permuted": lambda make: (make(5, 6, 37, 40), make(40, 5, 37, 6).permute(1, 3, 2, 0)),
    "expanded": lambda make: (make(1, 50).expand(900, 50), make(900, 1).expand(900, 50)),
}


def operands(arrangement, dtype):
    seeds = itertools.count()
    return ARRANGEMENTS[arrangement](
        lambda *shape: small_integers(*shape, dtype=dtype, low=-50, high=50, seed=next(seeds))
    )


def extremes(dtype):
    """A column and a row, which broadcast to every pair of the dtype's awkward values."""
    if dtype is refflow.bool:
        numbers = [False, True]
    elif dtype.is_floating_point:
        info = refflow.finfo(dtype)
        sizes = [0.0, info.tiny * info.eps, info.tiny, 0.1, 0.5, 1, 2.5, 3.7, info.max, math.inf]
        numbers = [*sizes, *(-size for size in sizes), math.nan]
    else:
        info = refflow.iinfo(dtype)
        numbers = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, info.max - 1, info.max]
    row = tensor_of(numbers, dtype)
    return row[:, None], row


@pytest.mark.parametrize("dtype", [refflow.int8, refflow.float16, refflow.float32], ids=str)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_strides_give_the_reference_s_result(arrangement, dtype):
    def compute(x, y):
        return x - y, y - x, x < y, refflow.where(x < y, y, x), y.clone(), y.double().contiguous()

    assert_exact(compute, *operands(arrangement, dtype))


@pytest.mark.parametrize("arrangement", ["short", "threaded", "column", "transposed", "stepped"])
def test_the_result_may_be_an_operand_and_nothing_around_it_changes(arrangement):
    def compute(x, y):
        x.sub_(y).mul_(x)
        return x if x._base is None else x._base

    expected = on_reference(compute, *operands(arrangement, refflow.float32))
    assert_same(on_kernels(compute, *operands(arrangement, refflow.float32)), expected)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_exactly_rounded_functions_agree_on_extreme_values(dtype):
    x, y = extremes(dtype)
    binary = ["add", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]
    unary = ["sign"]
    if dtype is not refflow.bool:
        binary += ["sub"]
        unary += ["neg", "abs", "relu", "floor", "ceil", "trunc", "round"]
        assert_exact(refflow.clamp, x[:, None], x, y)
    if dtype.is_floating_point:
        binary += ["div"]
        unary += ["sqrt", "reciprocal"]
    else:
        binary += ["bitwise_and", "bitwise_or", "bitwise_xor"]
        unary += ["bitwise_not"]
    for name in binary:
        assert_exact(getattr(refflow, name), x, y)
    for name in unary:
        assert_exact(getattr(refflow, name), y)


def divisions(x, y):
    return x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_divisions_agree_on_extreme_values_and_never_trap(dtype):
    x, y = extremes(dtype)
    assert_exact(divisions, x, y if dtype.is_floating_point else y[y != 0])


def test_an_integer_divisor_of_zero_raises_before_anything_is_written():
    x, y = refflow.tensor([7, 8, 9]), refflow.tensor([2, 2, 0])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.floor_divide_(y)
    assert x.tolist() == [7, 8, 9]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_powers_wrap_and_truncate(dtype):
    assert_exact(refflow.pow, *extremes(dtype))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_alpha_and_numbers_are_operands(dtype):
    x, y = operands("short rows", dtype)
    assert_exact(lambda: (x.add(y, alpha=3), x.sub(y, alpha=2), x * 3, x.clone().fill_(5)))


@pytest.mark.parametrize("dtype", [refflow.float16, refflow.bfloat16], ids=str)
def test_a_number_scales_a_16_bit_float_in_float32(dtype):
    x = small_integers(500, dtype=dtype, high=200)
    assert_exact(lambda: x * (1 + 2**-9 + 2**-12))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gradient_of_relu_is_blocked_where_the_input_is_not_positive(dtype):
    grad, x = (each.expand(len(each), len(each)).clone() for each in extremes(dtype))
    x.requires_grad_()
    assert_exact(lambda: refflow.autograd.grad(x.relu(), x, grad))


@pytest.mark.parametrize("source", REALS, ids=str)
def test_casts_agree(source):
    in_range = tensor_of(np.arange(-127.75, 128, 0.25), source)
    for target in set(REALS) - {source}:
        assert_exact(in_range.to, target)
        if target not in INTEGERS or not source.is_floating_point:  # else the result is undefined
            assert_exact(extremes(source)[1].to, target)


@pytest.mark.parametrize("dtype", [refflow.float16, refflow.bfloat16], ids=str)
def test_every_16_bit_float_widens_exactly_and_every_tie_rounds_to_even(dtype):
    every = tensor_of(np.arange(1 << 16), refflow.int16).view(dtype)
    assert_exact(every.float)
    with np.errstate(all="ignore"):
        ties = ((values(every)[1:] + values(every)[:-1]) / 2).astype(np.float32)
        near = [np.nextafter(ties, np.float32(towards)) for towards in (-np.inf, np.inf)]
    assert_exact(refflow.from_numpy(np.concatenate([ties, *near])).to, dtype)


def test_a_copy_keeps_the_bits_of_nan_and_of_complex_numbers():
    bits = tensor_of([0x7C01, 0x7E55, -1], refflow.int16)
    assert_same(on_kernels(bits.view(refflow.float16).clone).view(refflow.int16), bits)
    assert_exact(refflow.tensor([1 + 2j, -3j]).clone)


ROUNDED = {
    **{
        name: getattr(refflow, name)
        for name in ("rsqrt", "exp", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh")
    },
    **{name: getattr(refflow, name) for name in ("sigmoid", "erf", "erfc", "erfinv")},
    **{name: getattr(refflow, name) for name in ("exp2", "log10", "tan", "asin", "acos", "atan")},
    **{name: getattr(refflow, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    "ndtr": refflow.special.ndtr,
    "logsigmoid": F.logsigmoid,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "pow": lambda x: x**1.5,
}


@pytest.mark.parametrize("name", ROUNDED)
def test_float32_functions_are_within_4_ulp_over_the_whole_range(name):
    every_exponent = np.arange(0, 1 << 32, 40_009).astype(np.uint32).view(np.float32)
    near_one = 1 - np.arange(200) * 2.0**-24
    ranges = [np.linspace(-end, end, 20_001) for end in (1, 15, 110)]
    awkward = values(extremes(refflow.float32)[1])
    with np.errstate(all="ignore"):
        x = tensor_of(np.concatenate([every_exponent, near_one, *ranges, awkward]), refflow.float32)
    actual, expected = (run(ROUNDED[name], x).numpy() for run in (on_kernels, on_reference))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 4)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
def test_float32_functions_of_two_are_within_4_ulp_on_every_pair(name):
    awkward = values(extremes(refflow.float32)[1])
    numbers = np.r_[awkward, -9:10, -40:40:101j, 1.001, 0.999, 3e4, 1e20, 1e-20, 2**24 - 1]
    row = tensor_of(numbers, refflow.float32)
    function = getattr(refflow, name)
    actual, expected = (
        run(function, row[:, None], row).numpy() for run in (on_kernels, on_reference)
    )
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(expected[finite]))
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 4)


@pytest.mark.parametrize("arrangement", ["threaded", "column", "transposed"])
def test_fused_formulas_may_overwrite_their_operand(arrangement):
    def compute(x, y):
        x = x.clone().addcmul_(x, y, value=2).addcdiv_(y, y * 0 + 4, value=3).lerp_(y, 0.75)
        return F.leaky_relu_(F.hardtanh_(x, -90, 600), 0.5)

    assert_exact(compute, *operands(arrangement, refflow.float32))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_by_any_amount_agree(dtype):
    x, y = extremes(dtype)
    assert_exact(lambda: (x << y, x >> y))


def float64_cases():
    tails = [1 - 2.0**-bits for bits in range(1, 54)] + [2.0**-bits for bits in range(1, 1074, 13)]
    return {
        "exp": (mpmath.exp, np.linspace(-746, 709.7, 500)),
        "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), np.r_[-746:40:300j, -4:4:100j]),
        "gelu": (lambda x: x * mpmath.ncdf(x), np.r_[-39:9:300j]),
        "erfinv": (mpmath.erfinv, np.r_[-0.99:0.99:60j, tails]),
    }


@pytest.mark.parametrize("name", ["exp", "sigmoid", "gelu", "erfinv"])
def test_float64_functions_of_our_own_are_within_4_ulp_of_the_truth(name):
    truth, x = float64_cases()[name]
    with mpmath.workprec(120):
        expected = np.array([float(truth(mpmath.mpf(each))) for each in x])
    actual = on_kernels(ROUNDED[name], refflow.from_numpy(x)).numpy()
    np.testing.assert_array_max_ulp(actual, expected, 4)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.int8, refflow.float16], ids=str)
@pytest.mark.parametrize("length", [1025, 40001])
def test_a_number_for_each_long_row_agrees(dtype, length):
    x, per_row = small_integers(3, length, dtype=dtype), small_integers(3, 1, dtype=dtype)
    assert_exact(lambda: (x + per_row, per_row * x, x.where(per_row > 0, 2), x < per_row))


@pytest.mark.parametrize("columns", [31, 32, 1237])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
def test_each_row_meets_its_own_number_on_either_side(dtype, name, columns):
    x = small_integers(5, 47, columns + 3, dtype=dtype)[:, :, 2:-1]
    numbers, function = small_integers(47, 1, dtype=dtype, seed=1), getattr(refflow, name)
    assert_exact(lambda: (function(x, numbers), function(numbers, x)))
    assert_exact(lambda: getattr(x.clone(), f"{name}_")(numbers))
