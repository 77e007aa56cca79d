"""Writes to existing tensors: `out=`, assignment, and giving a tensor another size or memory."""

import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("name", "args"),
    [("arange", (4.0,)), ("linspace", (0, 3, 4)), ("logspace", (0, 3, 4, 2)), ("range", (0, 3))],
)
@as_in_torch
def test_a_range_written_to_a_view_stays_inside_it(lib, name, args):
    table = lib.full((2, 4), -1.0)
    return getattr(lib, name)(*args, out=table[:, 2:]), table


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: lib.max(x, 0, out=(x.new_empty(()), lib.empty((), dtype=lib.uint8))),
        lambda lib, x: lib.argmax(x, out=lib.empty((), dtype=lib.int32)),
        lambda lib, x: lib.dot(x, x, out=lib.empty((), dtype=lib.float16)),
        lambda lib, x: lib.softmax(x, 0, out=lib.empty(300)),
        lambda lib, x: lib.gather(x, 0, lib.arange(300).flip(0), out=x),
        lambda lib, x: lib.cat([x[:150], x[:150]], out=x),
        lambda lib, x: lib.take(x, lib.tensor([2, 1]), out=x[:2]),
    ],
)
def test_an_out_of_the_wrong_dtype_or_over_an_input_is_refused(call):
    assert_both_raise(lambda lib: call(lib, counting(lib, 300)))


@as_in_torch
def test_bernoulli_writes_to_an_integer_out(lib):
    return lib.bernoulli(lib.tensor([0.0, 1.0]), out=lib.empty(2, dtype=lib.uint8))


@as_in_torch
def test_a_part_of_a_tensor_can_be_assigned_to_a_slice_that_holds_it(lib):
    x, y, z = (counting(lib, 3, 3) for _ in range(3))
    x[1] = x[1, 0]
    x[0, :2] = x[0, 1]
    y[:] = y[1]
    return x, y, z.fill_(z[1, 1])


@pytest.mark.parametrize("how", ["resize_", "out", "set_"])
@as_in_torch
def test_views_stay_attached_when_a_storage_grows(lib, how):
    x = counting(lib, 10)
    view = x[5:]
    if how == "out":
        lib.mul(counting(lib, 1000), 3, out=x)
    elif how == "set_":
        x.set_(x.untyped_storage(), 0, (1000,), (1,))
    else:
        x.resize_(1000)
    kept = view.clone()
    x.fill_(2)
    return kept, view, view.untyped_storage().nbytes()


def test_a_tensor_that_numpy_shares_cannot_grow_and_stays_as_it_was():
    x = refflow.ones(2)
    array = x.numpy()
    with pytest.raises(RuntimeError, match="NumPy"):
        x.resize_(1000)
    x.add_(1)
    assert x.shape == (2,) and array.tolist() == [2, 2]


@as_in_torch
def test_setting_data_keeps_the_version_counter(lib):
    x = lib.ones(2)
    view = x[:]
    x.data = lib.zeros(3)
    x.add_(1)
    return view._version, x._version


@as_in_torch
def test_a_scatter_writes_to_a_tensor_without_dimensions(lib):
    return lib.tensor(1.0).scatter_(0, lib.tensor(0), lib.tensor(5.0))
