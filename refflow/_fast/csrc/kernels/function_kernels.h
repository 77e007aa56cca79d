// The pointwise kernels of floats that need a mathematical function or a constant.
//
// Each is one expression in its operands `x`, `y` and `z`, and in `a`, `b` and `c`, which are the
// primitive's attributes in order. `pick` stands for `?:`, which C lacks for vectors.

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

#define softplus(x) (at_least(x, 0) + log1p(decay(-fabs(x))))

UNARY(logit, pick(x < 0.25f, log(x / (1 - x)), log1p((2 * x - 1) / (1 - x))))
UNARY(entr, pick(x == 0, 0, pick(x < 0, -INFINITY, -x *log(x))))
BINARY(logaddexp, at_least(x, y) + pick(x == y, (T)M_LN2, log1p(decay(-fabs(x - y)))))
BINARY(xlogy, pick((x == 0) & (y == y), 0, (x * log(y))))
BINARY(xlog1py, pick((x == 0) & (y == y), 0, (x * log1p(y))))
BINARY(binary_cross_entropy, -y *at_least(log(x), -100) - (1 - y) * at_least(log1p(-x), -100))

// tanh(softplus(x)) is n / (n + 2) for n = e^x (e^x + 2).
INLINE Value JOIN(mish_gate, T)(Value x) {
    Value e = exp(at_most(x, 40)), n = e * (e + 2);
    return n / (n + 2);
}
#define mish_gate(x) JOIN(mish_gate, T)(x)
#define ramp(x) at_most(at_least((x + 3) / 6, 0), 1)

UNARY(gelu, gelu(x))
UNARY(gelu_tanh, gelu_tanh(x))
UNARY(silu, (x * sigmoid(x)))
UNARY(mish, (x * mish_gate(x)))
UNARY(softplus, pick(a *x > b, x, softplus(a *x) / a))
UNARY(logsigmoid, -softplus(-x))
UNARY(elu, b *pick(x > 0, x, a *expm1(c *x)))
UNARY(hardsigmoid, ramp(x))
UNARY(hardswish, (x * ramp(x)))
BINARY(leaky_relu, pick(x > 0, x, (x * y)))

// In a gradient, `x` is that of the result, and `y` is the input or the result that was saved.

INLINE Value JOIN(gelu_tanh_slope, T)(Value x) {
    Value inner = (T)GELU_SCALE * (x + (T)GELU_CUBIC * x * x * x);
    Value rate = (T)GELU_SCALE * (1 + (T)(3 * GELU_CUBIC) * x * x);
    return sigmoid(inner) * (1 + x * sigmoid(-inner) * rate);
}

BINARY(tanh_backward, (x * (1 - y * y)))
BINARY(sigmoid_backward, (x * (y * (1 - y))))
BINARY(gelu_backward, (x * gelu_slope(y)))
BINARY(gelu_tanh_backward, (x * JOIN(gelu_tanh_slope, T)(y)))
BINARY(silu_backward, (x * sigmoid(y) * (1 + y * sigmoid(-y))))
BINARY(mish_backward, (x * (mish_gate(y) + y * sigmoid(y) * (1 - mish_gate(y) * mish_gate(y)))))
BINARY(softplus_backward, pick(a *y > b, x, (x * sigmoid(a * y))))
BINARY(logsigmoid_backward, (x * sigmoid(-y)))
BINARY(elu_backward, (x * pick(y <= 0, a * b * c * exp(c * y), b)))
BINARY(hardsigmoid_backward, pick((y > -3) & (y < 3), x / 6, 0))
BINARY(hardswish_backward, pick(y <= -3, 0, pick(y < 3, (x * (y / 3 + 0.5f)), x)))
TERNARY(leaky_relu_backward, pick(y > 0, x, (x * z)))
