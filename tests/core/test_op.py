"""The forms that `@op` derives."""

import math
import threading

import numpy as np
import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


@as_in_torch
def test_an_op_has_every_spelling(lib):
    x = counting(lib, 2, 3)
    numpy_style = lib.sum(x, axis=np.int64(1), keepdims=True), lib.add(x1=x, x2=x)
    return (
        numpy_style,
        x.sum(dim=[0]),
        lib.zeros(size=(2,)),
        x.reshape(shape=(6,)),
        2 - x,
        x.clip(2),
    )


def test_an_error_names_the_outermost_op_the_argument_and_the_value():
    x = refflow.ones(2, 5)
    with pytest.raises(IndexError) as caught:
        x.sum(3)
    assert str(caught.value) == "sum(): dim 3 is out of range for shape (2, 5); expected -2 to 1"
    with pytest.raises(TypeError, match=r"^sum\(\): keepdim must be a bool, not str 'yes'"):
        x.sum(0, "yes")
    with pytest.raises(IndexError, match=r"^cross_entropy\(\): index 7 "):
        refflow.nn.functional.cross_entropy(x, refflow.tensor([0, 7]))


@as_in_torch
def test_arguments_that_python_finds_equal_promote_differently(lib):
    flags, x = counting(lib, 3) > 1, counting(lib, 2, 2)
    signs = [(1 / (x * zero))[0, 0] for zero in (0.0, -0.0, np.float32(0), np.float32(-0.0))]
    return [flags * one for one in (1, 1.0, True)], signs, x[1], x[True], x[[0, 1]], x[(0, 1)]


def test_an_earlier_call_does_not_excuse_a_wrong_type():
    x = refflow.ones(4)
    x.view(2, 2)
    with pytest.raises(TypeError):
        x.view(2.0, 2)


@as_in_torch
def test_no_call_remembers_values_or_offsets(lib):
    x, index, array = counting(lib, 6), lib.tensor(1), np.array([0, 1])
    seen = []
    for step in range(3):
        seen += [x[index], x[array], x.narrow(0, index, 1), x[step:][:3].as_strided((2,), (2,))]
        seen += [lib.full((), 2.0).add_(step), (x > step).nonzero()]
        index += 1
        array += 1
    return seen


def test_threads_run_side_by_side():
    def work(seed):
        totals[seed] = [(refflow.ones(seed + 1) * n + 1).sum().item() for n in range(150)]

    totals = {}
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {seed: [(seed + 1) * (n + 1) for n in range(150)] for seed in range(4)}


@as_in_torch
def test_out_is_filled_cast_resized_and_returned(lib):
    x = counting(lib, 2, 3, dtype="float32")
    exact, wider, empty, base = (
        lib.zeros(2, 3),
        lib.zeros(2, 3).double(),
        lib.empty(0),
        lib.zeros(3, 2),
    )
    returned = [lib.add(x, 1, out=out) is out for out in (exact, wider, empty, base.t())]
    pair = lib.empty(0), lib.empty(0, dtype=lib.int64)
    lib.max(x, 1, out=pair)
    square = counting(lib, 2, 2)
    lib.cumsum(square, 0, out=square)
    return returned, exact, wider, empty, base, pair, square, exact._version


@as_in_torch
def test_out_gives_its_dtype_to_an_op_that_takes_one(lib):
    lib.manual_seed(0)
    return (
        lib.zeros(2, out=lib.empty(0, dtype=lib.int64)),
        lib.rand(2, out=lib.empty(2, dtype=lib.float64)),
        lib.sum(lib.full((300,), 1000.0).half(), 0, out=lib.empty(())),
        lib.linalg.vector_norm(lib.tensor([3j, 4]), out=lib.empty(())),
    )


@as_in_torch
def test_in_place_forms_read_their_operands_before_writing(lib):
    x, y = counting(lib, 2, 3), counting(lib, 4)
    x.index_fill_(1, lib.tensor([0]), 7)  # its body writes in place itself
    return x.mul_(x).cumsum_(1).addcmul_(x, x), y.float().add_(y), y.gt_(2), x.t_().unsqueeze_(0)


@pytest.mark.parametrize("backend", ["reference", "fast"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.floor_divide_(refflow.tensor([1, 2, 0, 4])),
        lambda x: x.remainder_(refflow.tensor([1, 2, 0, 4])),
        lambda x: x.add_(0.5),
        lambda x: x.add_(refflow.ones(2, 4, dtype=refflow.int64)),
        lambda x: x.__setitem__([0, 9], 0),
        lambda x: x.scatter_(0, refflow.tensor([0, 9]), 0),
        lambda x: x.index_add_(0, refflow.tensor([0, -1]), x[:2].clone()),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(4).add_(x.clone()),
        lambda x: refflow.max(x.view(1, 4), 0, out=(x, refflow.empty(4, dtype=refflow.bool))),
    ],
)
def test_a_failed_write_leaves_its_tensor_as_it_was(backend, write):
    x = refflow.tensor([5, 6, 7, 8])
    with refflow.set_backend(backend), pytest.raises((RuntimeError, IndexError)):
        write(x)
    assert (x.tolist(), x._version) == ([5, 6, 7, 8], 0)


@pytest.mark.parametrize(
    "code",
    [
        lambda lib: lib.exp(3),
        lambda lib: lib.exp(),
        lambda lib: lib.ones(2).sum(0, True, 1),
        lambda lib: lib.ones(2).sum(dims=0),
        lambda lib: lib.ones(2).sum(0, dim=0),
        lambda lib: lib.cat(lib.ones(2, 2)),
        lambda lib: lib.add(lib.ones(2), 1, out=[]),
        lambda lib: lib.add(lib.ones(2), 1, out=lib.ones(2).long()),
        lambda lib: lib.add(lib.ones(2, requires_grad=True), 1, out=lib.ones(2)),
        lambda lib: lib.ones(2).half().fill_(1e10),
        lambda lib: lib.ones(2).long().fill_(math.nan),
    ],
)
def test_bad_arguments_raise_what_torch_raises(code):
    assert_both_raise(code)
