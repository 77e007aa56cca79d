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

// The series of P(a, x), without its factor x^a exp(-x) / gamma(a), in the lanes that are open.
static Vector lower_series(Vector a, Vector x, IntVector is_open, double tolerance) {
    Vector term = 1 / a, sum = term;
    for (double k = 1; in_any_lane(is_open); k++, is_open &= term > tolerance * sum) {
        term *= x / (a + k), sum = pick(is_open, sum + term, sum);
    }
    return sum;
}

// The regularized incomplete gamma function P(a, x), or Q = 1 - P if it is `upper`, as accurately
// as float32 needs. It is NaN where the iterations below would be slow or would cancel.
static Vector incomplete_gamma_for_float32(Vector a, Vector x, bool upper) {
    IntVector is_covered = (a >= 1e-4) & (a <= 1e4) & (x >= 0) & (x < INFINITY);
    a = pick(is_covered, a, 1), x = pick(is_covered, x, 1);
    IntVector by_series = x < a + 4;
    if (upper) by_series &= (x < a + 1) | (a > 0.05);

    Vector sum = lower_series(a, x, by_series, 1e-13);
    // Legendre's continued fraction, by Lentz's method.
    Vector b = x + 1 - a, d = 1 / b, c = splat(1e300), fraction = d;
    IntVector is_open = ~by_series;
    for (double k = 1; in_any_lane(is_open); k++, is_open &= fabs(c * d - 1) > 1e-10) {
        Vector top = k * (a - k);
        b += 2, d = 1 / (top * d + b), c = b + top / c;
        fraction = pick(is_open, fraction * c * d, fraction);
    }
    Vector part = exp(a * log(x) - x - lgamma_for_float32(a)) * pick(by_series, sum, fraction);
    return pick(is_covered, pick(upper ? by_series : ~by_series, 1 - part, part), NAN);
}

// The same for float64. It is NaN for a large `a`, where the factor's logarithm would cancel.
static Vector incomplete_gamma_for_float64(Vector a, Vector x, bool upper) {
    IntVector is_covered = (a > 0x1p-1000) & (a <= 8) & (x > 0) & (x < INFINITY);
    IntVector is_at_zero = (x == 0) & (a > 0);
    a = pick(is_covered, a, 1), x = pick(is_covered, x, 1);
    // The logarithm of gamma(1 + a), with a rough digamma to make up for the rounding of 1 + a.
    Vector next = 1 + a, logarithm = lgamma_for_float64(next) +
                                     (a - (next - 1)) * log(next - 0.43854051643311483);
    Vector power = a * log(x) - logarithm, factor = a * exp(power - x);
    IntVector by_fraction = (x > 2) & (x > a), by_difference = upper ? (x <= 1) & (a < 1) : a < 0;
    if (upper) by_fraction |= (x > 1) & (x > a);

    Vector y = factor * lower_series(a, x, ~by_fraction & ~by_difference, 1e-17);
    y = upper ? 1 - y : y;
    if (in_any_lane(
            by_fraction)) {  // Evaluated backwards, the fraction gathers no rounding errors.
        Vector rest = splat(0), depth = pick(by_fraction, 12 + 110 / x, 0);
        for (double k = (int)largest_lane(depth); k > 0; k--)
            rest = pick(depth >= k, k * (a - k) / (x + (2 * k + 1) - a + rest), 0);
        Vector q = factor / (x + 1 - a + rest);
        y = pick(by_fraction, upper ? q : 1 - q, y);
    }
    if (in_any_lane(by_difference)) {  // 1 - P would cancel, so the first term is taken apart.
        Vector term = splat(1), sum = splat(0);
        for (double k = 1; k <= 18; k++) term *= x * (-1 / k), sum += term / (a + k);
        y = pick(by_difference, -expm1(power) - a * exp(power) * sum, y);
    }
    return pick(is_covered, at_most(y, 1), pick(is_at_zero, (double)upper, NAN));
}
