"""NVIDIA's own libraries take our calls, and give the results of the reference. Needs a GPU."""

from collections import Counter

import pytest
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.kernels.test_products import flipped, with_gradients
from cuda_backend.libraries import calls

import refflow
from refflow._cuda.runtime import libraries
from refflow.nn import functional as F

pytestmark = pytest.mark.filterwarnings(
    "error:refflow has stopped", "error:refflow cannot use", "error:cu.* declined a call"
)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])


@pytest.fixture
def executed(gpu, request, monkeypatch):
    """How many plans each library has executed, the checks on first use aside."""
    if gpu.name.startswith("Stand-in"):
        pytest.skip("needs a real GPU")
    request.getfixturevalue("unloaded")
    counts, call, check = Counter(), libraries.Plan.__call__, libraries.Library.check_once

    def counted(plan, *tensors):
        call(plan, *tensors)
        counts[plan.library.title] += 1

    def uncounted(library, *arguments):
        before = counts[library.title]
        check(library, *arguments)
        counts[library.title] = before

    monkeypatch.setattr(libraries.Plan, "__call__", counted)
    monkeypatch.setattr(libraries.Library, "check_once", uncounted)
    return counts


def signs(*shape, dtype):
    """Sums of these stay small enough to be exact in 16 bits."""
    return whole(*shape, dtype=getattr(refflow, dtype), low=-1, high=2)


@every_dtype
@pytest.mark.parametrize("left", [refflow.clone, flipped], ids=["plain", "transposed"])
def test_cublas_multiplies(executed, left, dtype):
    operands = (signs(*shape, dtype=dtype) for shape in [(3, 128, 96), (3, 96, 160)])
    assert_as_reference(lambda a, b: left(a) @ b, *operands)
    operands = (signs(*shape, dtype=dtype) for shape in [(256, 128), (192, 128), (192,)])
    assert_as_reference(lambda x, weight, bias: F.linear(left(x), weight, bias), *operands)
    assert executed["cuBLAS"] == 2


@every_dtype
@pytest.mark.parametrize("channels_last", [False, True])
def test_cudnn_convolves_and_gives_both_gradients(executed, channels_last, dtype):
    operands = (signs(*shape, dtype=dtype) for shape in [(4, 32, 12, 12), (32, 32, 3, 3), (32,)])
    assert_as_reference(with_gradients(F.conv2d, channels_last, padding=1), *operands)
    assert executed["cuDNN"] == 3


def test_cudnn_attends_and_gives_the_gradients(executed):
    calls.assert_near_reference(calls.attention, *calls.heads(), roundings=4)
    assert executed["cuDNN"] == 2


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64], ids=str)
@pytest.mark.parametrize("name", calls.SOLVERS | calls.TRANSFORMS)
def test_cusolver_and_cufft_spare_the_round_trip(executed, name, dtype):
    function = (calls.SOLVERS | calls.TRANSFORMS)[name]
    calls.assert_near_reference(function, calls.well_posed(3, dtype=dtype))
