// Elementary functions. A loop that calls libm stays scalar, so those that matter for speed are
// written here without branches or calls, for the compiler to vectorise. Each is within 4 ulp over
// its whole range, subnormals included.
#pragma once

#include <tgmath.h>

#include "dtypes.h"

// Picks the float32 or the float64 function, as <tgmath.h> does for libm.
#define BY_TYPE(x, for_float32, for_float64) \
    _Generic((x), float: for_float32, double: for_float64)(x)

#define exponential(x) BY_TYPE(x, exp_float32, exp_float64)
#define logarithm(x) BY_TYPE(x, log_float32, log)
#define hyperbolic_tangent(x) BY_TYPE(x, tanh_float32, tanh)
#define sigmoid(x) BY_TYPE(x, sigmoid_float32, sigmoid_float64)
#define error_function(x) BY_TYPE(x, erf_float32, erf)
#define complementary_error_function(x) BY_TYPE(x, erfc_float32, erfc)
#define inverse_error_function(x) BY_TYPE(x, erfinv_float32, erfinv_float64)
#define gelu(x) BY_TYPE(x, gelu_float32, gelu_float64)

// c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule.
#define POLYNOMIAL(x, ...)                                                   \
    ({                                                                       \
        const __typeof__(x) c_[] = {__VA_ARGS__};                            \
        enum { DEGREE_ = sizeof c_ / sizeof *c_ - 1 };                       \
        __typeof__(x) sum_ = c_[DEGREE_];                                    \
        _Pragma("GCC unroll 32") for (int i_ = DEGREE_ - 1; i_ >= 0; i_--) { \
            sum_ = sum_ * (x) + c_[i_];                                      \
        }                                                                    \
        sum_;                                                                \
    })

// Keeps NaN.
#define CLIP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
#define LN2_HIGH_32 0x1.62e4p-1f
#define LN2_LOW_32 ((float)(M_LN2 - LN2_HIGH_32))
#define LN2_HIGH_64 0x1.62e42feep-1
#define LN2_LOW_64 0x1.a39ef35793c76p-33

// Adding this leaves no room for a fraction: the sum's low bits are the nearest integer.
#define ROUNDER_32 0x1.8p23f
#define ROUNDER_64 0x1.8p52

// 2^n, from n + ROUNDER.
INLINE float two_to_the_32(float rounded) {
    return float32_from_bits((float32_bits(rounded) + 127) << 23);
}

INLINE double two_to_the_64(double rounded) {
    return float64_from_bits((float64_bits(rounded) + 1023) << 52);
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

// With x = 2^n (1 + f) and 1 + f within a factor of sqrt 2 from 1, log(1 + f) = 2 atanh(s) for
// s = f / (2 + f). The series is arranged so that its leading term is f, which is exact.
INLINE float log_float32(float x) {
    bool subnormal = x < 0x1p-126f;
    int32_t bits = float32_bits(subnormal ? x * 0x1p24f : x);
    int32_t exponent = (bits - (int32_t)float32_bits((float)M_SQRT1_2)) >> 23;
    float f = float32_from_bits(bits - exponent * (1 << 23)) - 1;
    float n = (float)exponent - (subnormal ? 24.f : 0.f);
    float s = f / (2 + f), square = s * s;
    float series = square * POLYNOMIAL(square, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
    float result = n * LN2_HIGH_32 + (f - (s * (f - series) - n * LN2_LOW_32));
    result = x < INFINITY ? result : x;
    result = x == 0 ? -INFINITY : result;
    return x < 0 ? NAN : result;
}

// tanh |x| = e / (e + 2) for e = expm1(2 |x|), which does not cancel near 0.
INLINE float tanh_float32(float x) {
    float doubled = 2 * fabs(x), n;
    float reduced = reduced_expm1_float32(doubled > 20 ? 20 : doubled, &n);
    float scale = two_to_the_32(n + ROUNDER_32);
    float e = scale * reduced + (scale - 1);
    return copysign(e / (e + 2), x);
}

// In terms of e^-|x|, which cannot overflow, so the lower tail keeps its digits.

INLINE float sigmoid_float32(float x) {
    float e = exp_float32(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
}

INLINE double sigmoid_float64(double x) {
    double e = exp_float64(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
}

// erfc(z) for z >= 0, to 3e-9 of its value up to z = 11, beyond which no float32 can tell it from
// 0. The polynomial interpolates erfc(z) e^(z^2) / t at the Chebyshev points of that range.
INLINE double rough_erfc(double z) {
    double t = 1 / (1 + 0.3 * z);
    double scaled = t * POLYNOMIAL(t, 0.16928208294425795, 0.16866747096277007, 0.16774524855025316,
                                   0.10944792445462002, 0.26974830130570426, -0.2892379000950625,
                                   0.7836693796167564, -0.8521266182074301, 0.7527317158389997,
                                   -0.3362508486078687, 0.05632324332574564);
    double exponent = z > 26 ? -26. * 26 : -z * z;
    double rounded = exponent * M_LOG2E + ROUNDER_64;
    double r = exponent - (rounded - ROUNDER_64) * M_LN2;
    double mantissa =
        POLYNOMIAL(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320);
    return scaled * mantissa * two_to_the_64(rounded);
}

INLINE float erf_float32(float x) {
    double z = fabs(x), square = z * z;
    double near_zero = M_2_SQRTPI * z * POLYNOMIAL(square, 1, -1. / 3, 1. / 10, -1. / 42, 1. / 216);
    double elsewhere = 1 - rough_erfc(z);
    return copysign((float)(z < 0.25 ? near_zero : elsewhere), x);
}

INLINE float erfc_float32(float x) {
    double tail = rough_erfc(fabs(x));
    return x < 0 ? 2 - tail : tail;
}

// x P(X <= x) for a normal X. Through erfc, as 1 + erf has no correct digit in the lower tail.

INLINE float gelu_float32(float x) {
    double tail = 0.5 * rough_erfc(fabs(x) * M_SQRT1_2);
    return x * (x < 0 ? tail : 1 - tail);
}

static inline double gelu_float64(double x) {
    // The tail magnifies the rounding of x / sqrt 2 by x^2, so that takes extra precision.
    if (x < -1) return 0.5L * x * erfc(-x * 0.707106781186547524400844362104849039L);
    return 0.5 * x * erfc(-x * M_SQRT1_2);
}

// (1 + tanh u) / 2 is sigmoid(2u). float64 serves both types, as the tail magnifies u's rounding.
INLINE double gelu_by_tanh(double x) {
    return x * sigmoid_float64(M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x));
}

// erfinv(y) / y is a smooth function of w = -log(1 - y^2), and in the tails of its square root.
// The polynomials interpolate it at the Chebyshev points of [0, 4] and of [2, 4].
INLINE float erfinv_float32(float y) {
    float w = -log_float32((1 - y) * (1 + y));
    float centred = w - 2, centred_root = sqrt(w) - 3;
    float middle = POLYNOMIAL(centred, 1.37721521, 0.249768069, -0.00196813307, -0.00169215468,
                              0.000215917133, 7.59425817e-06, -4.86048095e-06, 3.07913888e-07,
                              6.53832535e-08, -1.02304709e-08);
    float tails = POLYNOMIAL(centred_root, 2.83297679, 1.00167528, 0.00944604004, -0.00764383477,
                             0.00567905916, -0.0035584091, 0.00151056096, -0.000150937109,
                             -0.000337381775, 0.000210955933, 6.37916643e-06, -3.07097744e-05);
    return y * (w < 4 ? middle : w == INFINITY ? w : tails);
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
