import numpy as np
import pytest
from twins import as_in_torch, counting

RANDOM = np.random.default_rng(0).standard_normal(2400)
VALUES = {
    "fractions": RANDOM,
    "whole": np.round(RANDOM * 50),
    "tiny": RANDOM * 1e-6,
    "huge": np.round(RANDOM * 1e10),
    "spread": np.exp(RANDOM * 5),
    "special": np.resize([np.nan, 1.0, -np.inf, 0.0, -0.0, np.inf, 30.0], 2400),
    "zeros": RANDOM * 0,
}
SHAPES = [
    (),
    (0,),
    (2, 0),
    (1,),
    (5,),
    (31,),
    (3, 4),
    (2, 2, 13),
    (2400,),
    (40, 60),
    (10, 2, 3, 20),
]


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "complex64"])
@as_in_torch
def test_floats_print_as_in_torch(lib, values, dtype):
    flat = lib.tensor(VALUES[values])
    if dtype == "complex64":
        flat = lib.view_as_complex(lib.stack([flat, flat.flip(0)], 1))
    flat = flat.to(getattr(lib, dtype))
    # Without the library's name, whose length moves the line breaks.
    texts = [repr(flat[: int(np.prod(shape))].view(shape)) for shape in SHAPES]
    return [text.split("dtype=")[0].rstrip() for text in texts]


@as_in_torch
def test_integers_and_bools_print_as_in_torch(lib):
    tensors = [counting(lib, *shape, dtype="int64") - 7 for shape in SHAPES if 0 not in shape]
    return [repr(x) for x in tensors] + [repr(x > 0) for x in tensors]


@as_in_torch
def test_remarks_say_what_the_elements_do_not(lib):
    x = counting(lib, 2, dtype="float32", grad=True)
    tensors = [x, x * 2, x.exp(), x.short(), x.detach().double(), lib.empty(0, 2, dtype=lib.int64)]
    others = [lib.ones(2, 3, device="meta"), lib.nn.Parameter(x.detach()), x.shape, x.device]
    return [repr(each) for each in tensors + others], f"{x.sum():.2f} {x.detach()}"


@pytest.mark.parametrize(
    "options",
    [{"precision": 1}, {"threshold": 5, "edgeitems": 1}, {"linewidth": 30}, {"sci_mode": True}],
)
@as_in_torch
def test_print_options(lib, options):
    lib.set_printoptions(**options)
    try:
        return repr(lib.tensor(RANDOM[:24], dtype=lib.float32).view(3, 8))
    finally:
        lib.set_printoptions(profile="default")
