"""The CUDA kernels that are a single formula: pointwise primitives and plain reductions.

A formula is a C++ expression. It may call CUDA's math library, and whatever `common/functions.cuh`,
`pointwise/formulas.cuh` and `shared/formulas.h` in `cuda_src/` define. `T` is the type to compute
in. 16-bit operands arrive as float32, and numeric attributes as float64. The result is rounded or
wrapped when it is stored.
"""

from functools import partial

from refflow._cuda.kernels.table import backend, pointwise, reduction
from refflow._cuda.kernels.templates.chains import chain
from refflow._cuda.kernels.templates.copies import copy_kernel
from refflow.core.dispatch.primitive import copy
from refflow.ops.creation import ranges
from refflow.ops.fusions import _chain
from refflow.ops.nn import activations, embedding, relu
from refflow.ops.nn.losses import elementwise_losses
from refflow.ops.nn.losses.classification import _gradient_alone
from refflow.ops.pointwise import (
    arithmetic,
    bessel,
    bitwise,
    comparison,
    complex_numbers,
    division,
    error_functions,
    exponentials,
    float_parts,
    gamma,
    hyperbolic,
    logarithms,
    powers,
    rounding,
    selection,
    ternary,
    trigonometry,
)
from refflow.ops.random import distributions
from refflow.ops.reductions import extrema, sums

backend.implements(copy)(copy_kernel)
backend.links[copy] = "x"
backend.implements(_chain)(partial(chain, backend.links))
pointwise(ranges._iota, "index")

pointwise(arithmetic._add, "x + y")
pointwise(arithmetic._add_scaled, "x + alpha * y")
pointwise(arithmetic._sub, "x - y")
pointwise(arithmetic._mul, "x * y")
pointwise(division._div, "x / y")
pointwise(division._floor_divide, "floored_quotient(x, y)", divides=True)
pointwise(division._trunc_divide, "truncated_quotient(x, y)", divides=True)
pointwise(division._remainder, "floored_remainder(x, y)", divides=True)
pointwise(division._fmod, "truncated_remainder(x, y)", divides=True)
pointwise(powers._pow, "power(x, y)")
pointwise(arithmetic._neg, "-x")
pointwise(arithmetic._abs, "magnitude(x)")
pointwise(arithmetic._sign, "(x > 0) - (x < 0)")

pointwise(comparison._eq, "x == y")
pointwise(comparison._ne, "x != y")
pointwise(comparison._lt, "x < y")
pointwise(comparison._le, "x <= y")
pointwise(comparison._gt, "x > y")
pointwise(comparison._ge, "x >= y")

pointwise(bitwise._bitwise_and, "x & y")
pointwise(bitwise._bitwise_or, "x | y")
pointwise(bitwise._bitwise_xor, "x ^ y")
pointwise(bitwise._bitwise_not, "complement(x)")

pointwise(bitwise._left_shift, "shifted_left(x, y)")
pointwise(bitwise._right_shift, "shifted_right(x, y)")
pointwise(division._gcd, "common_divisor(x, y)")
pointwise(division._lcm, "common_multiple(x, y)")

pointwise(float_parts._signbit, "signbit(float64(x))")
pointwise(float_parts._copysign, "copysign(x, y)")
pointwise(float_parts._exponent, "exponent_of(x)")
pointwise(float_parts._mantissa, "mantissa_of(x)")
pointwise(float_parts._ldexp, "times_power_of_two<T>(x, y)")
pointwise(float_parts._nextafter, "next_after<RESULT, T>(x, y)")
pointwise(complex_numbers._angle, "x < 0 ? T(PI) : is_nan(x) ? x : 0")

pointwise(selection._where, "condition ? x : y")
pointwise(selection._maximum, "maximum(x, y)")
pointwise(selection._minimum, "minimum(x, y)")
pointwise(selection._clamp, "minimum(maximum(x, low), high)")
pointwise(selection._heaviside, "x == 0 ? y : x > 0")
pointwise(
    ternary._lerp, "fabs(weight) < T(0.5) ? x + weight * (y - x) : y - (1 - weight) * (y - x)"
)
pointwise(distributions._bernoulli, "fraction < p")
pointwise(distributions._zero_gradient, "x")

pointwise(rounding._floor, "floor(x)")
pointwise(rounding._ceil, "ceil(x)")
pointwise(rounding._trunc, "trunc(x)")
pointwise(rounding._round, "rint(x)")
pointwise(rounding._frac, "x - trunc(x)")

pointwise(powers._reciprocal, "1 / x")
pointwise(powers._sqrt, "sqrt(x)")
pointwise(powers._rsqrt, "rsqrt(x)")
pointwise(exponentials._exp, "exp(x)")
pointwise(exponentials._expm1, "expm1(x)")
pointwise(logarithms._log, "log(x)")
pointwise(logarithms._log2, "log2(x)")
pointwise(logarithms._log1p, "log1p(x)")
pointwise(trigonometry._sin, "sin(x)")
pointwise(trigonometry._cos, "cos(x)")
pointwise(hyperbolic._tanh, "tanh(x)")
pointwise(exponentials._sigmoid, "logistic(x)")

pointwise(exponentials._exp2, "exp2(x)")
pointwise(logarithms._log10, "log10(x)")
pointwise(logarithms._logaddexp, "LOGADDEXP(x, y)")
pointwise(logarithms._logaddexp2, "log_add_exp2(x, y)")
pointwise(logarithms._xlogy, "XLOGY(x, y)")
pointwise(logarithms._xlog1py, "XLOG1PY(x, y)")
pointwise(logarithms._entr, "x < 0 ? lowest<T>() : x == 0 ? 0 : -x * log(x)")
pointwise(logarithms._logit, "LOGIT(p)")

pointwise(trigonometry._tan, "tan(x)")
pointwise(trigonometry._asin, "asin(x)")
pointwise(trigonometry._acos, "acos(x)")
pointwise(trigonometry._atan, "atan(x)")
pointwise(hyperbolic._sinh, "sinh(x)")
pointwise(hyperbolic._cosh, "cosh(x)")
pointwise(hyperbolic._asinh, "asinh(x)")
pointwise(hyperbolic._acosh, "acosh(x)")
pointwise(hyperbolic._atanh, "atanh(x)")
pointwise(trigonometry._atan2, "atan2(y, x)")
pointwise(trigonometry._hypot, "hypot(x, y)")
pointwise(trigonometry._sinc, "fabs(x) < T(1e-9) ? 1 : sinpi(x) / T(PI) / x")

pointwise(error_functions._erf, "erf(x)")
pointwise(error_functions._erfc, "erfc(x)")
pointwise(error_functions._erfinv, "erfinv(x)")
pointwise(error_functions._erfcx, "erfcx(x)")
pointwise(error_functions._ndtr, "normcdf(x)")
pointwise(error_functions._log_ndtr, "log_normal_cdf(x)")
pointwise(error_functions._ndtri, "normcdfinv(x)")
pointwise(gamma._lgamma, "lgamma(float64(x))")
pointwise(bessel._i0, "isinf(x) ? x - x : cyl_bessel_i0(x)")  # NaN, as in PyTorch
pointwise(bessel._i1, "isinf(x) ? x - x : cyl_bessel_i1(x)")

pointwise(relu._relu, "x < 0 ? 0 : x")
pointwise(relu._relu_backward, "result <= 0 ? 0 : grad")
pointwise(activations._gelu, "x * normcdf(x)")
pointwise(activations._gelu_tanh, "gelu_tanh(x)")
pointwise(activations._softplus, "SOFTPLUS(x, T(beta), T(threshold))")
pointwise(activations._logsigmoid, "LOGSIGMOID(x)")
pointwise(activations._elu, "ELU(x, T(alpha), T(scale), T(rate))")
pointwise(activations._mish, "x * tanh(LOG1P_EXP(x))")
pointwise(activations._tanhshrink, "tanh_shrink(x)")
pointwise(relu._hardsigmoid, "HARDSIGMOID(x)")
pointwise(relu._hardswish, "HARDSWISH(x)")

pointwise(elementwise_losses._binary_cross_entropy, "BINARY_CROSS_ENTROPY(p, y)")
pointwise(elementwise_losses._at_least, "maximum(x, least)")
pointwise(_gradient_alone, "0")
pointwise(embedding._scale_grad_by_freq, "rows")

reduction(sums._sum, "a + b", start="0")
reduction(sums._mean, "a + b", start="0", finish="a / n")
reduction(sums._prod, "a * b", start="1")
reduction(sums._any, "a || b", start="false")
reduction(sums._all, "a && b", start="true")
reduction(sums._xor, "a ^ b", start="0")
_EXPONENTIALS = {"term": "Exponentials<T>{x, 1}", "finish": "a.logarithm()"}
reduction(sums._logsumexp, "a + b", start="Total::none()", **_EXPONENTIALS)

reduction(extrema._amax, "maximum(a, b)", start="lowest<T>()")
reduction(extrema._amin, "minimum(a, b)", start="highest<T>()")
_POSITION = {"term": "indexed(x, i)", "finish": "a.index"}
reduction(extrema._argmax, "winner(a, b, a.value > b.value)", "nowhere(lowest<T>())", **_POSITION)
reduction(extrema._argmin, "winner(a, b, a.value < b.value)", "nowhere(highest<T>())", **_POSITION)
