// The pointwise kernels of floats that need a mathematical function or a constant.
//
// Each is one expression. UNARY and BINARY call their operands `x` and `y`, NAMED lists them, and
// WITH_ATTRIBUTES also lists the primitive's attributes. shared/formulas.h explains `pick`, and has
// the formulas in capitals.

// clang-format off

UNARY(exp, exp(x))
UNARY(exp2, exp2(x))
UNARY(expm1, expm1(x))
UNARY(log, log(x))
UNARY(log2, log2(x))
UNARY(log10, log10(x))
UNARY(log1p, log1p(x))
UNARY(sin, sin(x))
UNARY(cos, cos(x))
UNARY(tan, tan(x))
UNARY(asin, asin(x))
UNARY(acos, acos(x))
UNARY(atan, atan(x))
UNARY(sinh, sinh(x))
UNARY(cosh, cosh(x))
UNARY(tanh, tanh(x))
UNARY(asinh, asinh(x))
UNARY(acosh, acosh(x))
UNARY(atanh, atanh(x))
UNARY(erf, erf(x))
UNARY(erfc, erfc(x))
UNARY(erfinv, erfinv(x))
UNARY(ndtr, ndtr(x))
UNARY(sigmoid, sigmoid(x))
BINARY(pow, pow(x, y))
BINARY(atan2, atan2(x, y))
BINARY(hypot, hypot(x, y))

UNARY(logit, LOGIT(x))
UNARY(entr, pick(x == 0, 0, pick(x < 0, -INFINITY, -x * log(x))))
BINARY(logaddexp, LOGADDEXP(x, y))
BINARY(xlogy, XLOGY(x, y))
BINARY(xlog1py, XLOG1PY(x, y))
NAMED(binary_cross_entropy, (p, target), BINARY_CROSS_ENTROPY(p, target))

// tanh(softplus(x)) is n / (n + 2) for n = e^x (e^x + 2).
INLINE Value JOIN(mish_gate, T)(Value x) {
    Value e = exp(at_most(x, 40)), n = e * (e + 2);
    return n / (n + 2);
}
#define mish_gate(x) JOIN(mish_gate, T)(x)

UNARY(gelu, gelu(x))
UNARY(gelu_tanh, gelu_tanh(x))
UNARY(silu, x * sigmoid(x))
UNARY(mish, x * mish_gate(x))
UNARY(logsigmoid, LOGSIGMOID(x))
UNARY(hardsigmoid, HARDSIGMOID(x))
UNARY(hardswish, HARDSWISH(x))
NAMED(leaky_relu, (x, slope), pick(x > 0, x, x * slope))
WITH_ATTRIBUTES(softplus, (x), (beta, threshold), SOFTPLUS(x, beta, threshold))
WITH_ATTRIBUTES(elu, (x), (alpha, scale, rate), ELU(x, alpha, scale, rate))

INLINE Value JOIN(gelu_tanh_slope, T)(Value x) {
    Value inner = (T)GELU_SCALE * (x + (T)GELU_CUBIC * x * x * x);
    Value rate = (T)GELU_SCALE * (1 + (T)(3 * GELU_CUBIC) * x * x);
    return sigmoid(inner) * (1 + x * sigmoid(-inner) * rate);
}

NAMED(tanh_backward, (grad, result), grad * (1 - result * result))
NAMED(sigmoid_backward, (grad, result), grad * (result * (1 - result)))
NAMED(gelu_backward, (grad, x), grad * gelu_slope(x))
NAMED(gelu_tanh_backward, (grad, x), grad * JOIN(gelu_tanh_slope, T)(x))
NAMED(silu_backward, (grad, x), grad * sigmoid(x) * (1 + x * sigmoid(-x)))
NAMED(mish_backward, (grad, x),
      grad * (mish_gate(x) + x * sigmoid(x) * (1 - mish_gate(x) * mish_gate(x))))
NAMED(logsigmoid_backward, (grad, x), grad * sigmoid(-x))
NAMED(hardsigmoid_backward, (grad, x), pick((x > -3) & (x < 3), grad / 6, 0))
NAMED(hardswish_backward, (grad, x), pick(x <= -3, 0, pick(x < 3, grad * (x / 3 + 0.5f), grad)))
NAMED(leaky_relu_backward, (grad, x, slope), pick(x > 0, grad, grad * slope))
WITH_ATTRIBUTES(softplus_backward, (grad, x), (beta, threshold),
                pick(beta * x > threshold, grad, grad * sigmoid(beta * x)))
WITH_ATTRIBUTES(elu_backward, (grad, x), (alpha, scale, rate),
                grad * pick(x <= 0, alpha * scale * rate * exp(rate * x), scale))

// clang-format on
