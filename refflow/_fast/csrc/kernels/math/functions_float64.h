// The elementary functions of vectors of float64.
//
// Most come from glibc's vector math library, within 4 ulp, or else from libm one lane at a time.
#pragma once

#include "kernels/common/lanes.h"
#include "series.h"

#ifdef HAS_LIBMVEC
// These are the names that the x86 vector function ABI gives.
#if VECTOR_BYTES == 64
#define LIBMVEC(name) _ZGVeN8##name
#elif VECTOR_BYTES == 32
#define LIBMVEC(name) _ZGVdN4##name
#else
#define LIBMVEC(name) _ZGVbN2##name
#endif
#define FROM_LIBRARY(name)                                   \
    __attribute__((const)) Vector LIBMVEC(v_##name)(Vector); \
    INLINE Vector library_##name(Vector x) { return LIBMVEC(v_##name)(x); }
#define BINARY_FROM_LIBRARY(name)                                     \
    __attribute__((const)) Vector LIBMVEC(vv_##name)(Vector, Vector); \
    INLINE Vector library_##name(Vector x, Vector y) { return LIBMVEC(vv_##name)(x, y); }
#else
#define FROM_LIBRARY(name) \
    static inline Vector library_##name(Vector x) { return EACH_LANE(name(x[lane])); }
#define BINARY_FROM_LIBRARY(name)                             \
    static inline Vector library_##name(Vector x, Vector y) { \
        return EACH_LANE(name(x[lane], y[lane]));             \
    }
#endif

#define PLAIN(name)    \
    FROM_LIBRARY(name) \
    INLINE Vector vector_##name(Vector x) { return library_##name(x); }

// The library may lose the sign of a zero.
#define ODD(name)      \
    FROM_LIBRARY(name) \
    INLINE Vector vector_##name(Vector x) { return vector_pick(x == 0, x, library_##name(x)); }

// clang-format off
PLAIN(exp2) PLAIN(log) PLAIN(log2) PLAIN(log10) PLAIN(cos) PLAIN(acos)
PLAIN(cosh) PLAIN(acosh) PLAIN(erfc)
ODD(expm1) ODD(log1p) ODD(sin) ODD(tan) ODD(asin)
ODD(atan) ODD(sinh) ODD(tanh) ODD(asinh) ODD(atanh)
ODD(erf)
BINARY_FROM_LIBRARY(pow) BINARY_FROM_LIBRARY(atan2)
    // clang-format on

    INLINE Vector vector_atan2(Vector y, Vector x) {
    return library_atan2(y, x);
}

// The library leaves a negative base to libm, so small whole exponents are worth multiplying out.
INLINE Vector vector_pow(Vector x, Vector y) {
    IntVector is_simple = (y == 1) | (y == 2) | (y == 3) | (y == -1);
    Vector simple = vector_pick(y == 3, x * x * x, vector_pick(y == 2, x * x, x));
    if (in_any_lane(y == -1)) simple = vector_pick(y == -1, 1 / x, simple);
    return in_any_lane(~is_simple) ? vector_pick(is_simple, simple, library_pow(x, y)) : simple;
}

INLINE Vector vector_hypot(Vector x, Vector y) {
    Vector square = x * x + y * y;
    IntVector is_safe = ((square > 0x1p-900) & (square < INFINITY)) | ((x == 0) & (y == 0));
    return EXCEPT(~is_safe, vector_sqrt(square), hypot(x[lane], y[lane]));
}

#define FIT(x, ...) SERIES(double, x, __VA_ARGS__)

// 2^n, from n + ROUNDER_64.
INLINE Vector two_to_the(Vector rounded) { return (Vector)(((IntVector)rounded + 1023) << 52); }

// This is our own, since the library is slow where the result underflows, as it does under a mask.
// 2^n is applied in two halves, since it may itself overflow or be subnormal.
INLINE Vector vector_exp(Vector x) {
    x = vector_at_most(vector_at_least(x, splat(-746)), splat(710));
    Vector n = (x * M_LOG2E + ROUNDER_64) - ROUNDER_64;
    Vector r = (x - n * LN2_HIGH_64) - n * LN2_LOW_64, square = r * r;
    Vector even = FIT(square, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
    Vector odd =
        FIT(square, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
    Vector half = n * 0.5 + ROUNDER_64, other_half = n - (half - ROUNDER_64) + ROUNDER_64;
    return (1 + (r + square * (even + r * odd))) * two_to_the(half) * two_to_the(other_half);
}

INLINE Vector vector_decay(Vector x) { return vector_exp(x); }

// This is written in terms of e^-|x|, which cannot overflow, so the lower tail stays accurate.
INLINE Vector vector_sigmoid(Vector x) {
    Vector e = vector_exp(-vector_fabs(x));
    return vector_pick(x < 0, e, splat(1)) / (1 + e);
}

// The lower tail magnifies the rounding of x / sqrt 2 by x^2, so the lost digits are put back.
INLINE Vector vector_ndtr(Vector x) {
    const double root_low = -4.833646656726457e-17;  // 1 / sqrt 2 - M_SQRT1_2.
    Vector z = x * -M_SQRT1_2, lost = exact_multiply_add(x, splat(-M_SQRT1_2), -z) - x * root_low;
    Vector tail = 0.5 * vector_erfc(z);
    return vector_pick((z > 1) & (z < 30), tail - tail * (2 * z * lost), tail);
}

// Just before the result underflows, the probability alone has too few digits left.
INLINE Vector vector_gelu(Vector x) {
    return EXCEPT((x < -37) & (x > -39), x * vector_ndtr(x),
                  0.5L * x[lane] * erfcl(x[lane] * -0.707106781186547524400844362104849039L));
}

INLINE Vector vector_gelu_slope(Vector x) {
    return vector_ndtr(x) + x * NORMAL_PEAK * vector_exp(-0.5 * x * x);
}

INLINE Vector vector_gelu_tanh(Vector x) {
    return x * vector_sigmoid(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}

// Winitzki's approximation, good to 0.2%, then Halley's method, each step of which triples the
// number of correct digits. Near 1 the residual comes from erfc, where it does not cancel.
static inline Vector vector_erfinv(Vector y) {
    const double shape = 0.147;
    Vector size = vector_pick(vector_fabs(y) < 1, vector_fabs(y), splat(0.5));
    Vector w = -vector_log1p(-size * size), middle = 2 / (M_PI * shape) - w / 2;
    Vector x = vector_sqrt(w / shape / (vector_sqrt(middle * middle + w / shape) + middle));
    for (int step = 0; step < 3; step++) {
        if (step == 2 && !in_any_lane(x > 2.5)) break;  // Only the tails need a third.
        IntVector is_low = size < 0.5;
        Vector residual = vector_pick(is_low, in_any_lane(is_low) ? vector_erf(x) - size : x,
                                      in_any_lane(~is_low) ? (1 - size) - vector_erfc(x) : x);
        Vector next = x - residual / (M_2_SQRTPI * vector_exp(-x * x) + x * residual);
        x = step < 2 ? next : vector_pick(x > 2.5, next, x);
    }
    Vector beyond = vector_pick(vector_fabs(y) == 1, y * INFINITY, splat(NAN));
    return vector_pick(vector_fabs(y) < 1, vector_copysign(x, y), beyond);
}
