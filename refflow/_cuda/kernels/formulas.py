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
from refflow.ops.nn import activations, embedding, relu, seeded_dropout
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

pointwise(arithmetic._add, "x + y", takes_complex=True)
pointwise(arithmetic._add_scaled, "x + alpha * y", takes_complex=True)
pointwise(arithmetic._sub, "x - y", takes_complex=True)
pointwise(arithmetic._mul, "x * y", takes_complex=True)
pointwise(division._div, "x / y", takes_complex=True)
pointwise(division._floor_divide, "floored_quotient(x, y)", divides=True)
pointwise(division._trunc_divide, "truncated_quotient(x, y)", divides=True)
pointwise(division._remainder, "floored_remainder(x, y)", divides=True)
pointwise(division._fmod, "truncated_remainder(x, y)", divides=True)
pointwise(powers._pow, "power(x, y)")
pointwise(arithmetic._neg, "-x", takes_complex=True)
pointwise(arithmetic._abs, "magnitude(x)", takes_complex=True)
pointwise(arithmetic._sign, "(x > 0) - (x < 0)")
pointwise(arithmetic._sgn, "x == T(0) ? T(0) : x / T(magnitude(x))", takes_complex=True)

pointwise(comparison._isinf, "magnitude(x) == highest<float64>()")
pointwise(comparison._isfinite, "magnitude(x) < highest<float64>()")
pointwise(comparison._eq, "x == y", takes_complex=True)
pointwise(comparison._ne, "x != y", takes_complex=True)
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
pointwise(float_parts._nan_to_num, "is_nan(x) ? nan : !isinf(x) ? x : x > 0 ? high : low")
pointwise(float_parts._nextafter, "next_after<RESULT, T>(x, y)")
pointwise(complex_numbers._angle, "angle(x)", takes_complex=True)
pointwise(complex_numbers._from_parts, "T(real, imag)", takes_complex=True)

pointwise(selection._where, "condition ? x : y", takes_complex=True)
pointwise(selection._maximum, "maximum(x, y)")
pointwise(selection._minimum, "minimum(x, y)")
pointwise(selection._fmax, "x >= y || is_nan(y) ? x : y")
pointwise(selection._fmin, "x <= y || is_nan(y) ? x : y")
pointwise(selection._clamp, "minimum(maximum(x, low), high)")
pointwise(selection._heaviside, "x == 0 ? y : x > 0")
pointwise(
    ternary._lerp, "fabs(weight) < T(0.5) ? x + weight * (y - x) : y - (1 - weight) * (y - x)"
)
pointwise(ternary._addcmul, "x + value * y * z", takes_complex=True)
pointwise(ternary._addcdiv, "x + value * y / z", takes_complex=True)
pointwise(distributions._bernoulli, "fraction < p")
pointwise(distributions._zero_gradient, "x")

pointwise(rounding._floor, "floor(x)")
pointwise(rounding._ceil, "ceil(x)")
pointwise(rounding._trunc, "trunc(x)")
pointwise(rounding._round, "rint(x)")
pointwise(rounding._frac, "x - trunc(x)")

pointwise(powers._reciprocal, "T(1) / x", takes_complex=True)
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

pointwise(activations._silu, "x * sigmoid(x)")
pointwise(relu._leaky_relu, "LEAKY_RELU(x, slope)")
pointwise(relu._hardtanh, "minimum(maximum(x, low), high)")
pointwise(relu._threshold, "x <= limit ? value : x")
pointwise(relu._hardshrink, "fabs(x) <= width ? 0 : x")
pointwise(relu._softshrink, "fabs(x) <= width ? 0 : x - copysign(width, x)")
pointwise(seeded_dropout._seeded_dropout, "x * (is_kept(index, seed, p) ? T(1 / (1 - p)) : 0)")

pointwise(hyperbolic._tanh_backward, "TANH_BACKWARD(grad, result)")
pointwise(exponentials._sigmoid_backward, "SIGMOID_BACKWARD(grad, result)")
pointwise(activations._gelu_backward, "grad * gelu_slope(x)")
pointwise(activations._gelu_tanh_backward, "GELU_TANH_BACKWARD(grad, x)")
pointwise(activations._silu_backward, "SILU_BACKWARD(grad, x)")
pointwise(activations._mish_backward, "MISH_BACKWARD(grad, x, tanh(LOG1P_EXP(x)))")
pointwise(activations._logsigmoid_backward, "grad * sigmoid(-x)")
pointwise(activations._softplus_backward, "SOFTPLUS_BACKWARD(grad, x, T(beta), T(threshold))")
pointwise(activations._elu_backward, "ELU_BACKWARD(grad, x, T(alpha), T(scale), T(rate))")
pointwise(relu._leaky_relu_backward, "LEAKY_RELU_BACKWARD(grad, x, slope)")
pointwise(relu._hardtanh_backward, "x <= low || x >= high ? 0 : grad")
pointwise(relu._shrink_backward, "fabs(x) <= width ? 0 : grad")
pointwise(relu._hardsigmoid_backward, "HARDSIGMOID_BACKWARD(grad, x)")
pointwise(relu._hardswish_backward, "HARDSWISH_BACKWARD(grad, x)")

pointwise(elementwise_losses._binary_cross_entropy, "BINARY_CROSS_ENTROPY(p, y)")
pointwise(elementwise_losses._logistic_loss, "LOGISTIC_LOSS(x, positive, target)")
pointwise(elementwise_losses._squared_error, "(x - y) * (x - y)")
pointwise(elementwise_losses._squared_error_backward, "2 * (x - y) * grad")
pointwise(elementwise_losses._smooth_l1, "SMOOTH_L1(x, y, width)")
pointwise(elementwise_losses._smooth_l1_backward, "SMOOTH_L1_BACKWARD(grad, x, y, width)")
pointwise(elementwise_losses._at_least, "maximum(x, least)")
pointwise(_gradient_alone, "0")
pointwise(embedding._scale_grad_by_freq, "rows")

reduction(sums._sum, "a + b", start="0", takes_complex=True)
reduction(sums._mean, "a + b", start="0", finish="a / n", takes_complex=True)
reduction(sums._integer_sum, "a + b", start="0", term="int64(x)")
reduction(sums._nansum, "a + b", start="0", term="is_nan(x) ? 0 : x")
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
