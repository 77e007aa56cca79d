"""Matrix products, normalisation and attention."""

from __future__ import annotations

import math

from refflow.core.tensor.metadata import Shape
from refflow.onnx.program import BOOL, Var
from refflow.onnx.rules.pointwise import sqrt
from refflow.onnx.rules.table import Context, rule
from refflow.ops.linalg import determinant, matmul
from refflow.ops.nn import attention, linear
from refflow.ops.nn.normalization import batch_norm, group_norm, layer_norm


@rule(matmul._matmul)
def _matmul(ctx: Context, a: Var, b: Var) -> Var:
    if not a.shape[-1]:
        return ctx.program.full(ctx.shape, 0, ctx.dtype)
    return a.widened() @ b.widened()


@rule(linear._linear)
def _linear(ctx: Context, x: Var, weight: Var, bias: Var | None) -> Var:
    if x.ndim == 2 and x.is_float and x.shape[-1]:
        y = x.apply("Gemm", weight, bias, transB=1)
    else:
        y = _matmul(ctx, x, weight.mT).widened()
        y = y if bias is None else y + bias.widened()
    y.notes["linear"] = x, weight, bias
    return y


@rule(determinant._det)
def _det(ctx: Context, a: Var) -> Var:
    return a.apply("Det") if a.shape[-1] else ctx.program.full(ctx.shape, 1, ctx.dtype)


def _or_filled(given: Var | None, value: float, x: Var, shape: Shape) -> Var:
    return x.program.full(shape, value, x.dtype) if given is None else given.cast(x.dtype)


def _affine(y: Var, weight: Var | None, bias: Var | None) -> Var:
    y = y if weight is None else y * weight.cast(y.dtype)
    return y if bias is None else y + bias.cast(y.dtype)


def _moments(x: Var, dims: Shape) -> tuple[Var, Var, Var]:
    """Returns the mean, the deviations from it, and the biased variance."""
    mean = x.reduce("ReduceMean", dims)
    deviation = x - mean
    return mean, deviation, (deviation * deviation).shaped(x.shape).reduce("ReduceMean", dims)


@rule(batch_norm._batch_statistics)
def _batch_statistics(
    ctx: Context, x: Var, running_mean: Var | None, running_var: Var | None, *, momentum: float
) -> tuple[Var, ...]:
    dims = (0, *range(2, x.ndim))
    mean, _, var = _moments(x.cast(ctx.dtype), dims)
    mean, var = mean.reshape(ctx.shape), var.reshape(ctx.shape)
    if running_mean is None or running_var is None:
        return mean, var, *(each for each in (running_mean, running_var) if each)
    count = var.like(math.prod(x.shape[dim] for dim in dims))
    news = (running_mean, mean), (running_var, var * count / (count - 1))
    return mean, var, *(old.cast(new.dtype) * (1 - momentum) + new * momentum for old, new in news)


@rule(batch_norm._batch_norm)
def _batch_norm(
    ctx: Context,
    x: Var,
    mean: Var,
    var: Var,
    weight: Var | None,
    bias: Var | None,
    *,
    eps: float,
    training: bool,
) -> Var:
    channels = x.shape[1:2]
    x = x.cast(max(x.dtype, var.dtype, key=lambda dtype: dtype.itemsize))
    scale, shift = _or_filled(weight, 1, x, channels), _or_filled(bias, 0, x, channels)
    statistics = mean.cast(x.dtype), var.cast(x.dtype)
    return x.apply("BatchNormalization", scale, shift, *statistics, epsilon=float(eps))


@rule(layer_norm._layer_norm)
def _layer_norm(
    ctx: Context, x: Var, weight: Var | None, bias: Var | None, *, dims: Shape, eps: float
) -> Var:
    last = tuple(range(x.ndim - len(dims), x.ndim))
    shape = x.shape[x.ndim - len(dims) :]
    is_plain = all(each is None or each.shape == shape for each in (weight, bias))
    # The operator keeps its statistics in float32.
    if ctx.program.opset >= 17 and dims and dims == last and is_plain and x.dtype.itemsize <= 4:
        scale, shift = _or_filled(weight, 1, x, shape), bias and bias.cast(x.dtype)
        return x.apply("LayerNormalization", scale, shift, axis=-len(dims), epsilon=float(eps))
    _, deviation, var = _moments(x.at_least_32_bits(), dims)
    return _affine(deviation / sqrt(var + eps), weight, bias)


@rule(layer_norm._rms_norm)
def _rms_norm(ctx: Context, x: Var, weight: Var | None, *, dims: Shape, eps: float) -> Var:
    x = x.at_least_32_bits()
    return _affine(x / sqrt((x * x).reduce("ReduceMean", dims) + eps), weight, None)


@rule(group_norm._group_norm)
def _group_norm(
    ctx: Context, x: Var, weight: Var | None, bias: Var | None, *, groups: int, eps: float
) -> Var:
    rows = x.reshape([x.shape[0], groups, math.prod(x.shape[1:]) // groups])
    if x.dtype.itemsize <= 4:
        neutral = (ctx.program.full((groups,), value, x.dtype) for value in (1, 0))
        y = rows.apply("InstanceNormalization", *neutral, epsilon=float(eps))
    else:
        y = _layer_norm(ctx, rows, None, None, dims=(2,), eps=eps)
    along = [x.shape[1], *[1] * (x.ndim - 2)]
    y = y.shaped(rows.shape).reshape(x.shape)
    return _affine(y, weight and weight.reshape(along), bias and bias.reshape(along))


@rule(attention._attention)
def _attention(
    ctx: Context,
    query: Var,
    key: Var,
    value: Var,
    mask: Var | None,
    *,
    scale: float,
    is_causal: bool,
    like_query: bool,
) -> Var:
    program, (queries, keys) = ctx.program, (query.shape[-2], key.shape[-2])
    if not keys:
        return program.full(ctx.shape, 0, ctx.dtype)
    query, key, value = map(Var.at_least_32_bits, (query, key, value))
    scores = (query * scale) @ key.mT
    bias = None
    if mask is not None:
        is_bool = mask.dtype == BOOL
        bias = mask.where(scores.like(0), -math.inf) if is_bool else mask.cast(scores.dtype)
    if is_causal:
        is_later = program.arange(keys) > program.arange(queries).reshape([queries, 1])
        bias = is_later.where(-math.inf, bias or scores.like(0))
    y = (scores if bias is None else scores + bias).apply("Softmax", axis=-1) @ value
    if mask is None or bias is None:
        return y
    # The softmax of a query that sees no key is NaN, and its result is to be 0.
    peak = bias.reduce("ReduceMax", [-1]) if is_causal or mask.ndim else bias
    return peak.equals(-math.inf).where(0, y)
