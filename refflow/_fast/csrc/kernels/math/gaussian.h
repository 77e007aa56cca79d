// The error function and GELU on vectors of float32, as accurate as the functions of
// exponentials.h.
#pragma once

#include "exponentials.h"

// The normal distribution beyond z >= 0 is e^(-z^2 / 2) tail_factor(z) / (z + TAIL_SHIFT).
#define TAIL_SHIFT 3.f
#define TAIL_END 14.7f  // Beyond this, no float32 can tell the tail from 0.

// Takes z / (z + TAIL_SHIFT).
INLINE Vector tail_factor(Vector share) {
    return FIT(0.5f - share, 0.729083657, 1.01866448, 0.920077682, 0.378047377, -0.167680681,
               -0.221480712, 0.0687823594, 0.114991359, -0.0673108622);
}

// 2^BOOST e^(a b). The product is not rounded, as the exponential would magnify that.
INLINE Vector boosted_exp_of_product(Vector a, Vector b) {
    Reduced parts = reduce_by_ln2(a * b, BOOST);
    Vector rest = exact_multiply_add(a, b, parts.n * -LN2_HIGH_32) - parts.n * LN2_LOW_32;
    return exp_near_zero(rest) * parts.power;
}

INLINE Vector step_at_zero(Vector x) { return vector_pick(x > 0, splat(1), splat(0)); }

// Computes x P(X <= x) for a normal X from the tail probability, since 1 + erf cancels in the lower
// tail.
INLINE Vector vector_gelu(Vector x) {
    Vector z = vector_at_most(vector_fabs(x), splat(TAIL_END)), share = z / (z + TAIL_SHIFT);
    Vector boosted = boosted_exp_of_product(-0.5f * z, z);
    return x * step_at_zero(x) - share * tail_factor(share) * boosted * UNBOOST;
}

INLINE Vector vector_gelu_slope(Vector x) {
    Vector z = vector_at_most(vector_fabs(x), splat(TAIL_END)), inverse = 1 / (z + TAIL_SHIFT);
    Vector bell = boosted_exp_of_product(-0.5f * z, z) * UNBOOST;
    Vector below =
        bell * (inverse * tail_factor(z * inverse) - vector_fabs(x) * (float)NORMAL_PEAK);
    return vector_pick(x > 0, 1 - below, below);
}

// The argument of the sigmoid is found in float64, as the lower tail magnifies its error.
INLINE Vector vector_gelu_tanh(Vector x) {
    const float end = 10.85f;  // Where the sigmoid's argument is LOWEST_EXPONENT.
    float sizes[LANES], high[LANES], low[LANES];
    store(sizes, vector_at_most(vector_fabs(x), splat(end)));
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
        double z = sizes[lane], exponent = z * (-GELU_SCALE * GELU_CUBIC * (z * z) - GELU_SCALE);
        high[lane] = exponent;
        low[lane] = exponent - high[lane];
    }
    Reduced parts = reduce_by_ln2(load(high), BOOST);
    Vector boosted = exp_near_zero(parts.rest + load(low)) * parts.power;
    Vector tail = load(sizes) * boosted / (1 + boosted * UNBOOST);
    return x * step_at_zero(x) - tail * UNBOOST;
}

INLINE Vector vector_erf(Vector x) {
    Vector z = vector_fabs(x);
    Vector near = z + z * FIT(z * z, 0.128379166, -0.376126289, 0.112836182, -0.026855126,
                              0.00519073382, -0.000803076138, 7.92036808e-05);
    Vector log_tail = FIT(vector_at_most(z - 1, splat(3)), -1.84960556, -2.63896298, -0.843168676,
                          -0.0412792973, 0.00948454533, -0.00150614721, 9.69771718e-05);
    Reduced parts = reduce_by_ln2(log_tail, 0);
    return vector_copysign(vector_pick(z < 1, near, 1 - exp_near_zero(parts.rest) * parts.power),
                           x);
}

// erfinv(y) / y is a smooth function of w = -log(1 - y^2), and in the tails of its square root.
// The polynomials interpolate it at the Chebyshev points of [0, 4] and of [2, 4].
INLINE Vector vector_erfinv(Vector y) {
    Vector w = -vector_log((1 - y) * (1 + y));
    Vector middle =
        FIT(w - 2, 1.37721521, 0.249768069, -0.00196813307, -0.00169215468, 0.000215917133,
            7.59425817e-06, -4.86048095e-06, 3.07913888e-07, 6.53832535e-08, -1.02304709e-08);
    if (!in_any_lane(w >= 4)) return y * middle;
    Vector tails = FIT(vector_sqrt(w) - 3, 2.83297679, 1.00167528, 0.00944604004, -0.00764383477,
                       0.00567905916, -0.0035584091, 0.00151056096, -0.000150937109,
                       -0.000337381775, 0.000210955933, 6.37916643e-06, -3.07097744e-05);
    return y * vector_pick(w < 4, middle, vector_pick(w == INFINITY, w, tails));
}

// 2^BOOST erfc(scale x) / 2. The polynomial interpolates erfc(z) e^(z^2) / t at the Chebyshev
// points of [0, 11], to 3e-9 of its value, and is evaluated in float64.
INLINE Vector boosted_half_erfc(Vector x, double scale) {
    float sizes[LANES], factors[LANES], high[LANES], low[LANES];
    store(sizes, vector_at_most(vector_fabs(x), splat(TAIL_END * M_SQRT1_2 / scale)));
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
        double z = sizes[lane] * scale, t = 1 / (1 + 0.3 * z);
        factors[lane] =
            t * POLYNOMIAL(t, 0.16928208294425795, 0.16866747096277007, 0.16774524855025316,
                           0.10944792445462002, 0.26974830130570426, -0.2892379000950625,
                           0.7836693796167564, -0.8521266182074301, 0.7527317158389997,
                           -0.3362508486078687, 0.05632324332574564);
        high[lane] = -z * z;
        low[lane] = -z * z - high[lane];
    }
    Reduced parts = reduce_by_ln2(load(high), BOOST);
    Vector tail = 0.5f * load(factors) * exp_near_zero(parts.rest + load(low)) * parts.power;
    return vector_pick(x < 0, 1 / UNBOOST - tail, tail);
}

INLINE Vector vector_erfc(Vector x) { return boosted_half_erfc(x, 1) * (2 * UNBOOST); }
INLINE Vector vector_ndtr(Vector x) { return boosted_half_erfc(-x, M_SQRT1_2) * UNBOOST; }
