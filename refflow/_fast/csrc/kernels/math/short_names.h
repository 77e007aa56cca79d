// Lets formulas call the functions of a `Vector` by their usual names. libm's function of a double
// is still reached with parentheses, as in `(exp)(x)`.
#pragma once

#include "functions.h"

#define exp(x) vector_exp(x)
#define exp2(x) vector_exp2(x)
#define expm1(x) vector_expm1(x)
#define log(x) vector_log(x)
#define log2(x) vector_log2(x)
#define log10(x) vector_log10(x)
#define log1p(x) vector_log1p(x)
#define sin(x) vector_sin(x)
#define cos(x) vector_cos(x)
#define tan(x) vector_tan(x)
#define asin(x) vector_asin(x)
#define acos(x) vector_acos(x)
#define atan(x) vector_atan(x)
#define sinh(x) vector_sinh(x)
#define cosh(x) vector_cosh(x)
#define tanh(x) vector_tanh(x)
#define asinh(x) vector_asinh(x)
#define acosh(x) vector_acosh(x)
#define atanh(x) vector_atanh(x)
#define erf(x) vector_erf(x)
#define erfc(x) vector_erfc(x)
#define sqrt(x) vector_sqrt(x)
#define fabs(x) vector_fabs(x)
#define rint(x) vector_rint(x)
#define sigmoid(x) vector_sigmoid(x)
#define gelu(x) vector_gelu(x)
#define gelu_slope(x) vector_gelu_slope(x)
#define gelu_tanh(x) vector_gelu_tanh(x)
#define erfinv(x) vector_erfinv(x)
#define ndtr(x) vector_ndtr(x)
#define decay(x) vector_decay(x)
#define pow(x, y) vector_pow(x, y)
#define atan2(x, y) vector_atan2(x, y)
#define hypot(x, y) vector_hypot(x, y)

#undef UNROLLED  // A series has more terms than a tile has rows.
#define UNROLLED _Pragma("GCC unroll 40")

// These also accept numbers. `at_least` and `at_most` propagate a NaN in `x`.
#define AS_VECTOR(x) ((x) - (Vector){0})
#define pick(condition, yes, no) vector_pick(condition, AS_VECTOR(yes), AS_VECTOR(no))
#define at_least(x, limit) vector_at_least(x, AS_VECTOR(limit))
#define at_most(x, limit) vector_at_most(x, AS_VECTOR(limit))
#define copysign(size, sign) vector_copysign(AS_VECTOR(size), sign)

// Like `pick`, but evaluates a branch only if some lane takes it.
#define EITHER(condition, yes, no)                                  \
    ({                                                              \
        IntVector taken_ = (condition);                             \
        vector_pick(taken_, in_any_lane(taken_) ? (yes) : splat(0), \
                    in_any_lane(~taken_) ? (no) : splat(0));        \
    })
