"""Kernels for softmax and for the normalisations. They widen 16-bit floats as they load them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from refflow._cuda.kernels.nn.norm_backward import in_one_pass
from refflow._cuda.kernels.reductions.statistics import moments
from refflow._cuda.kernels.table import backend, pointwise
from refflow._cuda.kernels.templates.elements import any_complex
from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.kernels.templates.reduction import Fold
from refflow._cuda.kernels.templates.rows import along_rows, present
from refflow._cuda.kernels.templates.teams import Teams, per_row_meta
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops import fusions
from refflow.ops.nn import softmax
from refflow.ops.nn.normalization import batch_norm, group_norm, layer_norm


def _softmax(body: str, result: TensorMeta, x: TensorMeta, *, dims: Shape) -> Kernel | None:
    return None if any_complex(x) else along_rows(body, Teams({"result": result, "x": x}, dims))


def _softmax_backward(
    body: str, result: TensorMeta, grad: TensorMeta, y: TensorMeta, *, dims: Shape
) -> Kernel | None:
    if any_complex(grad, y) or grad.dtype is not y.dtype:
        return None
    return along_rows(body, Teams({"result": result, "grad": grad, "y": y}, dims, leader="result"))


for _each in (softmax._softmax, softmax._log_softmax):
    backend.implements(_each)(partial(_softmax, _each.name))
for _each in (softmax._softmax_backward, softmax._log_softmax_backward):
    backend.implements(_each)(partial(_softmax_backward, _each.name))


def _normalise(
    name: str,
    result: TensorMeta,
    x: TensorMeta,
    weight: TensorMeta | None,
    bias: TensorMeta | None = None,
    *,
    dims: Shape,
    eps: float,
) -> Kernel | None:
    if not _are_floats(x, weight):
        return None
    arrays = present(result=result, x=x, weight=weight, bias=bias)
    teams = Teams(arrays, dims, leader="result", constants={"eps": eps})
    return along_rows("normalise", teams, name, is_centred=name != "rms_norm")


def _are_floats(x: TensorMeta, weight: TensorMeta | None) -> bool:
    """Returns whether both are real, and the weight loses nothing in the arithmetic for `x`."""
    wide = dtypes.accumulator(x.dtype)
    return x.dtype.is_floating_point and (not weight or weight.dtype in (x.dtype, wide))


def _normalise_backward(
    name: str,
    of_x: TensorMeta,
    of_parameters: Sequence[TensorMeta],
    operands: Sequence[TensorMeta | None],
    dims: Shape,
    samples: Shape,
    eps: float,
) -> Kernel:
    """Statistics are taken over `dims`, and the parameters are shared over `samples`."""
    grad, x, weight = operands
    assert grad and x
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    each = dense(shape, dtypes.accumulator(x.dtype), x.device)
    arrays = present(result=of_x, mean=each, scale=each, grad=grad, x=x, weight=weight)
    teams = Teams(arrays, dims, leader="result", results=3, constants={"eps": eps})
    along = along_rows("normalise_backward", teams, f"{name}_backward", name != "rms_norm")

    results = dict(zip(("of_weight", "of_bias"), of_parameters, strict=False))
    finish = "of_weight = a.first" + "; of_bias = a.second" * ("of_bias" in results)
    fold = Fold("parameter_gradients", "pair<T>(grad * ((x - mean) * scale), grad)", "{}", finish)
    arrays = results | present(grad=grad, x=x, mean=each, scale=each)
    across = fold.reducing(Teams(arrays, samples, results=len(results)))
    new_statistic, count = scratch(each), len(results)

    def kernel(of_x: Tensor, *rest: Tensor) -> None:
        mean, scale = new_statistic(), new_statistic()
        along(of_x, mean, scale, *rest[count:])
        across(*rest[: count + 2], mean, scale)

    return kernel


def _over_last_dims(
    name: str, of_x: TensorMeta, *rest: TensorMeta, dims: Shape, eps: float
) -> Kernel | None:
    of_parameters, (grad, x, weight) = rest[:-3], rest[-3:]
    if not _are_floats(x, weight) or any_complex(grad):
        return None
    samples = tuple(range(dims[0]))
    general = partial(_normalise_backward, name, of_x, of_parameters, rest[-3:], dims, samples, eps)
    if weight is None:
        return general()
    return in_one_pass(name, [of_x, *of_parameters], rest[-3:], eps, general)


backend.implements(layer_norm._layer_norm)(partial(_normalise, "layer_norm"))
backend.implements(layer_norm._rms_norm)(partial(_normalise, "rms_norm"))
backend.implements(layer_norm._layer_norm_backward)(partial(_over_last_dims, "layer_norm"))
backend.implements(layer_norm._rms_norm_backward)(partial(_over_last_dims, "rms_norm"))


def _in_groups(meta: TensorMeta, groups: int, ndim: int) -> TensorMeta:
    """Splits the channels of an input of `ndim` dims, or of a parameter, into groups."""
    if meta.ndim == 1:
        ones = (1,) * (ndim - 2)
        meta = meta.restrided((1, *meta.shape, *ones), (0, *meta.strides, *ones))
    (batch, channels, *size), (first, step, *steps) = meta.shape, meta.strides
    each = channels // groups
    return meta.restrided((batch, groups, each, *size), (first, each * step, step, *steps))


@backend.implements(group_norm._group_norm)
def group_norm_kernel(
    result: TensorMeta, x: TensorMeta, *parameters: TensorMeta | None, groups: int, eps: float
) -> Kernel | None:
    weight, bias = (each and _in_groups(each, groups, x.ndim) for each in parameters)
    result, x = _in_groups(result, groups, x.ndim), _in_groups(x, groups, x.ndim)
    return _normalise("group_norm", result, x, weight, bias, dims=tuple(range(2, x.ndim)), eps=eps)


@backend.implements(group_norm._group_norm_backward)
def group_norm_backward_kernel(*metas: TensorMeta, groups: int, eps: float) -> Kernel | None:
    of_x, *rest = (each and _in_groups(each, groups, metas[0].ndim) for each in metas)
    dims, (grad, x, weight) = tuple(range(2, of_x.ndim)), rest[2:]
    if not _are_floats(x, weight) or any_complex(grad):
        return None
    return _normalise_backward("group_norm", of_x, rest[:2], rest[2:], dims, (0, *dims[1:]), eps)


def _others(x: TensorMeta) -> Shape:
    return (0, *range(2, x.ndim))


def _channels(x: TensorMeta, **vectors: TensorMeta | None) -> dict[str, TensorMeta]:
    return {
        name: per_row_meta(each, x.shape, _others(x)) for name, each in present(**vectors).items()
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
    outputs = present(mean=mean, var=var, running_mean=running_mean, running_var=running_var)
    finish = _BATCH + _RUNNING if running_mean else _BATCH
    options = {"results": 2, "updated": range(2, len(outputs)), "constants": {"momentum": momentum}}
    reduce = moments("batch_statistics", finish, outputs, x, _others(x), **options)
    return lambda mean, var, x, *running: reduce(mean, var, *running, x)


pointwise(fusions._pointwise_batch_norm, f"(x - mean) * {_SCALE} * weight + bias")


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
    # The parameters' gradients may have 16 bits, so the second launch gets wider copies of them.
    wide = dense(mean.shape, dtypes.accumulator(x.dtype), x.device)
    arrays = _channels(x, stretch=wide, shift=wide) | {"grad": grad, "x": x}
    arrays |= _channels(x, mean=mean, var=var)
    results = _channels(x, of_weight=of_weight, of_bias=of_bias)
    fold = Fold(
        "parameter_gradients",
        f"pair<T>(grad * ((x - mean) * {_SCALE}), grad)",
        "{}",
        "of_weight = a.first, stretch = a.first, of_bias = a.second, shift = a.second",
    )
    reduce = fold.reducing(Teams(results | arrays, _others(x), results=4, constants={"eps": eps}))

    arrays |= _channels(x, weight=weight)
    absorbed = f" - (shift + (x - mean) * {_SCALE} * stretch) * T(share)" if training else ""
    formula = f"(grad{absorbed}) * ({_SCALE}{' * weight' if weight else ''})"
    share = 1 / max(prod(x.shape[dim] for dim in _others(x)), 1)
    spread = Pointwise("batch_norm_backward", list(arrays), formula)(
        of_x, *arrays.values(), eps=eps, share=share
    )
    if spread is None:
        return None
    new_sums = scratch(wide)

    def kernel(of_x: Tensor, of_weight: Tensor, of_bias: Tensor, *operands: Tensor) -> None:
        sums = new_sums(), new_sums()
        reduce(of_weight, of_bias, *sums, *operands[:4])
        spread(of_x, *sums, *operands)

    return kernel
