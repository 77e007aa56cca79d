"""NVIDIA's own cuBLAS and cuDNN take our calls, and give the reference's results. Needs a GPU."""

import pytest
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.kernels.test_products import flipped, with_gradients

import refflow
from refflow._cuda.kernels.linalg import cublas
from refflow._cuda.kernels.nn import cudnn
from refflow.nn import functional as F

pytestmark = [
    pytest.mark.filterwarnings("error:refflow is using its own kernels"),
    pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"]),
]


@pytest.fixture
def successes(gpu, monkeypatch):
    """Given a library, the names of its functions that will have succeeded."""

    def watch(library):
        if gpu.name.startswith("Stand-in") or library.functions is None:
            pytest.skip(f"needs a real GPU and {library.title}")
        names, call = [], library.call
        monkeypatch.setattr(library, "call", lambda *each: call(*each) or names.append(each[0]))
        return names

    return watch


def signs(*shape, dtype):
    """Sums of these stay small enough to be exact in 16 bits."""
    return whole(*shape, dtype=getattr(refflow, dtype), low=-1, high=2)


@pytest.mark.parametrize("left", [refflow.clone, flipped], ids=["plain", "transposed"])
def test_cublas_multiplies(successes, left, dtype):
    names = successes(cublas.library)
    operands = (signs(*shape, dtype=dtype) for shape in [(3, 128, 96), (3, 96, 160)])
    assert_as_reference(lambda a, b: left(a) @ b, *operands)
    first = len(names)  # these may have been only the check on first use
    operands = (signs(*shape, dtype=dtype) for shape in [(256, 128), (192, 128), (192,)])
    assert_as_reference(lambda x, weight, bias: F.linear(left(x), weight, bias), *operands)
    assert all(any("Gemm" in name for name in part) for part in (names[:first], names[first:]))


@pytest.mark.parametrize("channels_last", [False, True])
def test_cudnn_convolves_and_gives_both_gradients(successes, channels_last, dtype):
    names = successes(cudnn.library)
    operands = (signs(*shape, dtype=dtype) for shape in [(4, 32, 12, 12), (32, 32, 3, 3), (32,)])
    assert_as_reference(with_gradients(F.conv2d, channels_last, padding=1), *operands)
    directions = cudnn.FORWARD, cudnn.TO_INPUT, cudnn.TO_WEIGHT
    assert {f"cudnn{each.name}" for each in directions} <= set(names)
