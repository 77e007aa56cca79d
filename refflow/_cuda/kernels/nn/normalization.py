"""Kernels for softmax, layer normalisation and batch normalisation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from refflow._cuda.kernels.reductions.statistics import moments
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.elements import any_complex
from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.kernels.templates.reduction import Fold
from refflow._cuda.kernels.templates.teams import Teams, per_row_meta
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.nn import softmax
from refflow.ops.nn.normalization import batch_norm, layer_norm


def _present(**arrays: TensorMeta | None) -> dict[str, TensorMeta]:
    return {name: meta for name, meta in arrays.items() if meta}


def _rows(body: str, arrays: Mapping[str, TensorMeta], dims: Shape, **options: Any) -> Kernel:
    """Returns the kernel of one of the functions in `cuda_src/nn/rows.cu`."""
    definitions = {
        "BODY": body,
        "WEIGHT": "*e.weight" if "weight" in arrays else 1,
        "BIAS": "*e.bias" if "bias" in arrays else 0,
    }
    teams = Teams(arrays, dims, **options)
    return teams.in_one_pass(teams.source("nn/rows.cu", body, 1, definitions))


def _softmax(body: str, result: TensorMeta, x: TensorMeta, *, dims: Shape) -> Kernel | None:
    return None if any_complex(x) else _rows(body, {"result": result, "x": x}, dims)


def _softmax_backward(
    body: str, result: TensorMeta, grad: TensorMeta, y: TensorMeta, *, dims: Shape
) -> Kernel | None:
    if any_complex(grad, y) or grad.dtype is not y.dtype:
        return None
    return _rows(body, {"result": result, "grad": grad, "y": y}, dims, leader="y")


for _each in (softmax._softmax, softmax._log_softmax):
    backend.implements(_each)(partial(_softmax, _each.name))
for _each in (softmax._softmax_backward, softmax._log_softmax_backward):
    backend.implements(_each)(partial(_softmax_backward, _each.name))


def _parameter_gradients(scale: str) -> Fold:
    term = f"pair<T>(grad * ((x - mean) * {scale}), grad)"
    return Fold("parameter_gradients", term, "{}", "of_weight = a.first; of_bias = a.second")


@backend.implements(layer_norm._layer_norm)
def layer_norm_kernel(
    result: TensorMeta,
    x: TensorMeta,
    weight: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    dims: Shape,
    eps: float,
) -> Kernel:
    arrays = _present(result=result, x=x, weight=weight, bias=bias)
    return _rows("layer_norm", arrays, dims, constants={"eps": eps})


@backend.implements(layer_norm._layer_norm_backward)
def layer_norm_backward_kernel(
    of_x: TensorMeta,
    of_weight: TensorMeta,
    of_bias: TensorMeta,
    grad: TensorMeta,
    x: TensorMeta,
    weight: TensorMeta | None,
    *,
    dims: Shape,
    eps: float,
) -> Kernel:
    samples = tuple(range(dims[0]))
    each = dense(x.shape[: dims[0]] + (1,) * len(dims), dtypes.accumulator(x.dtype), x.device)
    arrays = _present(result=of_x, mean=each, scale=each, grad=grad, x=x, weight=weight)
    along = _rows("layer_norm_backward", arrays, dims, results=3, constants={"eps": eps})
    arrays = _present(of_weight=of_weight, of_bias=of_bias, grad=grad, x=x, mean=each, scale=each)
    across = _parameter_gradients("scale").reducing(Teams(arrays, samples, results=2))
    new_statistic = scratch(each)

    def kernel(of_x: Tensor, of_weight: Tensor, of_bias: Tensor, *operands: Tensor) -> None:
        mean, scale = new_statistic(), new_statistic()
        along(of_x, mean, scale, *operands)
        across(of_weight, of_bias, *operands[:2], mean, scale)

    return kernel


def _others(x: TensorMeta) -> Shape:
    return (0, *range(2, x.ndim))


def _channels(x: TensorMeta, **vectors: TensorMeta | None) -> dict[str, TensorMeta]:
    return {
        name: per_row_meta(each, x.shape, _others(x)) for name, each in _present(**vectors).items()
    }


_BATCH = """\
float64 m = n ? a.mean(*centre, n) : 0, v = n ? a.spread(n) / n : 0; mean = m; var = v;"""
_RUNNING = """ if (n) running_mean = (1 - momentum) * *running_mean + momentum * m, \
running_var = (1 - momentum) * *running_var + momentum * v * n / (n - 1)"""
_SCALE = "rsqrt(var + T(eps))"


@backend.implements(batch_norm._batch_statistics)
def batch_statistics(
    mean: TensorMeta,
    var: TensorMeta,
    x: TensorMeta,
    running_mean: TensorMeta | None,
    running_var: TensorMeta | None,
    *,
    momentum: float,
) -> Kernel:
    outputs = _present(mean=mean, var=var, running_mean=running_mean, running_var=running_var)
    finish = _BATCH + _RUNNING if running_mean else _BATCH
    options = {"results": 2, "updated": range(2, len(outputs)), "constants": {"momentum": momentum}}
    reduce = moments("batch_statistics", finish, outputs, x, _others(x), **options)
    return lambda mean, var, x, *running: reduce(mean, var, *running, x)


@backend.implements(batch_norm._batch_norm)
def batch_norm_kernel(
    result: TensorMeta,
    x: TensorMeta,
    mean: TensorMeta,
    var: TensorMeta,
    weight: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    eps: float,
    training: bool,
) -> Kernel | None:
    arrays = {"x": x} | _channels(x, mean=mean, var=var, weight=weight, bias=bias)
    formula = f"(x - mean) * {_SCALE}{' * weight' if weight else ''}{' + bias' if bias else ''}"
    return Pointwise("batch_norm", list(arrays), formula)(result, *arrays.values(), eps=eps)


@backend.implements(batch_norm._batch_norm_backward)
def batch_norm_backward_kernel(
    of_x: TensorMeta,
    of_weight: TensorMeta,
    of_bias: TensorMeta,
    grad: TensorMeta,
    x: TensorMeta,
    mean: TensorMeta,
    var: TensorMeta,
    weight: TensorMeta | None,
    *,
    eps: float,
    training: bool,
) -> Kernel | None:
    arrays = _channels(x, of_weight=of_weight, of_bias=of_bias) | {"grad": grad, "x": x}
    arrays |= _channels(x, mean=mean, var=var)
    teams = Teams(arrays, _others(x), results=2, constants={"eps": eps})
    reduce = _parameter_gradients(_SCALE).reducing(teams)

    arrays |= _channels(x, weight=weight)
    absorbed = f" - (of_bias + (x - mean) * {_SCALE} * of_weight) * T(1 / n)" if training else ""
    formula = f"(grad{absorbed}) * ({_SCALE}{' * weight' if weight else ''})"
    n = prod(x.shape[dim] for dim in _others(x))
    spread = Pointwise("batch_norm_backward", list(arrays), formula)(
        of_x, *arrays.values(), eps=eps, n=n
    )
    if spread is None:
        return None

    def kernel(*tensors: Tensor) -> None:
        reduce(*tensors[1:7])
        spread(*tensors)

    return kernel
