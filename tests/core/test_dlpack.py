"""DLPack on the host, with NumPy and PyTorch at the other end."""

import weakref

import numpy as np
import pytest
import torch

import refflow
from refflow.utils.dlpack import from_dlpack, to_dlpack

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", DTYPES.split())
@pytest.mark.parametrize(("giver", "taker"), [(refflow, torch), (torch, refflow)])
@pytest.mark.parametrize("as_capsule", [False, True])
def test_memory_is_shared_with_its_dtype_and_strides(giver, taker, dtype, as_capsule):
    x = giver.arange(12).to(getattr(giver, dtype)).view(3, 4)[1:, ::2].t()
    y = taker.from_dlpack(giver.to_dlpack(x) if as_capsule else x)
    assert (y.dtype, y.stride(), y.data_ptr()) == (getattr(taker, dtype), (2, 4), x.data_ptr())
    y[0, 1] = 0
    assert x.tolist() == y.tolist() and not x[0, 1]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1)])
def test_odd_shapes_go_both_ways(shape):
    assert from_dlpack(torch.from_dlpack(refflow.ones(shape))).shape == shape
    assert np.from_dlpack(refflow.ones(shape).expand(2, *shape)).shape == (2, *shape)


def test_owner_lives_exactly_as_long_as_the_tensor():
    array = np.ones(3)
    owner, view = weakref.ref(array), from_dlpack(array)[1:]
    del array
    assert owner() is not None
    del view
    assert owner() is None


def test_capsule_that_nobody_takes_lets_go():
    x = refflow.ones(2)
    capsule = to_dlpack(x)
    assert x._storage.loans == 1
    del capsule
    assert x._storage.loans == 0


def test_capsule_can_be_taken_once():
    from_dlpack(capsule := to_dlpack(refflow.ones(2)))
    with pytest.raises(RuntimeError, match="already been consumed"):
        from_dlpack(capsule)


def test_read_only_memory_stays_so():
    x = from_dlpack(np.frombuffer(bytes(8), np.float32))
    with pytest.raises(RuntimeError, match="read-only"):
        x.add_(1)
    assert not np.from_dlpack(x).flags.writeable


def test_negative_strides_need_a_copy():
    array = np.arange(6).reshape(2, 3)[:, ::-1]
    with pytest.raises(BufferError, match="negative"):
        from_dlpack(array)
    assert from_dlpack(array, copy=True).tolist() == array.tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.ones(1, requires_grad=True).__dlpack__(),
        lambda f: f.ones(1, dtype=f.complex64).conj().__dlpack__(),
        lambda f: f.ones(1).__dlpack__(stream="default"),
        lambda f: f.ones(1, device="meta").__dlpack_device__(),
        lambda f: f.from_dlpack([1, 2]),
        lambda f: f.ones(1).__cuda_array_interface__,
    ],
)
def test_refusals_have_pytorchs_classes(call):
    with pytest.raises(Exception) as theirs:
        call(torch)
    with pytest.raises(theirs.type):
        call(refflow)
