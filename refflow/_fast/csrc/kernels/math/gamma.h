// The log-gamma function and the incomplete gamma functions, on vectors of float64.
#pragma once

#include "short_names.h"
// The shared header is written in those names.
#include "shared/zeta.h"

INLINE Vector stirling(Vector x) {
    Vector inverse = 1 / x;
    Vector series = FIT(inverse * inverse, 1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188,
                        -691. / 360360, 1. / 156);
    return (x - 0.5) * (log(x) - 1) +
           (inverse * series + 0.418938533204672742);  // (log 2pi - 1) / 2
}

// Near the roots 1 and 2 the shift cancels a few digits, which only float32 can spare.
static Vector lgamma_for_float32(Vector x) {
    Vector z = pick(x < 0, 1 - x, x), product = splat(1);
    for (int k = 0; k < SHIFT; k++) product *= z + (double)k;
    Vector y = stirling(pick(z < SHIFT, z + SHIFT, z)) - log(pick(z < SHIFT, product, 1));
    y = EITHER(x < 0, log(M_PI / fabs(sin(M_PI * (x - rint(x))))) - y, y);
    return pick(fabs(x) == INFINITY, INFINITY, pick((x == 1) | (x == 2), 0, y));
}

static Vector lgamma_for_float64(Vector x) {
    int sign;
    return EXCEPT(~(x >= SHIFT), stirling(at_least(x, SHIFT)), lgamma_r(x[lane], &sign));
}

// The regularized incomplete gamma function P(a, x), or Q = 1 - P if it is `upper`, as accurately
// as float32 needs. It is NaN where the iterations below would be slow or would cancel.
static Vector incomplete_gamma(Vector a, Vector x, bool upper) {
    IntVector is_covered = (a >= 1e-4) & (a <= 1e4) & (x >= 0) & (x < INFINITY);
    a = pick(is_covered, a, 1), x = pick(is_covered, x, 1);
    IntVector by_series = x < a + 4;
    if (upper) by_series &= (x < a + 1) | (a > 0.05);

    Vector term = 1 / a, sum = term;
    IntVector is_open = by_series;
    for (double k = 1; in_any_lane(is_open); k++, is_open &= term > 1e-13 * sum) {
        term *= x / (a + k), sum = pick(is_open, sum + term, sum);
    }
    // Legendre's continued fraction, by Lentz's method.
    Vector b = x + 1 - a, d = 1 / b, c = splat(1e300), fraction = d;
    is_open = ~by_series;
    for (double k = 1; in_any_lane(is_open); k++, is_open &= fabs(c * d - 1) > 1e-10) {
        Vector top = k * (a - k);
        b += 2, d = 1 / (top * d + b), c = b + top / c;
        fraction = pick(is_open, fraction * c * d, fraction);
    }
    Vector part = exp(a * log(x) - x - lgamma_for_float32(a)) * pick(by_series, sum, fraction);
    return pick(is_covered, pick(upper ? by_series : ~by_series, 1 - part, part), NAN);
}
