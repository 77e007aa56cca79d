"""Random keys read, write and differentiate as in PyTorch."""

import numpy as np
import pytest
from hypothesis import given, seed, settings, strategies as st
from twins import assert_both_raise, assert_same, counting

SHAPE = (3, 3, 4, 3)
bounds = st.none() | st.integers(-5, 5)
# No list names a place twice: which of two writes wins is not defined.
lists = st.sampled_from([[0, 2], [-1, 1], [1], [], [[0], [2]], [True, False, True]])
items = st.one_of(
    st.integers(-3, 3),
    st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2])),
    st.sampled_from([None, ..., True, slice(None)]),
    st.tuples(st.sampled_from(["list", "array", "tensor"]), lists),
    st.sampled_from([("tensor", 1), ("tensor", True), ("tensor", np.eye(3, dtype=bool).tolist())]),
)
keys = st.lists(items, min_size=1, max_size=4).filter(lambda key: key.count(...) < 2)


def spelled(lib, key):
    def one(item):
        if not isinstance(item, tuple):
            return item
        form, values = item
        array = np.array(values, None if values else np.int64)
        return {"list": values, "array": array, "tensor": lib.tensor(array)}[form]

    return tuple(map(one, key))


@seed(1)
@settings(max_examples=500, deadline=None, database=None)
@given(key=keys, transposed=st.booleans())
def test_a_key_reads_and_writes_the_elements_that_it_does_in_torch(key, transposed):
    def code(lib):
        leaf = counting(lib, *SHAPE, grad=True)
        x = (leaf.transpose(0, 3) if transposed else leaf) * 1
        read = x[spelled(lib, key)]
        if not read.numel():
            return read
        facts = (
            read.clone(),
            read._base is x,
            [s for s, n in zip(read.stride(), read.shape, strict=True) if n > 1],
        )
        value = counting(lib, *read.shape[-1:], grad=True)
        total = (facts[0] * counting(lib, *read.shape)).sum()
        x[spelled(lib, key)] = value
        (total + (x * counting(lib, *SHAPE)).sum()).backward()
        return facts, x, leaf.grad, value.grad

    assert_same(code)


@pytest.mark.parametrize(
    "key",
    [
        3,
        -4,
        (0, 0, 0),
        [3],
        [0, -4],
        1.5,
        "a",
        slice(None, None, -1),
        slice(0.5),
        [True, False],
        ([0, 1], [0, 1, 2]),
    ],
)
def test_a_bad_key_raises_what_torch_raises(key):
    assert_both_raise(lambda lib: counting(lib, 3, 3)[key])
    assert_both_raise(lambda lib: counting(lib, 3, 3).__setitem__(key, 0))


@pytest.mark.parametrize("key", [0, [0, 1], (slice(None), [0])])
def test_a_value_must_broadcast_to_its_place(key):
    assert_both_raise(lambda lib: counting(lib, 3, 3).__setitem__(key, counting(lib, 2, 2)))


def test_a_write_to_an_empty_dim_is_out_of_bounds():
    assert_both_raise(lambda lib: lib.zeros(3, 0).__setitem__((..., [0, 1]), 1))
    assert_both_raise(lambda lib: lib.zeros(3, 0).scatter(1, lib.tensor([[0]]), 1))
