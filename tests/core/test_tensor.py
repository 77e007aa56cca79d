import copy
import gc
import pickle

import numpy as np
import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


@as_in_torch
def test_numpy_arrays_and_tensors_share_memory_both_ways(lib):
    array = np.arange(24.0).reshape(4, 6)
    x = lib.from_numpy(array[1:, ::2].T)
    x.mul_(2)
    array[-1] = -1
    y = counting(lib, 3, 4)
    seen = y[:, 1].numpy()
    seen[0] = 100
    y.add_(1)
    return x, x.stride(), array, y, seen


def test_an_array_keeps_the_memory_of_its_tensor_alive():
    array = refflow.full((1000,), 7.0).numpy()[5:]
    gc.collect()
    others = [refflow.zeros(1000) for _ in range(8)]
    assert (array == 7).all() and len(others) == 8


def test_a_read_only_array_is_never_written():
    array = np.frombuffer(bytes(16), np.float32)
    x = refflow.from_numpy(array)
    with pytest.raises(RuntimeError, match="read-only"):
        x[1:].add_(1)
    assert (x + 1).tolist() == [1] * 4 and not array.any()


def test_an_array_that_cannot_be_shared_can_still_be_copied():
    unaligned = np.frombuffer(bytes(9), np.float32, offset=1)
    for array in (unaligned, np.zeros(2, ">f4"), np.zeros(2, "f4")[::-1]):
        with pytest.raises(ValueError, match="copy the array"):
            refflow.from_numpy(array)
        assert refflow.as_tensor(array).tolist() == [0, 0]


@as_in_torch
def test_views_share_a_version_counter_and_data_has_its_own(lib):
    x = counting(lib, 2, 3)
    row, detached, data = x[0], x.detach(), x.data
    row.add_(1)
    x[1] = 0
    x[x > 3] = 5
    data.mul_(2)
    return [each._version for each in (x, row, detached, data, x.clone())], x


def test_a_storage_counts_every_write():
    x = refflow.zeros(3)
    x.add_(1)
    x.data.add_(1)
    assert (x._version, x._storage.writes) == (1, 2)
    array = x.numpy()
    assert x._storage.loans == 1
    del array
    assert (x._storage.loans, x._storage.writes) == (0, 3)


@pytest.mark.parametrize(
    "data",
    [
        3,
        2.5,
        True,
        1j,
        [],
        [[], []],
        [1, 2.5],
        [[True], [2]],
        range(3),
        (1, 2**62 + 1),
        [np.float32(1), 2.0],
        [np.int32(1), 2],
        [np.ones(2), np.zeros(2)],
        np.float64(1.5),
        np.arange(6, dtype=np.uint8).reshape(2, 3).T,
    ],
)
@as_in_torch
def test_data_gives_the_dtype_and_shape(lib, data):
    return lib.tensor(data), lib.tensor(data, dtype=lib.complex128), lib.tensor(data).tolist()


@as_in_torch
def test_the_class_makes_tensors_of_the_default_dtype(lib):
    return lib.Tensor(), lib.Tensor([1, 2]), lib.Tensor(2, 3).shape, lib.Tensor(np.ones(2))


@as_in_torch
def test_tensors_work_as_python_values(lib):
    x = counting(lib, 3)
    numbers = int(x[1]), float(x[2]), bool(x[0]), "abc"[x[0].long()], len(x), list(x)
    return numbers, 2 in x, None in [x], x == "a", np.float32(2) * x, x + np.ones(3), {x: 1}[x]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_sharing_subclasses_and_attributes(duplicate):
    base = counting(refflow, 2, 3, dtype="bfloat16")
    weight = refflow.nn.Parameter(base.t())
    weight.note = "kept"
    new_base, new_weight = duplicate([base, weight])
    new_base.add_(1)
    assert type(new_weight) is refflow.nn.Parameter and new_weight.requires_grad
    assert (new_weight.note, new_weight.stride()) == ("kept", (1, 3))
    assert new_weight.equal(base.t() + 1)


@as_in_torch
def test_the_conjugate_bit_is_honoured_by_reads_and_writes(lib):
    z = lib.tensor([1 + 2j, 3 - 4j])
    lazy = z.conj()
    flags = lazy.is_conj(), lazy.imag.is_neg(), lazy.conj().is_conj()
    lazy[0] = 5 + 6j
    lazy.imag[1:].add_(1)
    return flags, z, lazy * 1, lazy.imag * 1, lazy.tolist()


@as_in_torch
def test_meta_tensors_have_layouts_and_no_memory(lib):
    x = lib.empty(10**6, 3, 500, 500, device="meta", requires_grad=True)
    y = lib.nn.functional.conv2d(x, lib.ones(8, 3, 3, 3, device="meta")).relu().sum((2, 3))
    y.t()[1:].sum().backward()
    return y, y.t().stride(), x.grad, (y + lib.tensor(1)).device, lib.ones(2).to("meta")


@as_in_torch
def test_a_device_block_places_new_tensors(lib):
    before = lib.ones(2)
    with lib.device("meta"):
        inside = lib.ones(2), lib.nn.Linear(2, 2).weight, lib.tensor([1]), before[[0]] + 1
    return inside, lib.ones(2), lib.get_default_device()


@pytest.mark.parametrize(
    "code",
    [
        lambda lib: lib.empty(10**14),
        lambda lib: lib.zeros(10**6, 10**6, 10**6, 10**6),
        lambda lib: lib.ones(1).expand(10**13) + 1,
        lambda lib: lib.empty(-1),
        lambda lib: lib.zeros(2.5),
        lambda lib: lib.ones(4).as_strided((5,), (1,)),
        lambda lib: lib.ones(4).as_strided((2,), (1,), 3),
        lambda lib: lib.ones(4).as_strided((2,), (-1,), 3),
        lambda lib: lib.ones(4).as_strided((2,), (1,), -1),
        lambda lib: lib.ones(4).as_strided((2**40, 2**40), (2**40, 1)),
        lambda lib: lib.tensor([[1], [1, 2]]),
        lambda lib: lib.tensor([2**63]),
        lambda lib: lib.tensor([1000], dtype=lib.int8),
        lambda lib: lib.tensor("a"),
        lambda lib: lib.tensor(None),
        lambda lib: lib.ones(2) + 2**70,
        lambda lib: lib.ones(2) + "a",
        lambda lib: lib.ones(2).item(),
        lambda lib: bool(lib.ones(2)),
        lambda lib: len(lib.ones(())),
        lambda lib: lib.ones(2, requires_grad=True).numpy(),
        lambda lib: lib.ones(2, dtype=lib.bfloat16).numpy(),
        lambda lib: lib.ones(2, dtype=lib.int64, requires_grad=True),
        lambda lib: lib.ones(2, device="meta").cpu(),
        lambda lib: lib.ones(2, device="meta") + lib.ones(2),
        lambda lib: lib.ones(1, device="meta").item(),
        lambda lib: lib.device("gpu"),
    ],
)
def test_bad_input_raises_what_torch_raises(code):
    assert_both_raise(code)
