"""NVIDIA's real bindings and libraries, as far as they go without a GPU.

They take gigabytes, so `make test` skips these tests, and `make test-all` installs them.
"""

import ctypes
import inspect
import re
from pathlib import Path

import pytest
from cuda_backend.exact import assert_as_reference, whole
from cuda_backend.libraries import calls, mocks

import refflow
from refflow._cuda.kernels.linalg import cublas
from refflow._cuda.kernels.nn import cudnn, cudnn_attention
from refflow.core.tensor.metadata import dense
from refflow.distributed import nccl
from refflow.nn import functional as F
from refflow.ops.rules.windows import Window

pytest.importorskip("nvmath", reason="needs the libraries of the `cuda` extra")

MOCKS = {"cublas": mocks.CublasLt, "cusolver": mocks.CusolverDn, "cufft": mocks.Cufft}


def parameters_of(function):
    """A binding's signature is the first line of its docstring, with C types."""
    return re.findall(r"(\w+)[,)]", function.__doc__.partition("->")[0].splitlines()[0])


def test_every_library_loads_and_gives_its_version(unloaded):
    for library in (*(each.library for each in unloaded.values()), nccl._Nccl()):
        assert re.fullmatch(r"version \d{5,}", library.describe())


@pytest.mark.parametrize("name", MOCKS)
def test_a_mock_has_the_signatures_of_its_binding(unloaded, name):
    real = unloaded[name].library.api
    for title, method in vars(MOCKS[name]).items():
        if inspect.isfunction(method) and title[0].islower() and title != "calls_for_sizes":
            theirs, code = parameters_of(getattr(real, title)), method.__code__
            ours = list(code.co_varnames[1 : code.co_argcount])
            if title != method.__name__:  # One method stands for several.
                assert len(ours) == len(theirs), title
            else:  # The rest is two workspaces, their sizes, and `info`.
                assert ours == (theirs[:-5] if "rest" in code.co_varnames else theirs), title


def test_cusolver_is_asked_for_its_workspaces_with_the_right_number_of_arguments(
    unloaded, monkeypatch
):
    monkeypatch.setenv("REFFLOW_CUBLAS", "0")
    library = unloaded["cusolver"].library
    real, library.api = library.api, mocks.CusolverDn()
    for function in calls.SOLVERS.values():
        function(calls.well_posed(2).cuda())
    asked = {each for each in library.api.objects if isinstance(each, tuple)}
    assert len(asked) == 6
    assert asked == {(name, len(parameters_of(getattr(real, name)))) for name, _ in asked}


def header(name):
    import nvidia

    return next(path for each in nvidia.__path__ for path in Path(each).rglob(name)).read_text()


def test_our_constants_are_those_of_the_headers(unloaded):
    def value(file, name):
        return int(re.search(rf"\b{name}\s*=\s*(\d+)", header(file))[1])

    for dtype, code in (cublas.DATA_TYPES | unloaded["cufft"].DATA_TYPES).items():
        name = f"{'C' if dtype.is_complex else 'R'}_{8 * dtype.to_real().itemsize}"
        assert value("library_types.h", f"CUDA_{name}{'B' * (dtype is refflow.bfloat16)}F") == code
    for name in "COMPUTE_32F", "COMPUTE_64F", "COMPUTE_32F_FAST_TF32":
        assert value("cublas_api.h", f"CUBLAS_{name}") == getattr(cublas, name)
    for name, code in nccl._TYPES.items():
        assert value("nccl.h", f"nccl{name.title()}") == code
    for op, code in nccl._OPS.items():
        assert value("nccl.h", f"nccl{op.name[:4].title()}") == code


def test_cublas_accepts_our_descriptors(unloaded):
    """It checks the size of each attribute."""
    gemm = cublas._Gemm(2, 24, 40, 32, *(cublas._Matrix(x, 64, 4096) for x in (False, True, False)))
    plan, api = cublas.Matmul(gemm, refflow.bfloat16, True, False), cublas.library.api
    plan.describe([16, 32, 48, 2**40])
    found, size = ctypes.c_int64(), ctypes.c_size_t()
    place = ctypes.addressof(found), 8, ctypes.addressof(size)
    api.matmul_desc_get_attribute(plan.operation, api.MatmulDescAttribute.BIAS_POINTER, *place)
    assert found.value == 2**40
    result = api.MatmulHeuristicResult(1)
    assert (result.algo.ctypes.data, int(result.workspace_size)) == (result.ptr, 0)


def assert_is_valid(graph):
    made = graph.describe(cudnn.library.api.Handle(0, 0, 0))  # A real handle needs a GPU.
    made.deselect_numeric_notes(
        [getattr(cudnn.library.api.numerical_note, x) for x in graph.barred]
    )
    assert {x for x in vars(mocks.Graph) if x[0] != "_"} <= set(dir(made))


@pytest.mark.parametrize("direction", [cudnn.FORWARD, cudnn.TO_INPUT, cudnn.TO_WEIGHT])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_cudnn_finds_our_convolutions_valid(unloaded, monkeypatch, direction, rank):
    monkeypatch.setattr(cudnn.Graph, "__call__", lambda graph, *_: assert_is_valid(graph))
    window = Window((3,) * rank, (2,) * rank, (1,) * rank, (1,) * rank)
    shapes = {"x": (2, 16, *[7] * rank), "w": (32, 8, *[3] * rank), "y": (2, 32, *[4] * rank)}
    metas = [dense(shapes[name], refflow.float32) for name in direction.order]
    metas += [dense([32], refflow.float32)] * (direction is cudnn.FORWARD)
    cudnn.convolution(direction, metas, window, True, False)(*metas)


def test_cudnn_finds_our_attention_valid(unloaded):
    q, k = (dense((2, heads, 128, 64), refflow.bfloat16) for heads in (4, 2))
    forward = [q, dense(q.shape[:3], refflow.float32), q, k, k]
    assert_is_valid(cudnn_attention.graph_of(forward, False, 0.125, True))
    assert_is_valid(cudnn_attention.graph_of([q, k, k, q, *forward], True, 0.125, True))


@pytest.mark.filterwarnings("ignore:the primitive")
def test_each_library_steps_aside_on_a_driver_that_cannot_run_it(unloaded, standin):
    refflow.cuda.set_strict(False)
    with pytest.warns(Warning) as warned:
        assert_as_reference(refflow.matmul, whole(9, 10), whole(10, 11))
        assert_as_reference(F.conv2d, whole(1, 3, 6, 5), whole(4, 3, 2, 3))
        calls.assert_near_reference(calls.SOLVERS["det"], calls.well_posed(2))
        calls.assert_near_reference(calls.TRANSFORMS["rfftn"], calls.well_posed(2))
    for module in unloaded.values():
        assert sum(module.library.title in str(each.message) for each in warned) == 1
