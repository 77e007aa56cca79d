import math

import numpy as np
import pytest
from twins import assert_same, counting

import refflow

ONE = np.ones(2)
PAIRS = {
    "within float32's tolerance": lambda t: (t.ones(2), t.ones(2) + 1e-6, {}),
    "beyond float64's": lambda t: (t.ones(2).double(), t.ones(2).double() + 1e-6, {}),
    "bfloat16": lambda t: (t.ones(1).bfloat16(), t.full((1,), 1.01).bfloat16(), {}),
    "integers": lambda t: (t.tensor([2**60]), t.tensor([2**60 + 1]), {}),
    "given tolerances": lambda t: (t.tensor([1]), t.tensor([2]), {"rtol": 0.5, "atol": 0}),
    "one tolerance": lambda t: (t.ones(1), t.ones(1), {"rtol": 0.5}),
    "NaN": lambda t: (t.tensor(math.nan), t.tensor(math.nan), {}),
    "equal NaN": lambda t: (t.tensor(math.nan), t.tensor(math.nan), {"equal_nan": True}),
    "shapes": lambda t: (t.ones(1), t.ones(()), {}),
    "dtypes": lambda t: (t.ones(1), t.ones(1).double(), {}),
    "dtypes unchecked": lambda t: (t.ones(1), t.ones(1).long(), {"check_dtype": False}),
    "strides": lambda t: (t.ones(2, 2), t.ones(2, 2).t(), {"check_stride": True}),
    "bools": lambda t: (t.tensor([True]), t.tensor([False]), {}),
    "complex": lambda t: (t.tensor(1j).conj(), t.tensor(-1j), {}),
    "with gradients": lambda t: (counting(t, 2, grad=True), counting(t, 2), {}),
    "containers": lambda t: ({"a": [ONE, 1.0, None]}, {"a": (ONE, 1.0 + 1e-9, None)}, {}),
    "lengths": lambda t: ([1], [1, 2], {}),
    "keys": lambda t: ({"a": 1}, {"b": 1}, {}),
    "a tensor and an array": lambda t: (t.ones(2).double(), ONE, {}),
    "strings": lambda t: ("a", "a", {}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_assert_close_accepts_and_refuses_what_torch_does(name):
    def code(lib):
        actual, expected, options = PAIRS[name](lib)
        return [lib.testing.assert_close(actual, expected, **options)]

    assert_same(code)


def test_the_message_says_where_and_by_how_much():
    actual, expected = [refflow.tensor([1.0, 2.0, 9.0])], [refflow.tensor([1.0, 3.0, 4.0])]
    with pytest.raises(AssertionError, match=r"(?s)^Oh: .*2 / 3.*5.0 at index \(2,\).*item \[0\]"):
        refflow.testing.assert_close(actual, expected, msg=lambda text: f"Oh: {text}")
