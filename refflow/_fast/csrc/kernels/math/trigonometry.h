// Trigonometry on vectors of float32, as accurate as the functions of exponentials.h.
#pragma once

#include "exponentials.h"

#define LARGEST_REDUCIBLE 1e5f  // For larger angles, the three parts of pi below are too few.

// Computes x - turns pi.
INLINE Vector less_half_turns(Vector x, Vector turns) {
    x = exact_multiply_add(turns, splat(-0x1.921fb6p1f), x);
    x = exact_multiply_add(turns, splat(0x1.777a5cp-24f), x);
    return exact_multiply_add(turns, splat(0x1.ee59dap-49f), x);
}

// sin r for |r| <= pi / 2, negated where the integer in the low bits of `rounded` is odd.
INLINE Vector alternating_sine(Vector r, Vector rounded) {
    r = (Vector)((IntVector)r ^ ((IntVector)rounded << 31));
    return r +
           r * (r * r) * FIT(r * r, -0.166666597, 0.00833306834, -0.000198096604, 2.60575575e-6);
}

INLINE Vector vector_sin(Vector x) {
    Vector rounded = x * (float)M_1_PI + ROUNDER_32;
    Vector sine = alternating_sine(less_half_turns(x, rounded - ROUNDER_32), rounded);
    return EXCEPT(vector_fabs(x) > LARGEST_REDUCIBLE, vector_pick(x == 0, x, sine), sinf(x[lane]));
}

INLINE Vector vector_cos(Vector x) {
    Vector rounded = (x * (float)M_1_PI + 0.5f) + ROUNDER_32;
    Vector cosine = alternating_sine(less_half_turns(x, (rounded - ROUNDER_32) - 0.5f), rounded);
    cosine = vector_pick(vector_fabs(x) < 0x1p-12f, splat(1), cosine);
    return EXCEPT(vector_fabs(x) > LARGEST_REDUCIBLE, cosine, cosf(x[lane]));
}

INLINE Vector vector_tan(Vector x) {
    Vector rounded = x * (float)M_2_PI + ROUNDER_32;
    Vector r = less_half_turns(x, 0.5f * (rounded - ROUNDER_32));
    Vector near = r + r * (r * r) *
                          FIT(r * r, 0.333331406, 0.133391827, 0.0533821955, 0.024526,
                              0.00297686574, 0.00946468767);
    Vector tangent = vector_pick(((IntVector)rounded & 1) == 1, -1 / near, near);
    return EXCEPT(vector_fabs(x) > LARGEST_REDUCIBLE / 8, vector_pick(x == 0, x, tangent),
                  tanf(x[lane]));
}

// Computes the angle in the first octant, and reflects it into the right one.
INLINE Vector vector_atan2(Vector y, Vector x) {
    Vector up = vector_fabs(y), across = vector_fabs(x);
    IntVector is_steep = up > across;
    Vector q = vector_pick(is_steep, across, up) / vector_pick(is_steep, up, across);
    Vector angle = q + q * (q * q) *
                           FIT(q * q, -0.333331674, 0.199941471, -0.142142847, 0.106792226,
                               -0.0758115426, 0.0435600914, -0.0165850837, 0.00297553698);
    angle = vector_pick(is_steep, (float)M_PI_2 - angle, angle);
    angle = vector_pick((IntVector)x < 0, (float)M_PI - angle, angle);
    IntVector is_diagonal = (up == across) & (q != q);  // 0 / 0, or infinity over itself.
    return EXCEPT(is_diagonal, vector_copysign(angle, y), atan2f(y[lane], x[lane]));
}

INLINE Vector vector_atan(Vector x) { return vector_atan2(x, splat(1)); }
INLINE Vector vector_asin(Vector x) { return vector_atan2(x, vector_sqrt((1 - x) * (1 + x))); }
INLINE Vector vector_acos(Vector x) { return vector_atan2(vector_sqrt((1 - x) * (1 + x)), x); }

INLINE Vector vector_hypot(Vector x, Vector y) {
    Vector square = x * x + y * y;
    IntVector is_safe = ((square > 0x1p-100f) & (square < INFINITY)) | ((x == 0) & (y == 0));
    return EXCEPT(~is_safe, vector_sqrt(square), hypotf(x[lane], y[lane]));
}
