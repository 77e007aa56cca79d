// The tails of the normal distribution and its inverse, on vectors of float64.
#pragma once

#include "short_names.h"

// exp(x^2) erfc(x). The exponential would magnify the rounding of x^2, so that is put back.
static Vector erfcx(Vector x) {
    Vector square = x * x, lost = pick(x < -27, 0, exact_multiply_add(x, x, -square));
    return EITHER(x < 26, exp(square) * erfc(x) * (1 + lost),
                  FIT(-0.5 / square, 1, 1, 3, 15, 105, 945, 10395, 135135) * (M_2_SQRTPI / 2) / x);
}

static Vector log_ndtr(Vector x) {
    return EITHER(x < -1, log(0.5 * erfcx(x * -M_SQRT1_2)) - 0.5 * x * x, log1p(-ndtr(-x)));
}

// Far in a tail, 2 p - 1 has lost the digits of p. There Newton's method solves log_ndtr(x) = log p
// from the leading terms of the asymptotic series, and Halley's correction speeds it up.
static Vector lower_quantile(Vector p) {
    Vector target = log(p), x = -sqrt(-2 * target - log(-4 * M_PI * target) * 0.9);
    for (int step = 0; step < 3; step++) {
        Vector scaled = 0.5 * erfcx(x * -M_SQRT1_2), slope = NORMAL_PEAK / scaled;
        Vector change = (log(scaled) - 0.5 * x * x - target) / slope;
        x -= change / (1 + 0.5 * change * (x + slope));
    }
    return pick(p == 0, -INFINITY, x);
}

static Vector ndtri(Vector p, bool is_float64) {
    Vector tail = at_most(p, 1 - p);
    IntVector is_far = (tail >= 0) & (tail < (is_float64 ? 0.05 : 1e-4));
    return EITHER(is_far, copysign(lower_quantile(pick(is_far, tail, 0.01)), p - 0.5),
                  M_SQRT2 * erfinv_in_steps(pick(p < 0, NAN, 2 * p - 1), 1 + is_float64));
}
