import itertools

import pytest
from twins import as_in_torch, assert_same, counting

from refflow.core.tensor.dtypes import BY_NAME

WIDE = [name for name, dtype in BY_NAME.items() if not dtype.is_narrow]
COMMON = [name for name in WIDE if name not in ("uint16", "uint32", "uint64")]


def test_every_pair_of_dtypes_promotes_as_in_torch():
    for pair in itertools.product([*WIDE, "float8_e4m3fn", "float8_e8m0fnu"], repeat=2):
        assert_same(lambda lib, pair=pair: lib.promote_types(*(getattr(lib, n) for n in pair)))


@as_in_torch
def test_tensors_outrank_zero_d_tensors_which_outrank_numbers(lib):
    tensors = [lib.empty(shape, dtype=getattr(lib, n)) for shape in [(), (2,)] for n in COMMON]
    operands = [*tensors, True, 2, 2.5, 1j]
    return [lib.result_type(a, b) for a, b in itertools.product(operands, repeat=2)]


@as_in_torch
def test_casts_are_allowed_up_the_categories(lib):
    return [lib.can_cast(getattr(lib, a), getattr(lib, b)) for a in COMMON for b in COMMON]


@as_in_torch
def test_python_floats_follow_the_default_dtype(lib):
    x = counting(lib, 2, dtype="int32")
    before = x * 0.5
    lib.set_default_dtype(lib.float64)
    try:
        return before, x * 0.5, x / x, lib.ones(2), lib.tensor(1j)
    finally:
        lib.set_default_dtype(lib.float32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@as_in_torch
def test_a_number_scales_16_bit_floats_unrounded_but_is_added_rounded(lib, dtype):
    x = counting(lib, 200, dtype=dtype)
    return x * 0.1, 0.1 * x, x / 0.3, x + 0.1, x == 0.1 * 10


@as_in_torch
def test_float64_narrows_by_way_of_float32(lib):
    x = lib.tensor([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40], dtype=lib.float64)
    return x.bfloat16(), x.half()


@pytest.mark.parametrize("name", COMMON[1:])
@as_in_torch
def test_limits_of_dtypes(lib, name):
    dtype = getattr(lib, name)
    info = (lib.iinfo if "int" in name else lib.finfo)(dtype)
    return [getattr(info, field, None) for field in ("min", "max", "eps", "tiny", "resolution")]
