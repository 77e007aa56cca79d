// The rarer special functions and the orthogonal polynomials, all computed in float64.
#pragma once

#include "pointwise/formulas.cuh"

// The names that the shared headers are written in.
using Vector = float64;
using IntVector = bool;
#undef pick
#define pick(condition, yes, no) ((condition) ? float64(yes) : float64(no))
#define EITHER pick
#define in_any_lane(condition) (condition)
#define splat(x) float64(x)
#define copysign(size, sign) (copysign)(float64(size), float64(sign))
#define library_pow pow
#define INLINE inline
#define UNROLLED _Pragma("unroll")
#define INFINITY highest<float64>()
#define NAN nan("")
constexpr float64 M_PI = PI, M_2_PI = 2 / PI, M_LN2 = LN_2, M_SQRT1_2 = ROOT_HALF;
constexpr float64 M_SQRT2 = 2 * ROOT_HALF, M_2_SQRTPI = 1.1283791670955126;

// c0 + c1 x + c2 x² + ...
template <class... Rest>
float64 FIT(float64 x, float64 first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
        return first;
    } else {
        return first + x * FIT(x, rest...);
    }
}

#include "shared/bessel.h"
#include "shared/zeta.h"

inline float64 multivariate_lgamma(float64 x, float64 p) {
    float64 sum = p * (p - 1) / 4 * log(PI);
#pragma unroll 1
    for (float64 i = 0; i < p; i++) sum += lgamma(x - i / 2);
    return sum;
}

// The first two terms of Temme's expansion, which is uniform in x.
inline float64 incomplete_gamma_of_large(float64 a, float64 x, bool upper) {
    float64 t = (x - a) / a, eta = copysign(sqrt(2 * (t - log1p(t))), t);
    float64 first = fabs(t) < 1e-3 ? eta / 12 - 1. / 3 : 1 / t - 1 / eta;
    float64 z = eta * sqrt(a), rest = exp(-z * z / 2) * NORMAL_PEAK / sqrt(a) * first;
    return upper ? normcdf(-z) + rest : normcdf(z) - rest;
}

// The regularized incomplete gamma function P(a, x), or Q = 1 - P if it is `upper`, as accurately
// as float32 needs.
inline float64 incomplete_gamma(float64 a, float64 x, bool upper) {
    constexpr float64 EULER = 0.5772156649015329, TOLERANCE = 1e-13;
    if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || isinf(a)))) return NAN;
    if (a == 0 || isinf(x)) return !upper;
    if (x == 0 || isinf(a)) return upper;
    if (a > 1e5) return incomplete_gamma_of_large(a, x, upper);
    float64 factor = exp(a * log(x) - x - lgamma(a));
    if (x >= a + 1) {  // Legendre's continued fraction, by Lentz's method.
        float64 b = x + 1 - a, d = 1 / b, c = 1e300, fraction = d;
        for (float64 k = 1; fabs(c * d - 1) > TOLERANCE; k++) {
            b += 2, d = 1 / (k * (a - k) * d + b), c = b + k * (a - k) / c;
            fraction *= c * d;
        }
        return upper ? factor * fraction : 1 - factor * fraction;
    }
    float64 term = 1, sum = 0;
    if (upper && a < 1e-4) {  // Here 1 - P would cancel.
        for (float64 k = 1; k < 20; k++) term *= -x / k, sum += term / (a + k);
        float64 exponent = a * (log(x) + EULER - a * (PI * PI / 12));  // log(x^a / Γ(a + 1))
        return -expm1(exponent) - a * exp(exponent) * sum;
    }
    for (float64 k = 1; term > TOLERANCE * sum; k++) sum += term, term *= x / (a + k);
    return upper ? 1 - factor * sum / a : factor * sum / a;
}

// Evaluates P(n) from P(0) = 1 and P(1) = `first`. After a NaN, every step would give NaN again.
template <class Step>
float64 recurrence(int64 n, float64 first, Step step) {
    float64 q = 1, p = first;
#pragma unroll 1
    for (int64 k = 1; k < n && p == p; k++) {
        float64 next = step(k, p, q);
        q = p, p = next;
    }
    return n < 0 ? 0 : n == 0 ? 1 : p;
}

// `step` gives P(k + 1) from `k`, `p` = P(k) and `q` = P(k - 1).
#define RECURRENCE(n, first, step) \
    recurrence(n, first, [&](float64 k, float64 p, float64 q) { return step; })

inline float64 chebyshev(float64 x, int64 n, float64 slope, float64 offset) {
    constexpr int HIGH_DEGREE = 256;  // Above it, there is a step for each bit of n.
    float64 first = slope * x + offset;
    if (n <= HIGH_DEGREE) return RECURRENCE(n, first, 2 * x * p - q);
    float64 t = 1, u = 0, square = (x - 1) * (x + 1);  // They make (x + sqrt square)^n.
#pragma unroll 1
    for (int bit = 63 - __clzll(n); bit >= 0; bit--) {
        float64 doubled = t * t + square * u * u;
        u *= 2 * t, t = doubled;
        if (n >> bit & 1) t = x * doubled + square * u, u = doubled + x * u;
    }
    return t + (first - x) * u;
}
