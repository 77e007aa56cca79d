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
BINARY(logaddexp2, at_least(x, y) + pick(x == y, 1, log1p(exp2(-fabs(x - y))) * (T)M_LOG2E))
UNARY(angle, pick(x < 0, (T)M_PI, pick(x == x, 0, x)))
UNARY(spherical_bessel_j0, pick(x == 0, 1, pick(fabs(x) == INFINITY, 0, sin(x) / x)))

// The integer part is removed first, because pi x is rounded and x - whole is exact.
INLINE Vector sinc(Vector x) {
    Vector whole = rint(x), sine = sin((T)M_PI * (x - whole));
    sine = pick(2 * rint(whole / 2) == whole, sine, -sine);
    return pick(fabs(x) < 1e-9f, 1, sine * (T)M_1_PI / x);
}
UNARY(sinc, sinc(x))

// x - q y is exact while the quotient q is small enough to be a whole number in a `Real`.
INLINE Vector truncated_remainder(Vector x, Vector y) {
    Vector quotient = rint(fabs(x / y)), rest = exact_multiply_add(-quotient, fabs(y), fabs(x));
    IntVector is_usual = (quotient < (REAL_BYTES == 4 ? 0x1p22f : 0x1p51f)) & (fabs(y) < INFINITY);
    rest = copysign(pick(rest < 0, rest + fabs(y), rest), x);
    return EXCEPT(~is_usual, rest, fmod(x[lane], y[lane]));
}

// Whether rounding down differs from rounding towards zero, given the latter's remainder.
INLINE IntVector opposes(Vector rest, Vector y) { return (rest != 0) & ((rest < 0) ^ (y < 0)); }

INLINE Vector floored_remainder(Vector x, Vector y) {
    Vector rest = truncated_remainder(x, y);
    return pick(opposes(rest, y), rest + y, rest);
}

// floor(x / y) would be off by one wherever the quotient rounds up to a whole number.
INLINE Vector floored_quotient(Vector x, Vector y) {
    Vector rest = truncated_remainder(x, y);
    Vector nearly_whole = (x - rest) / y - pick(opposes(rest, y), 1, 0), whole = rint(nearly_whole);
    whole = pick(whole - nearly_whole == 0.5f, whole - 1, whole);
    return pick(y == 0, x / y, pick(nearly_whole == 0, copysign(0, x / y), whole));
}

BINARY(fmod, truncated_remainder(x, y))
BINARY(remainder, floored_remainder(x, y))
BINARY(floor_divide, floored_quotient(x, y))

// The power is applied in three steps, since it may overflow or underflow by itself.
INLINE Vector times_power_of_two(Vector x, Vector y) {
    T limit = REAL_BYTES == 4 ? 300 : 2200;
    Vector held = at_most(at_least(y, -limit), limit), third = rint(held / 3);
    Vector step = exp2(third), scaled = x * step * step * exp2(held - 2 * third);
    return EITHER(fabs(y) < 60, x * exp2(y), pick(fabs(y) == INFINITY, x * exp2(y), scaled));
}
BINARY(ldexp, times_power_of_two(x, y))

NAMED(logistic_loss, (x, positive, target), LOGISTIC_LOSS(x, positive, target))
NAMED(logistic_slope, (x, positive, target), ({
    Vector small = decay(-fabs(x));
    ((1 - target) * pick(x < 0, small, 1) - positive * pick(x < 0, 1, small)) / (1 + small);
}))
NAMED(binary_cross_entropy, (p, target), BINARY_CROSS_ENTROPY(p, target))

// tanh(softplus(x)) is n / (n + 2) for n = e^x (e^x + 2).
INLINE Vector mish_gate(Vector x) {
    Vector e = exp(at_most(x, 40)), n = e * (e + 2);
    return n / (n + 2);
}

// Near 0 the difference cancels. There tanh(x) is x / (1 + top / bottom), by Lambert's fraction.
INLINE Vector tanhshrink(Vector x) {
    Vector top = splat(0), bottom = splat(1), square = at_most(x * x, 1);
    _Pragma("GCC unroll 10") for (int odd = REAL_BYTES == 4 ? 11 : 21; odd > 1; odd -= 2) {
        Vector next = (T)odd * bottom + top;
        top = square * bottom, bottom = next;
    }
    return EITHER(fabs(x) < 1, x * (top / (bottom + top)), x - tanh(x));
}

UNARY(tanhshrink, tanhshrink(x))
UNARY(gelu, gelu(x))
UNARY(gelu_tanh, gelu_tanh(x))
NAMED(gated, (x, gate), x * sigmoid(gate))
UNARY(silu, x * sigmoid(x))
UNARY(mish, x * mish_gate(x))
UNARY(logsigmoid, LOGSIGMOID(x))
UNARY(hardsigmoid, HARDSIGMOID(x))
UNARY(hardswish, HARDSWISH(x))
NAMED(leaky_relu, (x, slope), LEAKY_RELU(x, slope))
WITH_ATTRIBUTES(softplus, (x), (beta, threshold), SOFTPLUS(x, beta, threshold))
WITH_ATTRIBUTES(elu, (x), (alpha, scale, rate), EITHER(x > 0, scale * x, ELU(x, alpha, scale, rate)))

NAMED(tanh_backward, (grad, result), TANH_BACKWARD(grad, result))
NAMED(sigmoid_backward, (grad, result), SIGMOID_BACKWARD(grad, result))
NAMED(gelu_backward, (grad, x), grad * gelu_slope(x))
NAMED(gelu_tanh_backward, (grad, x), GELU_TANH_BACKWARD(grad, x))
NAMED(gate_backward, (grad, x, gate), ({
    Vector small = decay(-fabs(gate));
    grad * x * (small / ((1 + small) * (1 + small)));
}))
NAMED(silu_backward, (grad, x), SILU_BACKWARD(grad, x))
NAMED(mish_backward, (grad, x), MISH_BACKWARD(grad, x, mish_gate(x)))
NAMED(logsigmoid_backward, (grad, x), grad * sigmoid(-x))
NAMED(hardsigmoid_backward, (grad, x), HARDSIGMOID_BACKWARD(grad, x))
NAMED(hardswish_backward, (grad, x), HARDSWISH_BACKWARD(grad, x))
NAMED(leaky_relu_backward, (grad, x, slope), LEAKY_RELU_BACKWARD(grad, x, slope))
WITH_ATTRIBUTES(softplus_backward, (grad, x), (beta, threshold),
                SOFTPLUS_BACKWARD(grad, x, beta, threshold))
WITH_ATTRIBUTES(elu_backward, (grad, x), (alpha, scale, rate),
                ELU_BACKWARD(grad, x, alpha, scale, rate))

// clang-format on
