// The special functions, for arrays of type T. They compute in float64 for either type.

// clang-format off

#define IS_FLOAT64 (sizeof(T) == 8)

UNARY(lgamma, IS_FLOAT64 ? lgamma_for_float64(x) : lgamma_for_float32(x))
UNARY(digamma, digamma(x))
WITH_ATTRIBUTES(polygamma, (x), (n), polygamma(x, n))
NAMED(zeta, (s, q), zeta(s, q, 0))
WITH_ATTRIBUTES(mvlgamma, (x), (p), ({
    Vector sum = splat(p * (p - 1) / 4 * __builtin_log(M_PI));
    for (double i = 0; i < p; i++) sum += JOIN(lgamma_for, T)(x - i / 2);
    sum;
}))
NAMED(igamma, (shape, x), JOIN(incomplete_gamma_for, T)(shape, x, false))
NAMED(igammac, (shape, x), JOIN(incomplete_gamma_for, T)(shape, x, true))

UNARY(erfcx, erfcx(x))
UNARY(log_ndtr, log_ndtr(x))
UNARY(ndtri, ndtri(x))

UNARY(i0, bessel_i0(x, false))
UNARY(i0e, bessel_i0(x, true))
UNARY(i1, bessel_i1(x, false))
UNARY(i1e, bessel_i1(x, true))
UNARY(modified_bessel_k0, bessel_k0(x, false))
UNARY(modified_bessel_k1, bessel_k1(x, false))
UNARY(scaled_modified_bessel_k0, bessel_k0(x, true))
UNARY(scaled_modified_bessel_k1, bessel_k1(x, true))
UNARY(bessel_j0, bessel_j0(x, IS_FLOAT64))
UNARY(bessel_j1, bessel_j1(x, IS_FLOAT64))
UNARY(bessel_y0, bessel_y0(x, IS_FLOAT64))
UNARY(bessel_y1, bessel_y1(x, IS_FLOAT64))

// clang-format on
