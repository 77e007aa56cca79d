"""NVIDIA's libraries, played by mocks.py. That checks only our own reading of their interfaces."""

from types import SimpleNamespace

import pytest
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.kernels.test_products import CONVOLUTIONS, flipped, shifted, with_gradients
from cuda_backend.libraries import calls, mocks

import refflow
from refflow import linalg
from refflow.nn import functional as F

pytestmark = pytest.mark.filterwarnings(
    "error:refflow (has stopped|cannot use)", "error:cu.* declined a call"
)


@pytest.fixture
def mock(unloaded):
    kinds = mocks.CublasLt, mocks.Cudnn, mocks.CusolverDn, mocks.Cufft
    for module, kind in zip(unloaded.values(), kinds, strict=True):
        module.library.api, module.library.version = kind(), 91300
    return SimpleNamespace(**{name: module.library.api for name, module in unloaded.items()})


def multiply():
    assert_as_reference(refflow.matmul, whole(9, 10, high=5000), whole(10, 11))


def convolve():
    assert_as_reference(F.conv2d, whole(1, 3, 6, 5, high=5000), whole(4, 3, 2, 3))


both = pytest.mark.parametrize(("work", "name"), [(multiply, "cublas"), (convolve, "cudnn")])


@pytest.mark.parametrize("left", [refflow.clone, flipped, lambda x: x[..., 1:, :]])
@pytest.mark.parametrize("right", [refflow.clone, flipped, lambda x: x[..., 2:]])
def test_cublas_gets_its_transposes_and_leading_dimensions(mock, left, right):
    assert_as_reference(lambda a, b: left(a) @ right(b), whole(3, 9, 10), whole(3, 10, 11))
    assert mock.cublas.calls == 2  # the check, and the product


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16, refflow.float64], ids=str)
def test_cublas_adds_a_bias(mock, dtype, device):
    operands = (whole(*shape, dtype=dtype) for shape in [(2, 9, 10), (11, 10), (11,)])
    assert_as_reference(F.linear, *operands, device=device)
    assert mock.cublas.calls == 2


def test_an_operand_with_strides_that_cublas_cannot_take_is_copied(mock):
    assert_as_reference(lambda a, b: a[::2, ::2] @ b, whole(18, 20), whole(10, 11))
    heads = whole(2, 9, 3, 10), whole(2, 11, 3, 10)
    assert_as_reference(lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1), *heads)
    assert mock.cublas.calls == 4


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["groups", "3d"])
def test_cudnn_convolves_and_gives_both_gradients(mock, name, channels_last):
    function, image, filters, options = CONVOLUTIONS[name]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(function, channels_last, **options), *operands)
    assert mock.cudnn.calls == 6


def test_cudnn_takes_one_dim_as_two(mock):
    function, image, filters, options = CONVOLUTIONS["dilated"]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(function, **options), *operands)
    assert mock.cudnn.calls == 6


def test_misaligned_operands_stay_with_our_kernel(mock):
    assert_as_reference(lambda x, w: F.conv2d(shifted(x), w), whole(1, 3, 6, 5), whole(4, 3, 2, 3))
    assert mock.cudnn.calls == 1  # only the check


def test_a_bias_that_cudnn_cannot_fuse_is_added_afterwards(mock):
    mock.cudnn.fuses = False
    function, image, filters, options = CONVOLUTIONS["groups"]
    operands = whole(*image), whole(*filters), whole(filters[0])
    assert_as_reference(with_gradients(function, True, **options), *operands)
    assert mock.cudnn.calls == 6


def test_cudnn_attends_and_gives_the_gradients(mock):
    calls.assert_near_reference(calls.attention, *calls.heads(), roundings=1)
    assert mock.cudnn.calls == 4


@pytest.mark.parametrize("name", calls.SOLVERS)
def test_cusolver_spares_the_round_trip(mock, name):
    calls.assert_near_reference(calls.SOLVERS[name], calls.well_posed(2))


@pytest.mark.parametrize("name", calls.TRANSFORMS)
def test_cufft_spares_the_round_trip(mock, name):
    calls.assert_near_reference(calls.TRANSFORMS[name], calls.well_posed(3))


@pytest.mark.filterwarnings("ignore:the primitive")
def test_the_reference_takes_a_matrix_that_cusolver_reports(mock):
    refflow.cuda.set_strict(False)
    with pytest.raises(linalg.LinAlgError, match="leading minor of order 1"):
        linalg.cholesky(-calls.well_posed().cuda())
    assert mock.cusolver.calls == 3  # Two matrices for the check, and that one.


@both
def test_a_library_is_checked_once_and_keeps_its_handle(mock, work, name):
    work(), work()
    assert (getattr(mock, name).calls, getattr(mock, name).handles) == (3, 1)


@both
@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("is_coarse", True, "stopped using .* wrong float32"),
        ("error", RuntimeError("EXECUTION_FAILED"), "stopped using .* EXECUTION_FAILED"),
        ("error", RuntimeError("NOT_SUPPORTED_ARCH_MISMATCH"), "declined .* ARCH|_ARCH"),
    ],
)
def test_a_library_steps_aside_with_one_warning(mock, work, name, fault, value, message):
    setattr(getattr(mock, name), fault, value)
    with pytest.warns(Warning, match=message) as warned:
        work(), work()
    assert (len(warned), getattr(mock, name).calls) == (1, 1)


@both
def test_a_library_that_was_short_of_memory_is_tried_again(mock, work, name):
    getattr(mock, name).error = RuntimeError("ALLOC_FAILED")
    work()
    getattr(mock, name).error = None
    work()
    assert getattr(mock, name).calls == 3


@both
def test_a_missing_library_is_named_once(unloaded, work, name):
    unloaded[name].library.module = "absent_binding"
    with pytest.warns(UserWarning, match=r"absent_binding is not installed.*\[cuda\]") as warned:
        work(), work()
    assert len(warned) == 1
    assert unloaded[name].library.describe().startswith("unused: absent_binding")


@both
def test_the_environment_switches_a_library_off(mock, work, name, monkeypatch):
    monkeypatch.setenv(f"REFFLOW_{name.upper()}", "0")
    work()
    assert getattr(mock, name).handles == 0


def test_the_cudnn_flag_acts_on_calls_that_are_already_memoised(mock):
    assert refflow.backends.cudnn.version() == 91300
    convolve()
    with refflow.backends.cudnn.flags(enabled=False):
        convolve()
    assert mock.cudnn.calls == 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tf32_is_used_only_while_the_program_allows_it(mock, monkeypatch, is_compiled):
    x, one = refflow.full((4, 1, 4, 4), 4097.0).cuda(), refflow.ones(4, 1, 1, 1).cuda()

    def products(x):
        return F.linear(x.view(-1, 1), one.view(4, 1)), F.conv2d(x, one)

    function = refflow.compile(products) if is_compiled else products

    def results():
        return [[y.max().item() for y in function(x)] for _ in range(3)][-1]

    assert results() == [4097, 4097]
    with monkeypatch.context() as patch:
        patch.setattr(refflow.backends.cuda.matmul, "allow_tf32", True)
        assert (refflow.get_float32_matmul_precision(), results()) == ("high", [4096, 4097])
    with refflow.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert results() == [4097, 4096]
    assert results() == [4097, 4097]


@both
def test_a_library_follows_the_current_stream(mock, work, name):
    work()
    with refflow.cuda.stream(stream := refflow.cuda.Stream()):
        work()
    assert getattr(mock, name).stream == stream.cuda_stream
