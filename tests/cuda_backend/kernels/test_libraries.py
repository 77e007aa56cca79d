"""cuBLAS and cuDNN, played by mock_libraries.c. That checks only our own reading of their APIs."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda import pathfinder
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.kernels.test_products import CONVOLUTIONS, flipped, shifted, with_gradients

import refflow
from refflow._cuda import backend
from refflow._cuda.kernels.linalg import cublas
from refflow._cuda.kernels.nn import cudnn
from refflow._cuda.runtime import libraries
from refflow.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error:refflow is using its own kernels")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the mock needs a C compiler")
    path = tmp_path_factory.mktemp("libraries") / "mock.so"
    source = Path(__file__).with_name("mock_libraries.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-ldl", "-o", path], check=True)
    return str(path)


@pytest.fixture
def mock(gpu, built, monkeypatch):
    """The mock's variables by name, with both libraries not yet loaded."""
    found = SimpleNamespace(abs_path=built)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: found)
    monkeypatch.setattr(libraries, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(cublas, "library", cublas.Cublas())
    monkeypatch.setattr(cudnn, "library", cudnn.Cudnn())
    names = "status", "uses_tf32", "calls", "handles"
    variables = {name: ctypes.c_int.in_dll(ctypes.CDLL(built), f"mock_{name}") for name in names}
    variables["stream"] = ctypes.c_size_t.in_dll(ctypes.CDLL(built), "mock_stream")
    for variable in variables.values():
        variable.value = 0
    backend.memo.clear()  # A kernel keeps the library that it was made with.
    yield SimpleNamespace(**variables)
    backend.memo.clear()


def multiply():
    assert_as_reference(refflow.matmul, whole(9, 10, high=5000), whole(10, 11))


def convolve():
    assert_as_reference(F.conv2d, whole(1, 3, 6, 5, high=5000), whole(4, 3, 2, 3))


both = pytest.mark.parametrize("work", [multiply, convolve])


@pytest.mark.parametrize("left", [refflow.clone, flipped, lambda x: x[..., 1:, :]])
@pytest.mark.parametrize("right", [refflow.clone, flipped, lambda x: x[..., 2:]])
def test_cublas_gets_its_transposes_and_leading_dimensions(mock, left, right):
    assert_as_reference(lambda a, b: left(a) @ right(b), whole(3, 9, 10), whole(3, 10, 11))
    assert mock.calls.value == 2  # the check, and the product


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16, refflow.float64], ids=str)
def test_cublas_adds_a_bias(mock, dtype, device):
    operands = (whole(*shape, dtype=dtype) for shape in [(2, 9, 10), (11, 10), (11,)])
    assert_as_reference(F.linear, *operands, device=device)
    assert mock.calls.value == 2


def test_strides_that_cublas_cannot_take_stay_with_our_kernel(mock):
    assert_as_reference(lambda a, b: a[::2, ::2] @ b, whole(18, 20), whole(10, 11))
    assert mock.calls.value == 0


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["groups", "3d"])
def test_cudnn_convolves_and_gives_both_gradients(mock, name, channels_last):
    function, image, filters, options = CONVOLUTIONS[name]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(function, channels_last, **options), *operands)
    assert mock.calls.value == 6


def test_cudnn_takes_one_dim_as_two(mock):
    function, image, filters, options = CONVOLUTIONS["dilated"]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(function, **options), *operands)
    assert mock.calls.value == 6


def test_misaligned_operands_stay_with_our_kernel(mock):
    assert_as_reference(lambda x, w: F.conv2d(shifted(x), w), whole(1, 3, 6, 5), whole(4, 3, 2, 3))
    assert mock.calls.value == 1  # only the check


@both
def test_a_library_is_checked_once_and_keeps_its_handle(mock, work):
    work(), work()
    assert (mock.calls.value, mock.handles.value) == (3, 1)


@both
@pytest.mark.parametrize(
    ("fault", "cause"), [("uses_tf32", "wrong float32"), ("status", "status 1")]
)
def test_a_library_at_fault_steps_aside_with_one_warning(mock, work, fault, cause):
    getattr(mock, fault).value = 1
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        work(), work()
    assert (len(warned), mock.calls.value) == (1, 1)


@pytest.mark.parametrize(("work", "status"), [(multiply, 15), (convolve, 3000)])
def test_an_unsupported_call_falls_to_our_kernel_in_silence(mock, work, status):
    mock.status.value = status
    work(), work()
    assert mock.calls.value == 1


@pytest.mark.parametrize(("work", "name"), [(multiply, "CUBLAS"), (convolve, "CUDNN")])
def test_the_environment_switches_a_library_off(mock, work, name, monkeypatch):
    monkeypatch.setenv(f"REFFLOW_{name}", "0")
    work()
    assert mock.handles.value == 0


def test_the_cudnn_flag_acts_on_calls_that_are_already_memoised(mock):
    assert refflow.backends.cudnn.version() == 91300
    convolve()
    with refflow.backends.cudnn.flags(enabled=False):
        convolve()
    assert mock.calls.value == 2


@both
def test_a_library_follows_the_current_stream(mock, work):
    work()
    with refflow.cuda.stream(stream := refflow.cuda.Stream()):
        work()
    assert mock.stream.value == stream.cuda_stream
