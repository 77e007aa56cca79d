"""Maps PyTorch's classes and functions to refflow's, and back."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import refflow
from refflow.core.autograd.hooks import RemovableHandle
from refflow.core.dispatch.op import FUNCTION_TYPES
from refflow.nn.modules.linear import NonDynamicallyQuantizableLinear
from refflow.ops.linalg import (
    cholesky,
    determinant,
    eigen,
    inverse,
    ldl,
    least_squares,
    lu,
    qr,
    svd,
    triangular,
)
from refflow.ops.pointwise import float_parts
from refflow.ops.reductions import extrema, histograms
from refflow.optim.optimizer import _Required
from refflow.serialization.vocabulary import TORCH_NAMES
from refflow.utils.data import collation, dataloader

RESULTS: dict[Any, str] = {
    extrema.ValuesAndIndices: "max min median nanmedian mode sort topk kthvalue cummax cummin",
    extrema.MinAndMax: "aminmax",
    float_parts.MantissaAndExponent: "frexp",
    histograms.Histogram: "histogram histogramdd",
    cholesky.CheckedCholesky: "linalg_cholesky_ex",
    determinant.SignedLog: "linalg_slogdet slogdet",
    eigen.Eigensystem: "linalg_eig linalg_eigh",
    inverse.CheckedInverse: "linalg_inv_ex",
    inverse.CheckedSolution: "linalg_solve_ex",
    ldl.PackedLDL: "linalg_ldl_factor",
    ldl.CheckedLDL: "linalg_ldl_factor_ex",
    least_squares.LeastSquares: "linalg_lstsq",
    lu.PackedLU: "linalg_lu_factor",
    lu.CheckedLU: "linalg_lu_factor_ex",
    lu.UnpackedLU: "lu_unpack linalg_lu",
    qr.QR: "linalg_qr qr",
    qr.Reflections: "geqrf",
    svd.SVD: "linalg_svd",
    svd.OldSVD: "svd",
    triangular.TriangularSolution: "triangular_solve",
}
"""Maps each class of named results to its names in `torch.return_types`."""


def _result(kind: Any, values: tuple[Any, ...], hidden_fields: Any = None) -> Any:
    return kind(*values)


class Ignored:
    """A placeholder for any class, function or object in a pickle. It accepts every operation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> Ignored:
        return self

    __getattr__ = __setstate__ = __setitem__ = append = extend = add = __call__


# The exceptions to the rules below. All paths leave out "torch.".
_MOVED: dict[str, Any] = {
    "_C.Generator": refflow.Generator,
    "_C._LinAlgError": refflow.linalg.LinAlgError,
    "nn.modules.linear_cross_entropy_options.LinearCrossEntropyOptions": (
        refflow.nn.LinearCrossEntropyOptions
    ),
    "optim.optimizer._RequiredParameter": _Required,
    "storage.TypedStorage": refflow.TypedStorage,
    "utils.data._utils.worker.get_worker_info": refflow.utils.data.get_worker_info,
    "utils.hooks.RemovableHandle": RemovableHandle,
    "utils.data._utils.collate.default_collate": collation.default_collate,
    "utils.data._utils.collate.default_convert": collation.default_convert,
    "utils.data.dataloader._InfiniteConstantSampler": dataloader._Endless,
}
_READ_ONLY: dict[str, Any] = {
    **dict.fromkeys(["_C._VariableFunctionsClass", "_C._VariableFunctions"], refflow),
    **dict.fromkeys(["_C.TensorBase", "_C._TensorBase", "_tensor.Tensor"], refflow.Tensor),
    "_C._to_dlpack": refflow.to_dlpack,
    "_dynamo.eval_frame.OptimizedModule": lambda module, settings: refflow.compile(module),
    "nn.functional._threshold": refflow.nn.functional.threshold,
    "_C._nn.log_sigmoid": refflow.nn.functional.logsigmoid,
    # Every module had this before PyTorch 1.2.
    "nn.backends.thnn._get_thnn_function_backend": lambda: None,
    # PyTorch 1.6 to 1.8 used this name.
    "nn.modules.linear._LinearWithBias": NonDynamicallyQuantizableLinear,
    **{
        f"return_types.{name}{suffix}": partial(_result, kind)
        for kind, listed in RESULTS.items()
        for name in listed.split()
        for suffix in ("", "_out")
    },
}

_FUNCTIONS = "nn.functional", "", "linalg", "special", "fft", "signal.windows", "masked", "nn.init"
_ELSEWHERE = {
    "_C._nn": "nn.functional",
    "_C._linalg": "linalg",
    "_C._special": "special",
    "_C._fft": "fft",
    "_C": "",
    "functional": "",
    "_lobpcg": "",
    "_lowrank": "",
    "_tensor_str": "",
    "nn.modules.batchnorm": "nn",
    "nn.modules.module": "nn.modules.state",
}
_PACKAGES = {"amp", "autograd", "cuda", "distributions", "func", "nn", "optim", "torch_version"}
_PACKAGES |= {"utils", "serialization", "random", "signal", *_FUNCTIONS}


def _module(path: str) -> Any:
    return import_module(f"refflow.{path}" if path else "refflow")


def counterpart(module: str, name: str) -> Any:
    """Returns refflow's object for a name in `torch`, or None if there is none."""
    if (path := f"{module}.{name}") in TORCH_NAMES:
        return TORCH_NAMES[path]
    path, home = path.removeprefix("torch."), module.partition(".")[2]
    if found := _MOVED.get(path) or _READ_ONLY.get(path):
        return found
    # These are the settings of PyTorch's compiler.
    if path.startswith(("_dynamo.", "_TorchCompile")):
        return Ignored
    owner, _, member = name.rpartition(".")
    if owner:
        return getattr(counterpart(module, owner), member, None)
    if home.startswith("_C._"):
        name = name.removeprefix(home.removeprefix("_C._") + "_")  # An example is `linalg_inv`.
    # A package exports what its files define, and those may have other names here. Higher up, the
    # same name can mean something else: `nn.quantized.modules.linear.Linear` is no `nn.Linear`.
    homes = [home, home.rpartition(".")[0] or home]
    for each in [_ELSEWHERE.get(home), *homes]:
        if each is not None and each.partition(".")[0] in _PACKAGES:
            with suppress(ModuleNotFoundError, AttributeError):
                return getattr(_module(each), name)
    return None


@cache
def _function_homes() -> dict[Callable[..., Any], tuple[str, str]]:
    homes: dict[Callable[..., Any], tuple[str, str]] = {}
    for space in _FUNCTIONS:
        for name, value in vars(_module(space)).items():
            if not (isinstance(value, FUNCTION_TYPES) and is_ours(value)):
                continue
            if value not in homes or name == value.__name__ != homes[value][1]:
                homes[value] = space, name
    return homes


_RENAMED_FILES = {
    "MultiheadAttention": "nn.modules.activation",
    "SyncBatchNorm": "nn.modules.batchnorm",
    "_IncompatibleKeys": "nn.modules.module",
    "_WrappedHook": "nn.modules.module",
    "Adafactor": "optim",
    "Muon": "optim",
    "SparseAdam": "optim.sparse_adam",
    "ExponentialFamily": "distributions.exp_family",
    "FisherSnedecor": "distributions.fishersnedecor",
    "LKJCholesky": "distributions.lkj_cholesky",
    "LowRankMultivariateNormal": "distributions.lowrank_multivariate_normal",
    "OneHotCategoricalStraightThrough": "distributions.one_hot_categorical",
    "StudentT": "distributions.studentT",
    "LogitRelaxedBernoulli": "distributions.relaxed_bernoulli",
    "ExpRelaxedCategorical": "distributions.relaxed_categorical",
    "RelaxedOneHotCategorical": "distributions.relaxed_categorical",
}


def _file_in_torch(value: Any) -> str:
    """Returns the module that defines a class in PyTorch, which its allow-list matches on."""
    home, name = value.__module__.partition(".")[2], value.__name__
    if name in _RENAMED_FILES:
        return _RENAMED_FILES[name]
    package = home.partition(".")[0]
    if package in ("autograd", "cuda", "func", "serialization") and hasattr(_module(package), name):
        return str(package)  # These packages have other files than PyTorch's.
    if home.startswith(("optim.lr_scheduler.", "distributions.transforms.")):
        return str(home.rpartition(".")[0])
    if isinstance(value, type) and issubclass(value, refflow.optim.Optimizer):
        return f"optim.{name.lower()}"
    if home.startswith("distributions.") and hasattr(value, "arg_constraints"):
        return "distributions." + re.sub("(?<=.)([A-Z])", r"_\1", name).lower()
    return str(home)


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "refflow"


def torch_name(value: Any) -> tuple[str, str] | None:
    """Returns the module and the name in PyTorch of one of refflow's classes or functions.

    It returns None unless `counterpart` maps the name back, so whatever is saved can be loaded.
    """
    moved = (path.rpartition(".")[::2] for path, each in _MOVED.items() if each is value)
    known = next(moved, None) or _function_homes().get(value)
    home, name = known or (_file_in_torch(value), value.__name__)
    if counterpart(module := f"torch.{home}".rstrip("."), name) is value:
        return module, name
    if getattr(refflow, name, None) is value:
        return "torch", name
    return None


def owner_of(function: Any) -> tuple[Any, str] | None:
    """Returns the class that has one of refflow's functions as a member, and the member's name."""
    for name, member in vars(refflow.Tensor).items():
        if member is function:
            return refflow.Tensor, name
    owner, _, name = function.__qualname__.rpartition(".")
    if not owner or "<" in function.__qualname__:
        return None
    return attrgetter(owner)(import_module(function.__module__)), name
