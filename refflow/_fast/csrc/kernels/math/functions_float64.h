// The float64 functions that libm lacks, or that are worth writing so that they vectorise.
#pragma once

#include "series.h"

// 2^n, from n + ROUNDER_64.
INLINE double two_to_the_64(double rounded) {
    return float64_from_bits((float64_bits(rounded) + 1023) << 52);
}

// 2^n is applied in two halves, since it may itself overflow or be subnormal.
INLINE double exp_float64(double x) {
    x = CLIP(x, -746., 710.);
    double n = (x * M_LOG2E + ROUNDER_64) - ROUNDER_64;
    double r = (x - n * LN2_HIGH_64) - n * LN2_LOW_64;
    double tail =
        POLYNOMIAL(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                   1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
    double half = n * 0.5 + ROUNDER_64, other_half = n - (half - ROUNDER_64) + ROUNDER_64;
    return (1 + (r + r * r * tail)) * two_to_the_64(half) * two_to_the_64(other_half);
}

INLINE double sigmoid_float64(double x) {
    double e = exp_float64(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
}

static inline double gelu_float64(double x) {
    // The tail magnifies the rounding of x / sqrt 2 by x^2, so that takes extra precision.
    if (x < -1) return 0.5L * x * erfcl(-x * 0.707106781186547524400844362104849039L);
    return 0.5 * x * erfc(-x * M_SQRT1_2);
}

INLINE double ndtr_float64(double x) { return 0.5 * erfc(-x * M_SQRT1_2); }

INLINE double gelu_slope_float64(double x) {
    return ndtr_float64(x) + x * NORMAL_PEAK * exp_float64(-0.5 * x * x);
}

INLINE double gelu_tanh_float64(double x) {
    return x * sigmoid_float64(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}

// Winitzki's approximation, good to 0.2%, then Halley's method, each step of which triples the
// number of correct digits. Near 1 the residual comes from erfc, where it does not cancel.
static inline double erfinv_float64(double y) {
    double size = fabs(y);
    if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
    if (size < 0x1p-30) return y / M_2_SQRTPI;

    const double shape = 0.147;
    double w = -log1p(-size * size), middle = 2 / (M_PI * shape) - w / 2;
    double x = sqrt(w / shape / (sqrt(middle * middle + w / shape) + middle));
    for (int step = 0; step < 3; step++) {
        double residual = size < 0.5 ? erf(x) - size : (1 - size) - erfc(x);
        x -= residual / (M_2_SQRTPI * exp(-x * x) + x * residual);
    }
    return copysign(x, y);
}
