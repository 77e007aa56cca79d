// The pointwise kernels of complex numbers, whose parts have the type PART.
//
// KERNEL(name, signature, expression) calls its operands `x`, `y`, `z` and `factor`. A real operand
// or result is a `Complex` with only a real part. FUNCTION(name, expression, call) evaluates `call`
// on the C complex number `w` instead, wherever an operand or the result is too large, too small or
// not finite for the vector formula.

// clang-format off

#define COST 2
KERNEL(mul, "TTT", complex_mul(x, y))
KERNEL(div, "TTT", complex_div(x, y))
KERNEL(add_scaled, "TTTT", complex_add(x, complex_mul(z, y)))
KERNEL(reciprocal, "TT", complex_reciprocal(x))
KERNEL(addcmul, "TTTTT", complex_add(x, complex_mul(complex_mul(factor, y), z)))
KERNEL(abs, "RT", ((Complex){hypot(x.re, x.im)}))
KERNEL(angle, "RT", ((Complex){atan2(x.im, x.re)}))
KERNEL(from_parts, "TRR", ((Complex){x.re, y.re}))
KERNEL(sgn, "TT", direction(x))
KERNEL(tanh_backward, "TTT", times_conjugate(x, one_minus(complex_mul(y, y))))
KERNEL(sigmoid_backward, "TTT", times_conjugate(x, complex_mul(y, one_minus(y))))
KERNEL(lerp, "TTTT", complex_pick(squared_abs(z) < 0.25,
                                  complex_add(x, complex_mul(z, complex_sub(y, x))),
                                  complex_sub(y, complex_mul(one_minus(z), complex_sub(y, x)))))
#undef COST

#define COST 8
KERNEL(pow, "TTT", checked_power(x, y))
FUNCTION(exp, complex_exp(x), cexp(w))
FUNCTION(exp2, complex_exp(scaled(x, splat(M_LN2))), cexp(w * M_LN2))
FUNCTION(expm1, complex_expm1(x), cabs(w) < 1 ? w : cexp(w) - 1)
FUNCTION(log, complex_log(x), clog(w))
FUNCTION(log2, scaled(complex_log(x), splat(M_LOG2E)), clog(w) * M_LOG2E)
FUNCTION(log10, scaled(complex_log(x), splat(M_LOG10E)), clog(w) * M_LOG10E)
FUNCTION(log1p, complex_log1p(x), cabs(w) < 0.5 ? w : clog(1 + w))
FUNCTION(sqrt, complex_sqrt(x), csqrt(w))
KERNEL(rsqrt, "TT", complex_reciprocal(JOIN(sqrt_of, T)(x)))
KERNEL(sigmoid, "TT", complex_sigmoid(x))
FUNCTION(sinh, complex_sinh(x), csinh(w))
FUNCTION(cosh, complex_cosh(x), ccosh(w))
FUNCTION(tanh, complex_tanh(x), ctanh(w))
FUNCTION(sin, over_i(complex_sinh(times_i(x))), csin(w))
FUNCTION(cos, complex_cosh(times_i(x)), ccos(w))
FUNCTION(tan, over_i(complex_tanh(times_i(x))), ctan(w))
FUNCTION(asin, complex_asin(x), casin(w))
FUNCTION(acos, complex_acos(x), cacos(w))
FUNCTION(atan, over_i(complex_atanh(times_i(x))), catan(w))
FUNCTION(asinh, over_i(complex_asin(times_i(x))), casinh(w))
FUNCTION(acosh, complex_acosh(x), cacosh(w))
FUNCTION(atanh, complex_atanh(x), catanh(w))

#undef COST

// clang-format on

#define COST 1

// Addition needs no wider type, and treats the parts as twice as many real numbers.
PARTWISE(add, "TTT", xs[i] + ys[i])
PARTWISE(sub, "TTT", xs[i] - ys[i])
PARTWISE(neg, "TT", -xs[i])

COMPARISON(eq, true)
COMPARISON(ne, false)

static void JOIN(pointwise_where, T)(char *const *data, int64_t count, const double *unused) {
    const PART *xs = (const PART *)data[2], *ys = (const PART *)data[3];
    PART *results = (PART *)data[0];
    const boolean *conditions = (const boolean *)data[1];
    _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {
        PART x_re = xs[2 * i], x_im = xs[2 * i + 1], y_re = ys[2 * i], y_im = ys[2 * i + 1];
        results[2 * i] = conditions[i] ? x_re : y_re,
                    results[2 * i + 1] = conditions[i] ? x_im : y_im;
    }
}
EXPORT_LOOP(where, "TBTT")
#undef COST
