"""DLPack and the CUDA array interface for memory on the GPU."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import refflow
from refflow import cuda

pytestmark = pytest.mark.usefixtures("caching")


def through_interface(x):
    foreign = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__, owner=x)
    return refflow.as_tensor(foreign)


@pytest.mark.parametrize("share", [refflow.from_dlpack, through_interface])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16])
def test_each_side_sees_what_the_other_writes(share, dtype):
    x = refflow.tensor([[1, 2, 3], [4, 5, 6]], dtype=dtype, device="cuda")
    view = x[:, 1:].t()
    y = share(view)
    assert (y.device, y.dtype, y.stride()) == (x.device, dtype, (1, 3))
    assert y.data_ptr() == view.data_ptr()
    for expected in (4, 8):
        y.add_(y)
        assert x[0, 1].item() == expected
    x.uniform_(7, 7)  # which the host draws
    assert y.tolist() == [[7, 7], [7, 7]]


def test_memory_lives_as_long_as_its_borrower():
    before = cuda.memory_allocated()
    y = refflow.from_dlpack(refflow.empty(1024, device="cuda"))
    gc.collect()
    assert cuda.memory_allocated() == before + 4096
    del y
    assert cuda.memory_allocated() == before


def test_takers_stream_waits_for_the_values():
    side, x = cuda.Stream(), refflow.ones(3, device="cuda")
    capsule = x.__dlpack__(stream=side.cuda_stream)
    foreign = SimpleNamespace(__cuda_array_interface__=(y := x + x).__cuda_array_interface__)
    with side:
        assert refflow.from_dlpack(capsule).tolist() == [1] * 3
        assert refflow.asarray(foreign).tolist() == y.tolist() == [2] * 3


def test_cpu_tensor_is_shared_on_the_host_under_the_cuda_backend(cuda_backend):
    x = refflow.ones(3) + 1
    array = np.from_dlpack(x)
    x += 1
    assert array.tolist() == [3] * 3 and not hasattr(x, "__cuda_array_interface__")


def test_host_can_ask_for_a_copy():
    x = refflow.ones(2, device="cuda")
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 1]
    with pytest.raises(ValueError, match="without a copy"):
        np.from_dlpack(x, device="cpu", copy=False)
