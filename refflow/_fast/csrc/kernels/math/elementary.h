// Elementary functions of one float32, written without branches or calls so that a plain loop over
// them vectorises. Each is within 4 ulp over its whole range, subnormals included.
#pragma once

#include <tgmath.h>

#include "series.h"

// 2^n, from n + ROUNDER.
INLINE float two_to_the_32(float rounded) {
    return float32_from_bits((float32_bits(rounded) + 127) << 23);
}

// With x = n ln 2 + r and |r| <= ln 2 / 2, gives n, and e^r - 1 from its Taylor series.
INLINE float reduced_expm1_float32(float x, float *n) {
    *n = (x * (float)M_LOG2E + ROUNDER_32) - ROUNDER_32;
    float r = (x - *n * LN2_HIGH_32) - *n * LN2_LOW_32;
    return r + r * r * POLYNOMIAL(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
}

// 2^n is applied in two halves, since it may itself overflow or be subnormal.
INLINE float exp_float32(float x) {
    float n, mantissa = 1 + reduced_expm1_float32(CLIP(x, -105.f, 89.f), &n);
    float half = n * 0.5f + ROUNDER_32, other_half = n - (half - ROUNDER_32) + ROUNDER_32;
    return mantissa * two_to_the_32(half) * two_to_the_32(other_half);
}

// tanh |x| = e / (e + 2) for e = expm1(2 |x|), which does not cancel near 0.
INLINE float tanh_float32(float x) {
    float doubled = 2 * fabs(x), n;
    float reduced = reduced_expm1_float32(doubled > 20 ? 20 : doubled, &n);
    float scale = two_to_the_32(n + ROUNDER_32);
    float e = scale * reduced + (scale - 1);
    return copysign(e / (e + 2), x);
}

// This is written in terms of e^-|x|, which cannot overflow, so the lower tail stays accurate.

INLINE float sigmoid_float32(float x) {
    float e = exp_float32(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
}
