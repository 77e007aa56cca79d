// Exponentials and logarithms of vectors of float32, and what follows from them.
//
// Each is within 4 ulp over its whole range, subnormals included. Polynomials are minimax fits over
// the reduced range. A lane's result never depends on the other lanes.
#pragma once

#include "kernels/common/lanes.h"
#include "series.h"

#define FIT(x, ...) SERIES(float, x, __VA_ARGS__)

// x = n ln 2 + rest, with |rest| <= ln 2 / 2.
typedef struct {
    Vector n, rest;
    Vector power;  // 2^(n + boost), if that is a normal number.
} Reduced;

INLINE Reduced reduce_by_ln2(Vector x, int boost) {
    float rounder = ROUNDER_32 + 127 + boost;
    Vector rounded = x * (float)M_LOG2E + rounder, n = rounded - rounder;
    return (Reduced){n, (x - n * LN2_HIGH_32) - n * LN2_LOW_32, (Vector)((IntVector)rounded << 23)};
}

// (e^r - 1 - r) / r^2.
INLINE Vector exp_remainder(Vector r) {
    return FIT(r, 0.49999997, 0.166665465, 0.0416674353, 0.00836625881, 0.00138706458);
}

INLINE Vector exp_near_zero(Vector r) { return (exp_remainder(r) * r + 1) * r + 1; }
INLINE Vector expm1_near_zero(Vector r) { return r + r * r * exp_remainder(r); }

// 2^n x, in two halves, since 2^n may itself overflow or be subnormal.
INLINE Vector times_two_to_the(Vector x, Vector n) {
    IntVector whole = __builtin_convertvector(n, IntVector), half = whole >> 1;
    return x * (Vector)((half + 127) << 23) * (Vector)((whole - half + 127) << 23);
}

#define LOWEST_EXPONENT (-109.f)  // Its exponential underflows float32 by far.

// e^(x + correction), where the correction holds digits that x has no room for.
INLINE Vector corrected_exp(Vector x, Vector correction) {
    Vector held = vector_at_most(vector_at_least(x, splat(LOWEST_EXPONENT)), splat(89));
    Reduced parts = reduce_by_ln2(held, 0);
    Vector rest = parts.rest + vector_pick(held == x, correction, splat(0));
    return times_two_to_the(exp_near_zero(rest), parts.n);
}

INLINE Vector vector_exp(Vector x) {
    if (__builtin_expect(in_any_lane(vector_fabs(x) > 87), 0)) return corrected_exp(x, splat(0));
    Reduced parts = reduce_by_ln2(x, 0);
    return exp_near_zero(parts.rest) * parts.power;
}

// Results that may be subnormal are computed 2^BOOST times too large, and scaled down last.
enum { BOOST = 32 };
#define UNBOOST 0x1p-32f

// e^x for x <= 0.
INLINE Vector vector_decay(Vector x) {
    Reduced parts = reduce_by_ln2(vector_at_least(x, splat(LOWEST_EXPONENT)), BOOST);
    return exp_near_zero(parts.rest) * parts.power * UNBOOST;
}

INLINE Vector vector_exp2(Vector x) {
    x = vector_at_most(vector_at_least(x, splat(-160)), splat(129));
    Vector n = (x + ROUNDER_32) - ROUNDER_32;
    return times_two_to_the(exp_near_zero((x - n) * (float)M_LN2), n);
}

INLINE Vector vector_expm1(Vector x) {
    Reduced parts = reduce_by_ln2(vector_at_most(vector_at_least(x, splat(-20)), splat(89)), -1);
    Vector small = expm1_near_zero(parts.rest), half = parts.power * small + (parts.power - 0.5f);
    return vector_copysign(vector_pick(parts.n == 0, small, half + half), x);
}

// This is written in terms of e^-|x|, which cannot overflow, so the lower tail stays accurate.
INLINE Vector vector_sigmoid(Vector x) {
    Vector e = vector_decay(-vector_fabs(x));
    return vector_pick(x < 0, e, splat(1)) / (1 + e);
}

// tanh |x| = e / (e + 2) for e = expm1(2 |x|), which does not cancel near 0.
INLINE Vector vector_tanh(Vector x) {
    Reduced parts = reduce_by_ln2(vector_at_most(2 * vector_fabs(x), splat(20)), 0);
    Vector e = parts.power * expm1_near_zero(parts.rest) + (parts.power - 1);
    return vector_copysign(e / (e + 2), x);
}

INLINE Vector vector_sinh(Vector x) {
    Vector e = vector_expm1(vector_fabs(x));
    return EXCEPT(vector_fabs(x) > 88, vector_copysign(0.5f * (e + e / (e + 1)), x), sinh(x[lane]));
}

INLINE Vector vector_cosh(Vector x) {
    Vector e = vector_exp(vector_fabs(x));
    return EXCEPT(vector_fabs(x) > 88, 0.5f * e + 0.5f / e, cosh(x[lane]));
}

// x = 2^n (1 + f), with 1 + f within a factor of sqrt 2 from 1.
typedef struct {
    Vector n, f;
} Factored;

// Factors a positive normal number.
INLINE Factored factor(Vector x) {
    IntVector n = ((IntVector)x - (int32_t)float32_bits((float)M_SQRT1_2)) >> 23;
    return (Factored){__builtin_convertvector(n, Vector), (Vector)((IntVector)x - (n << 23)) - 1};
}

// Factors any number. Where the logarithm is not finite, `n` is that logarithm.
INLINE Factored factor_any(Vector x) {
    IntVector is_normal = (x >= 0x1p-126f) & (x < INFINITY);
    if (__builtin_expect(!in_any_lane(~is_normal), 1)) return factor(x);
    Factored parts = factor(vector_pick(is_normal, x, x * 0x1p24f));
    Vector beyond = vector_pick(x == 0, splat(-INFINITY), vector_pick(x < 0, splat(NAN), x));
    Vector n = vector_pick(is_normal, parts.n, parts.n - 24);
    return (Factored){vector_pick((x > 0) & (x < INFINITY), n, beyond), parts.f};
}

INLINE Vector log1p_near_zero(Vector f) {
    Vector square = f * f;  // Two short chains of multiplications take less time than a long one.
    Vector even = FIT(square, -0.499999881, -0.250015467, -0.16610755, -0.132160977, -0.077733241);
    Vector odd = FIT(square, 0.333333224, 0.20002459, 0.141710073, 0.129698396);
    return f + square * (even + f * odd);
}

INLINE Vector vector_log(Vector x) {
    Factored parts = factor_any(x);
    return parts.n * (float)M_LN2 + log1p_near_zero(parts.f);
}

INLINE Vector vector_log2(Vector x) {
    Factored parts = factor_any(x);
    return parts.n + log1p_near_zero(parts.f) * (float)M_LOG2E;
}

INLINE Vector vector_log10(Vector x) { return vector_log(x) * (float)M_LOG10E; }

// The second term makes up for the rounding of 1 + x.
INLINE Vector vector_log1p(Vector x) {
    Vector sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return vector_copysign(vector_log(sum) + vector_pick(lost == lost, lost, splat(0)), x);
}

#define SQUARE_IS_FINITE 1e18f  // The square of any smaller number is finite.

INLINE Vector vector_asinh(Vector x) {
    Vector size = vector_fabs(x), excess = size + x * x / (1 + vector_sqrt(1 + x * x));
    return EXCEPT(size > SQUARE_IS_FINITE, vector_copysign(vector_log1p(excess), x),
                  asinh(x[lane]));
}

INLINE Vector vector_acosh(Vector x) {
    Vector above = vector_pick(x < 1, splat(NAN), x - 1);
    return EXCEPT(x > SQUARE_IS_FINITE, vector_log1p(above + vector_sqrt(above * (x + 1))),
                  acosh(x[lane]));
}

INLINE Vector vector_atanh(Vector x) {
    Vector size = vector_fabs(x);
    return vector_copysign(0.5f * vector_log1p(2 * size / (1 - size)), x);
}

// e^(y log |x|). The exponential magnifies the error of its argument, so that is found in float64.
INLINE Vector general_power(Vector x, Vector y) {
    Factored parts = factor(vector_fabs(x));
    float fs[LANES], ns[LANES], ys[LANES], high[LANES], low[LANES];
    store(fs, parts.f), store(ns, parts.n), store(ys, y);
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
        double s = fs[lane] / (2. + fs[lane]);  // log(1 + f) = 2 atanh s.
        double series = POLYNOMIAL(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13);
        double exponent = ys[lane] * (ns[lane] * M_LN2 + s * series);
        high[lane] = exponent;
        low[lane] = exponent - high[lane];
    }
    Vector size = vector_pick(x == 0, splat(0), corrected_exp(load(high), load(low)));
    Vector rounded = y + ROUNDER_32;
    IntVector is_whole = rounded - ROUNDER_32 == y,
              sign = (IntVector)x & ((IntVector)rounded << 31);
    Vector power = vector_pick(is_whole, (Vector)((IntVector)size | sign),
                               vector_pick(x < 0, splat(NAN), size));
    IntVector is_normal = (vector_fabs(x) >= 0x1p-126f) & (vector_fabs(x) < INFINITY);
    IntVector is_usual = (is_normal | ((x == 0) & (y > 0))) & (vector_fabs(y) < 0x1p22f);
    return EXCEPT(~is_usual, power, powf(x[lane], y[lane]));
}

INLINE Vector vector_pow(Vector x, Vector y) {
    Vector cube = x * x * x;
    if (!in_any_lane(y != 3)) return cube;
    Vector inverse = 1 / x;
    Vector simple = vector_pick(y > 0, vector_pick(y == 3, cube, vector_pick(y == 2, x * x, x)),
                                vector_pick(y == -1, inverse, inverse * inverse));
    IntVector is_simple = (y == 3) | (vector_fabs(y) == 2) | (vector_fabs(y) == 1);
    return in_any_lane(~is_simple) ? vector_pick(is_simple, simple, general_power(x, y)) : simple;
}
