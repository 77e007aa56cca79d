"""The less usual spellings of a call that programs written for PyTorch contain."""

import numpy as np
import pytest
from twins import as_in_torch, assert_both_raise, counting


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("add", [(2,)] * 2),
        ("sub", [(2,)] * 2),
        ("addcmul", [(2,)] * 3),
        ("addcdiv", [(2,)] * 3),
    ],
)
@as_in_torch
def test_a_factor_may_stand_before_its_term(lib, name, shapes):
    x, *term = (counting(lib, *shape) for shape in shapes)
    function, in_place = getattr(lib, name), getattr(x.clone(), name + "_")
    return [(f(3, *term), f(lib.tensor(0.5), *term)) for f in (getattr(x, name), in_place)], [
        function(x, factor, *term) for factor in (2, -1)
    ]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("addmm", [(2, 2)] * 3),
        ("addmv", [(2,), (2, 2), (2,)]),
        ("addr", [(2, 2), (2,), (2,)]),
        ("addbmm", [(2, 2), (1, 2, 2), (1, 2, 2)]),
        ("baddbmm", [(1, 2, 2)] * 3),
    ],
)
@as_in_torch
def test_beta_and_alpha_may_stand_before_a_product(lib, name, shapes):
    x, a, b = (counting(lib, *shape) for shape in shapes)
    function, method = getattr(lib, name), getattr(x, name)
    in_place = getattr(x.clone(), name + "_")(2, 3, a, b)
    return (
        function(2, x, 3, a, b),
        function(2, x, a, b),
        method(2, 3, a, b),
        method(2, a, b),
        in_place,
    )


@pytest.mark.parametrize(
    "code",
    [
        lambda lib, x: x.add(x, 2),
        lambda lib, x: x.add(2, x, alpha=3),
        lambda lib, x: x.add(2, 3, x),
        lambda lib, x: x.mul(2, x),
        lambda lib, x: x.add(x, alpha=counting(lib, grad=True)),
        lambda lib, x: lib.full((2,), counting(lib, grad=True)),
        lambda lib, x: lib.nn.functional.pad(x, (1, 1), value=counting(lib, grad=True)),
        lambda lib, x: lib.Size([1.5]),
        lambda lib, x: x.view(np.array(2.0)),
    ],
)
def test_a_misplaced_number_is_refused(code):
    assert_both_raise(lambda lib: code(lib, counting(lib, 2)))


@as_in_torch
def test_inplace_is_read_for_its_truth(lib):
    inputs = [counting(lib, 3) - 2 for _ in range(3)]
    pairs = zip(inputs, (None, 0, 1), strict=True)
    return [lib.nn.functional.relu(x, flag) is x for x, flag in pairs], inputs


@as_in_torch
def test_sizes_may_be_arrays_and_tensors_without_dims(lib):
    x, size = counting(lib, 6), np.array(2)
    first = x.view(size, -1)
    size += 1
    sizes = lib.Size(lib.tensor([2, 3])), x.shape + (lib.tensor(2),)  # noqa: RUF005
    return first, x.view(size, -1), sizes, (2 * x.shape).numel(), x.broadcast_to(2, 6)


@as_in_torch
def test_rare_keywords_are_understood(lib):
    x = counting(lib, 3)
    return (
        lib.pow(self=2, exponent=x),
        lib.where(x > 1, self=0.5, other=x),
        x.to(tensor=x.long()),
        lib.zeros(2, requires_grad=None),
        lib.linalg.vector_norm(input=x, ord=1),
        lib.finfo(float).eps,
        lib.iinfo(int).max,
    )


@as_in_torch
def test_functions_in_place_change_their_first_argument(lib):
    x, y = counting(lib, 4), counting(lib, 2, grad=True) * 2
    lib.index_put_(x, (lib.tensor([1]),), x.new_zeros(1))
    lib.as_strided_(x, (2,), (1,), 1)
    return x, lib.detach_(y) is y, y, counting(lib, 2).copy_(5)
