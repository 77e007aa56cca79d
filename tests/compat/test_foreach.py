import pytest
import torch
from twins import as_in_torch, assert_both_raise, counting

from refflow.compat.supplied import foreach

OURS = foreach.names()


def function(f, name):
    return getattr(torch, f"_foreach_{name}") if f is torch else OURS[f"_foreach_{name}"]


@pytest.mark.parametrize("tail", ["", "_"])
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("neg", lambda xs: []),
        ("add", lambda xs: [xs]),
        ("mul", lambda xs: [3]),
        ("div", lambda xs: [[2, 4]]),
        ("maximum", lambda xs: [2]),
        ("lerp", lambda xs: [[x * 3 for x in xs], 0.5]),
        ("addcmul", lambda xs: [xs, xs, [2, 3]]),
        ("addcdiv", lambda xs: [xs, xs, 0.5]),
    ],
)
@as_in_torch
def test_a_list_serves_each_tensor_and_a_number_all(f, name, more, tail):
    tensors = [counting(f, 3), counting(f, 2, 2)]
    results = function(f, name + tail)(tensors, *more([x.clone() for x in tensors]))
    return tensors if tail else (tensors, results)


def test_lists_must_be_of_one_length():
    assert_both_raise(lambda f: function(f, "add")([f.ones(1)], [f.ones(1)] * 2))
