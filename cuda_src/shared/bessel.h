// The Bessel functions of order 0 and 1, and the Airy function.
//
// In C a `Vector` holds several float64 numbers, and short_names.h must be included first. In CUDA
// it holds one, and special.cuh defines the same names.
//
// Small arguments use the power series, and large ones Hankel's asymptotic series. The ratio of one
// term to the next is a constant once a loop is unrolled, so there are no tables.
#pragma once

#define DESCENDING(k, terms) UNROLLED for (int k = terms; k > 0; k--)

// The sum of z^k / (k! (k + n)!), times (x / 2)^n. With z = x^2 / 4 this is I, and with -z it is J.
INLINE Vector power_series(Vector x, Vector z, int n, int terms) {
    Vector sum = splat(1);
    DESCENDING(k, terms) sum = 1 + sum * (z * (1. / (k * (k + n))));
    return n ? sum * x * 0.5 : sum;
}

// The part of K or Y that has a logarithm: the same terms, each weighted by
// log(x / 2) + gamma - (H(k) + H(k + n)) / 2, where H is a harmonic number.
INLINE Vector logarithmic_series(Vector x, Vector z, int n, int terms) {
    Vector term = n ? x * 0.5 : splat(1), weight = log(x) + (0.57721566490153286 - M_LN2);
    Vector sum = term * (weight - 0.5 * n);
    double harmonic = 0;
    UNROLLED for (int k = 1; k <= terms; k++) {
        harmonic += 1. / k, term *= z * (1. / (k * (k + n)));
        sum += term * (weight - (harmonic + 0.5 * n / (k + 1)));
    }
    return sum;
}

// The ratio of the coefficients k and k - 1 of Hankel's series.
#define HANKEL(order, k) ((4. * (order) * (order) - (2. * (k) - 1) * (2. * (k) - 1)) / (8. * (k)))

INLINE Vector hankel_series(Vector inverse, double order, int terms) {
    Vector sum = splat(1);
    DESCENDING(k, terms) sum = 1 + sum * (inverse * HANKEL(order, k));
    return sum;
}

// P cos(x - pi / 4) - Q sin(x - pi / 4), with the phase turned back by some quarters, and times
// sqrt 2. Subtracting pi / 4 from a large x would lose the phase.
INLINE Vector hankel_wave(Vector x, double order, int quarters, int pairs) {
    Vector inverse = 1 / x, square = inverse * inverse, p = splat(1), q = splat(1);
    DESCENDING(k, pairs) {
        p = 1 - p * (square * (HANKEL(order, 2 * k - 1) * HANKEL(order, 2 * k)));
        q = 1 - q * (square * (HANKEL(order, 2 * k) * HANKEL(order, 2 * k + 1)));
    }
    q *= inverse * HANKEL(order, 1);
    Vector sine = sin(x), cosine = cos(x), along = cosine + sine, across = sine - cosine;
    Vector wave = quarters == 1 ? p * across + q * along : p * along - q * across;
    return quarters == 2 ? -wave : wave;
}

enum { FEW_TERMS = 12, MANY_TERMS = 36, FAR = 20 };  // FEW_TERMS are enough below 2.

#define SERIES_OF(series, x, z, n) \
    EITHER(x < 2, series(x, z, n, FEW_TERMS), series(x, z, n, MANY_TERMS))

// With `is_scaled`, it computes exp(-|x|) I(x).
INLINE Vector bessel_i(Vector signed_x, int n, bool is_scaled) {
    Vector x = fabs(signed_x), z = 0.25 * x * x;
    Vector y = EITHER(x < FAR, SERIES_OF(power_series, x, z, n),
                      hankel_series(-1 / x, n, 26) * NORMAL_PEAK / sqrt(x));
    if (is_scaled) {
        y = EITHER(x < FAR, y * exp(-x), y);
    } else if (in_any_lane(x >= FAR)) {
        Vector half = exp(x / 2);  // The exponential alone may overflow.
        y = pick(x < FAR, y, y * half * half);
    }
    return n ? copysign(y, signed_x) : y;
}

// exp(x) K(x) is the integral of 2 exp(-u^2) (1 + u^2 / x)^n / sqrt(2 x + u^2) from 0. Above x = 1,
// the trapezoid rule with this step is exact to the last digit.
INLINE Vector scaled_k_by_quadrature(Vector x, int n) {
    const double step = 0.22;
    Vector sum = splat(0), inverse = 1 / x;
    DESCENDING(k, 28) {
        double square = k * step * k * step;
        sum += (exp)(-square) * (n ? 1 + square * inverse : splat(1)) / sqrt(x + square / 2);
    }
    return (sum + 0.5 / sqrt(x)) * (M_SQRT2 * step);
}

// With `is_scaled`, it computes exp(x) K(x).
INLINE Vector bessel_k(Vector x, int n, bool is_scaled) {
    Vector y = EITHER(x <= 1, logarithmic_series(x, 0.25 * x * x, n, FEW_TERMS),
                      scaled_k_by_quadrature(x, n));
    y = pick(x <= 1, n ? 1 / x + y : -y, y);
    y = is_scaled ? EITHER(x <= 1, y * exp(x), y) : EITHER(x <= 1, y, y * exp(-x));
    return pick(x == 0, INFINITY, y);
}

INLINE Vector near_bessel_y(Vector x, int n) {
    Vector sum = SERIES_OF(logarithmic_series, x, -0.25 * x * x, n);
    return pick(x == 0, -INFINITY, M_2_PI * (n ? sum - 1 / x : sum));
}

// J, or Y if it is of the second kind. Between 2 and FAR the power series cancels, so float64 asks
// libm there. CUDA's is not accurate enough, so a GPU computes only narrower results.
INLINE Vector bessel_wave(Vector signed_x, int n, bool second_kind, bool is_float64) {
    Vector x = second_kind ? signed_x : fabs(signed_x);
    double near = is_float64 ? 2 : 14;
    Vector y = EITHER(
        x < near, second_kind ? near_bessel_y(x, n) : SERIES_OF(power_series, x, -0.25 * x * x, n),
        hankel_wave(x, n, n + second_kind, 13) * (M_2_SQRTPI / 2) / sqrt(x));
#ifndef __CUDA_ARCH__
    if (is_float64) y = EXCEPT((x >= near) & (x < FAR), y, (second_kind ? yn : jn)(n, x[lane]));
#endif
    return n && !second_kind ? y * copysign(1, signed_x) : y;
}

INLINE Vector near_airy(Vector x) {
    Vector cube = x * x * x, even = splat(1), odd = splat(1);
    DESCENDING(k, 26) {
        even = 1 + even * (cube * (1. / ((3 * k - 1) * 3 * k)));
        odd = 1 + odd * (cube * (1. / (3 * k * (3 * k + 1))));
    }
    return 0.35502805388781724 * even - 0.25881940379280680 * x * odd;  // Ai(0) and its slope.
}

INLINE Vector far_airy(Vector x) {
    Vector root = sqrt(fabs(x)), zeta = 2. / 3 * fabs(x) * root;
    Vector y = EITHER(x > 0, 0.5 * exp(-zeta) * hankel_series(1 / zeta, 1. / 3, 18),
                      M_SQRT1_2 * hankel_wave(zeta, 1. / 3, 0, 8));
    return pick(x == INFINITY, NAN, y * (M_2_SQRTPI / 2) / sqrt(root));
}

// Where the two series meet, they have about eight correct digits.
static Vector airy_for_float32(Vector x) {
    return EITHER(fabs(x) < 5.7, near_airy(x), far_airy(x));
}
