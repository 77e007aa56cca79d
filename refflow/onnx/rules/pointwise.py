"""Primitives that work element by element. Each formula gets operands of one dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Primitive, copy, uninitialised
from refflow.onnx.program import BOOL, DType, Var, broadcast
from refflow.onnx.rules.table import RULES, Context, require_opset, rule
from refflow.ops.nn import activations, embedding, relu
from refflow.ops.nn.losses import classification, elementwise_losses
from refflow.ops.pointwise import (
    arithmetic,
    bitwise,
    comparison,
    division,
    error_functions,
    exponentials,
    float_parts,
    hyperbolic,
    logarithms,
    powers,
    rounding,
    selection,
    ternary,
    trigonometry,
)
from refflow.ops.random import distributions

Formula = Callable[..., Var]

_FRACTION_DEPTH = 16  # This is enough for float32 from x = 2 on.


def _register(primitive: Primitive, formula: Formula) -> None:
    def lowered(ctx: Context, *operands: Var, **attributes: Any) -> Var:
        dtype = _computed_in(ctx, operands)
        made = formula(*(x.cast(dtype).widened() for x in operands), **attributes)
        return _broadcast(made, ctx, *operands)

    RULES[primitive] = lowered


def _computed_in(ctx: Context, operands: tuple[Var, ...]) -> DType:
    """Returns the dtype to compute in. A comparison or a float32 number can widen it."""
    dtypes = [ctx.dtype, *(x.dtype for x in operands)]
    floats = [dtype for dtype in dtypes if dtype.kind not in "biu"]
    return max(floats, key=lambda dtype: dtype.itemsize) if floats else np.result_type(*dtypes)


def _broadcast(made: Var, ctx: Context, *operands: Var) -> Var:
    shape = broadcast(*(x.shape for x in operands))
    return made.shaped(shape).cast(ctx.dtype).expand(ctx.shape)


def formula(*primitives: Primitive) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        for primitive in primitives:
            _register(primitive, function)
        return function

    return register


def _operator(kind: str) -> Formula:
    return lambda x, *others: x.apply(kind, *others)


exp, log, sqrt, tanh = map(_operator, ["Exp", "Log", "Sqrt", "Tanh"])
erf, is_nan, maximum, minimum = map(_operator, ["Erf", "IsNaN", "Max", "Min"])

_OPERATORS = {
    arithmetic._add: "Add",
    arithmetic._sub: "Sub",
    arithmetic._mul: "Mul",
    arithmetic._neg: "Neg",
    arithmetic._abs: "Abs",
    powers._reciprocal: "Reciprocal",
    powers._sqrt: "Sqrt",
    exponentials._exp: "Exp",
    logarithms._log: "Log",
    trigonometry._sin: "Sin",
    trigonometry._cos: "Cos",
    trigonometry._tan: "Tan",
    trigonometry._asin: "Asin",
    trigonometry._acos: "Acos",
    trigonometry._atan: "Atan",
    hyperbolic._sinh: "Sinh",
    hyperbolic._cosh: "Cosh",
    hyperbolic._tanh: "Tanh",
    hyperbolic._asinh: "Asinh",
    hyperbolic._acosh: "Acosh",
    hyperbolic._atanh: "Atanh",
    exponentials._sigmoid: "Sigmoid",
    error_functions._erf: "Erf",
    rounding._floor: "Floor",
    rounding._ceil: "Ceil",
    rounding._round: "Round",
    comparison._eq: "Equal",
    comparison._lt: "Less",
    comparison._le: "LessOrEqual",
    comparison._gt: "Greater",
    comparison._ge: "GreaterOrEqual",
    selection._maximum: "Max",
    selection._minimum: "Min",
    elementwise_losses._at_least: "Max",
}
_FORMULAS: dict[Primitive, Formula] = {
    arithmetic._add_scaled: lambda x, y, alpha: x + alpha * y,
    ternary._addcmul: lambda x, y, z, value: x + value * y * z,
    ternary._addcdiv: lambda x, y, z, value: x + value * y / z,
    comparison._ne: lambda x, y: ~x.equals(y),
    arithmetic._sign: lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    powers._rsqrt: lambda x: sqrt(x).apply("Reciprocal"),
    exponentials._exp2: lambda x: x.like(2).apply("Pow", x),
    logarithms._log2: lambda x: log(x) / math.log(2),
    logarithms._log10: lambda x: log(x) / math.log(10),
    logarithms._logit: lambda p: log(p / (1 - p)),
    logarithms._xlogy: lambda x, y: (x.equals(0) & ~is_nan(y)).where(0, x * log(y)),
    logarithms._xlog1py: lambda x, y: (x.equals(0) & ~is_nan(y)).where(0, x * log1p(y)),
    logarithms._entr: lambda x: (x < 0).where(-math.inf, x.equals(0).where(0, -x * log(x))),
    error_functions._ndtr: lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5,
    rounding._frac: lambda x: x - _trunc(x),
    division._fmod: lambda x, y: (
        x.apply("Mod", y, fmod=1) if x.is_float else x - _quotient(x, y) * y
    ),
    division._trunc_divide: lambda x, y: _trunc(x / y) if x.is_float else _quotient(x, y),
    float_parts._copysign: lambda x, y: abs(x) * _signbit(y).where(x.like(-1), 1),
    selection._heaviside: lambda x, y: x.equals(0).where(y, (x > 0).cast(x.dtype)),
    relu._relu: lambda x: x.apply("Relu") if x.is_float else maximum(x, 0),
    activations._tanhshrink: lambda x: x - tanh(x),
    activations._logsigmoid: lambda x: -(-x).apply("Softplus"),
}
_FORMULAS |= {primitive: _operator(kind) for primitive, kind in _OPERATORS.items()}
for _primitive, _formula in _FORMULAS.items():
    _register(_primitive, _formula)


@rule(
    copy,
    embedding._scale_grad_by_freq,
    embedding._with_sparse_gradient,
    distributions._zero_gradient,
)
def _copy(ctx: Context, x: Var, *unused: Var, **attributes: Any) -> Var:
    return x.cast(ctx.dtype).expand(ctx.shape)


@rule(uninitialised, classification._gradient_alone)
def _zeros(ctx: Context, *unused: Var) -> Var:
    return ctx.program.full(ctx.shape, 0, ctx.dtype)


@rule(selection._where)
def _where(ctx: Context, condition: Var, x: Var, y: Var) -> Var:
    if x is y:  # Ops do this to mask a gradient.
        return _copy(ctx, x)
    chosen = condition.cast(BOOL).where(*(each.cast(ctx.dtype).widened() for each in (x, y)))
    return _broadcast(chosen, ctx, condition, x, y)


def _bitwise(kind: str, ctx: Context, *operands: Var) -> Var:
    x, *others = (each.cast(ctx.dtype) for each in operands)
    if x.dtype != BOOL:
        require_opset(x, 18)
        kind = f"Bitwise{kind}"
    return _broadcast(x.apply(kind, *others), ctx, *operands)


RULES[bitwise._bitwise_and] = functools.partial(_bitwise, "And")
RULES[bitwise._bitwise_or] = functools.partial(_bitwise, "Or")
RULES[bitwise._bitwise_xor] = functools.partial(_bitwise, "Xor")
RULES[bitwise._bitwise_not] = functools.partial(_bitwise, "Not")


@formula(division._div)
def _div(x: Var, y: Var) -> Var:
    mean, count = x.notes.get("mean and count", (None, None))
    if mean and y.known is not None and (y.known == count).all() and y.ndim <= x.ndim:
        return mean if broadcast(x.shape, y.shape) == x.shape else x / y
    return x / y


@formula(powers._pow)
def _pow(x: Var, y: Var) -> Var:
    if x.is_float:
        return x.apply("Pow", y)
    if y.known is not None and (y.known == 2).all() and not y.ndim:
        return x * x
    return ((y < 0) & x.equals(0)).where(0, x.apply("Pow", y))


@formula(error_functions._erfc)
def _erfc(x: Var) -> Var:
    """Uses Laplace's continued fraction for large `x`, where `1 - erf(x)` cancels."""
    fraction = x
    for depth in range(_FRACTION_DEPTH, 0, -1):
        fraction = x + depth / 2 / fraction
    return (x > 2).where(exp(-x * x) / fraction / math.sqrt(math.pi), 1 - erf(x))


@formula(trigonometry._sinc)
def _sinc(x: Var) -> Var:
    whole = x.apply("Round")
    sign = 1 - abs(whole.apply("Mod", 2, fmod=1)) * 2
    return x.equals(0).where(1, ((x - whole) * math.pi).apply("Sin") * sign / math.pi / x)


@formula(rounding._trunc)
def _trunc(x: Var) -> Var:
    return (x < 0).where(x.apply("Ceil"), x.apply("Floor")) if x.is_float else x


def _quotient(x: Var, y: Var) -> Var:
    """Divides integers, rounding towards zero. It avoids `INT_MIN / -1`, which traps."""
    if x.dtype.kind == "u" or (y.known is not None and (y.known != -1).all()):
        return x / y
    negates = y.equals(-1)
    return negates.where(-x, x / negates.where(1, y))


def _overshoots(rest: Var, y: Var) -> Var:
    """Whether a division that rounds towards zero, and leaves this rest, has rounded up."""
    return ~rest.equals(0) & ((rest < 0) ^ (y < 0))


@formula(division._remainder)
def _remainder(x: Var, y: Var) -> Var:
    if not x.is_float:
        return x - _floor_divide(x, y) * y
    rest = x.apply("Mod", y, fmod=1)
    return _overshoots(rest, y).where(rest + y, rest)


@formula(division._floor_divide)
def _floor_divide(x: Var, y: Var) -> Var:
    if not x.is_float:
        quotient = _quotient(x, y)
        return quotient - _overshoots(x - quotient * y, y).cast(x.dtype)
    rest = x.apply("Mod", y, fmod=1)  # This is exact, whereas `x / y` may round up.
    whole = ((x - rest) / y).apply("Round") - _overshoots(rest, y).cast(x.dtype)
    return y.equals(0).where(x / y, whole)


@formula(float_parts._signbit)
def _signbit(x: Var) -> Var:
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


@formula(exponentials._expm1)
def expm1(x: Var) -> Var:
    half = tanh(x * 0.5)  # Near 0, `exp(x) - 1` would lose every digit.
    return (abs(x) < 0.5).where(half * 2 / (1 - half), exp(x) - 1)


@formula(logarithms._log1p)
def log1p(x: Var) -> Var:
    return (abs(x) < 0.5).where((x / (x + 2)).apply("Atanh") * 2, log(x + 1))


@formula(logarithms._logaddexp)
def _logaddexp(x: Var, y: Var) -> Var:
    gap = x.equals(y).where(0, abs(x - y))  # Two equal infinities differ by 0.
    return maximum(x, y) + log1p(exp(-gap))


@formula(logarithms._logaddexp2)
def _logaddexp2(x: Var, y: Var) -> Var:
    return _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@formula(trigonometry._hypot)
def _hypot(x: Var, y: Var) -> Var:
    long, short = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = long.equals(short).where(1, short / long)  # The sides' squares could overflow.
    is_infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return is_infinite.where(math.inf, long * sqrt(ratio * ratio + 1))


@formula(trigonometry._atan2)
def _atan2(y: Var, x: Var) -> Var:
    is_diagonal, is_origin = abs(x).equals(abs(y)), x.equals(0) & y.equals(0)
    slope = is_origin.where(0, is_diagonal.where(1, abs(y / x)))
    angle = slope.apply("Atan")
    return _signbit(x).where(math.pi - angle, angle) * _signbit(y).where(y.like(-1), 1)


@formula(ternary._lerp)
def _lerp(x: Var, y: Var, weight: Var) -> Var:
    return (abs(weight) < 0.5).where(x + weight * (y - x), y - (1 - weight) * (y - x))


@formula(elementwise_losses._binary_cross_entropy)
def _binary_cross_entropy(p: Var, y: Var) -> Var:
    lowest = -100
    return -y * maximum(log(p), lowest) - (1 - y) * maximum(log1p(-p), lowest)


@formula(selection._clamp, relu._hardtanh)
def _clamp(x: Var, low: Var, high: Var) -> Var:
    ends = low.known, high.known
    if all(end is not None and not end.ndim and not np.isnan(end) for end in ends):
        return x.apply("Clip", low, high)
    return minimum(maximum(x, low), high)


@formula(relu._leaky_relu)
def _leaky_relu(x: Var, slope: Var) -> Var:
    if slope.known is not None and not slope.ndim and x.dtype.itemsize <= 4:
        return x.apply("LeakyRelu", alpha=float(slope.known))
    return (x > 0).where(x, x * slope)


@formula(activations._elu)
def _elu(x: Var, *, alpha: float, scale: float, rate: float) -> Var:
    """ONNX's `Elu` and `Selu` compute `exp(x) - 1`, which loses every digit near 0."""
    y = (x > 0).where(x, expm1(x if rate == 1 else x * rate) * alpha)
    return y if scale == 1 else y * scale


@formula(activations._silu)
def _silu(x: Var) -> Var:
    x = x.at_least_32_bits()
    return x / (exp(-x) + 1)  # ONNX Runtime's `Sigmoid` loses digits below -8.


def _has_gelu(x: Var) -> bool:
    return x.program.opset >= 20 and x.dtype.itemsize <= 4  # Its constants are float32.


@formula(activations._gelu)
def _gelu(x: Var) -> Var:
    if _has_gelu(x):
        return x.apply("Gelu")
    return x * 0.5 * (erf(x / math.sqrt(2)) + 1)


@formula(activations._gelu_tanh)
def _gelu_tanh(x: Var) -> Var:
    if _has_gelu(x):
        return x.apply("Gelu", approximate="tanh")
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@formula(activations._softplus)
def _softplus(x: Var, *, beta: float, threshold: float) -> Var:
    scaled = x if beta == 1 else x * beta
    smooth = scaled.apply("Softplus")
    return (scaled > threshold).where(x, smooth if beta == 1 else smooth / beta)


@formula(activations._mish)
def _mish(x: Var) -> Var:
    return x.apply("Mish") if x.program.opset >= 18 else x * tanh(x.apply("Softplus"))


@formula(relu._hardsigmoid)
def _hardsigmoid(x: Var) -> Var:
    return x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)


@formula(relu._hardswish)
def _hardswish(x: Var) -> Var:
    return x.apply("HardSwish") if x.program.opset >= 14 else x * _hardsigmoid(x)
