// The derivatives of the log-gamma function, and the Hurwitz zeta function. See bessel.h for what a
// `Vector` is.
//
// Each shifts its argument up by a recurrence until an asymptotic series converges, and reflects a
// negative one.
#pragma once

#define SHIFT 10

static Vector digamma(Vector x) {
    Vector z = pick(x < 0, 1 - x, x), shifted = pick(z < SHIFT, z + SHIFT, z);
    Vector inverse = 1 / shifted, square = inverse * inverse;
    Vector y = -0.5 * inverse - square * FIT(square, 1. / 12, -1. / 120, 1. / 252, -1. / 240,
                                             1. / 132, -691. / 32760, 1. / 12);
    // The terms 1 / (z + k) are added in pairs, from the smallest.
    Vector sum = splat(0);
    for (double k = SHIFT - 2; k >= 2; k -= 2)
        sum += (2 * z + (2 * k + 1)) / ((z + k) * (z + (k + 1)));
    y = pick(z < SHIFT, ((log(shifted) - sum + y) - 1 / (z + 1)) - 1 / z, log(shifted) + y);
    Vector offset = x - rint(x);
    return EITHER(x < 0, pick(offset == 0, NAN, y - M_PI / tan(M_PI * offset)), y);
}

// x^-s. `whole` is s if that is a small integer, and otherwise 0.
INLINE Vector inverse_power(Vector x, Vector s, int whole) {
    if (!whole) return library_pow(x, -s);
    Vector inverse = 1 / x, power = inverse;
    for (int i = 1; i < whole; i++) power *= inverse;
    return power;
}

// The Euler-Maclaurin formula, for s > 1 and q > 0.
static Vector positive_zeta(Vector s, Vector q, int whole) {
    // The Bernoulli numbers B(2k), divided by (2k)!.
    static const double factors[] = {1. / 12,
                                     1. / -720,
                                     1. / 30240,
                                     1. / -1209600,
                                     1. / 47900160,
                                     -691. / 1307674368000,
                                     1. / 74724249600,
                                     -3.3896802963225827e-13,
                                     8.586062056277845e-15,
                                     -2.174868698558062e-16,
                                     5.50900282836023e-18,
                                     -1.3954464685812523e-19};
    Vector w = q + (SHIFT - 1), inverse = 1 / w, last = inverse_power(w, s, whole), series = {0};
    for (int k = 11; k >= 0; k--) {
        series =
            factors[k] + series * ((s + (2. * k + 1)) * inverse * (s + (2. * k + 2)) * inverse);
    }
    Vector sum = pick(last == 0, 0, last * (w / (s - 1) + (0.5 + series * s * inverse)));
    // The integral is not negligible where w^-s underflows and w^(1 - s) does not.
    sum = EITHER((last < 0x1p-1000) & (w > 1e9), library_pow(w, 1 - s) / (s - 1), sum);
    for (double k = SHIFT - 2; k >= 0; k--) sum += inverse_power(q + k, s, whole);
    return sum;
}

// The terms below 0, mirrored, are the difference of two zeta values.
static Vector zeta(Vector s, Vector q, int whole) {
    if (!in_any_lane(s >= 1) && !in_any_lane(s != s)) return splat(NAN);
    Vector nearest = rint(q), below = pick(nearest > q, nearest - 1, nearest);
    IntVector is_mirrored = (q < 0) & (q != below);
    Vector y = positive_zeta(s, pick(is_mirrored, q - below, pick(q <= 0, 1, q)), whole);
    if (in_any_lane(is_mirrored)) {
        Vector terms = positive_zeta(s, pick(is_mirrored, (below + 1) - q, 1), whole) -
                       positive_zeta(s, 1 + fabs(q), whole);
        Vector mirrored = y + pick(2 * rint(s / 2) == s, terms, -terms);
        y = pick(is_mirrored, pick(rint(s) == s, mirrored, NAN), y);
    }
    y = pick((q <= 0) & (q == below), INFINITY, y);
    return pick(s == 1, INFINITY, pick(s < 1, NAN, y));
}

static Vector polygamma(Vector x, double n) {
    double factor = fmod(n, 2) ? 1 : -1;
    for (int k = 2; k <= n && isfinite(factor); k++) factor *= k;
    Vector y = factor * zeta(splat(n + 1), x, n < 4 ? n + 1 : 0);
    return n == 1 ? pick(x == -INFINITY, NAN, y) : y;
}
