// Polynomial evaluation and constants that the elementary functions of every type use.
#pragma once

#include <math.h>

#include "kernels/common/dtypes.h"
#include "shared/constants.h"

// c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule, for a number or a vector.
#define SERIES(Coefficient, x, ...)                                          \
    ({                                                                       \
        const Coefficient c_[] = {__VA_ARGS__};                              \
        enum { DEGREE_ = sizeof c_ / sizeof *c_ - 1 };                       \
        __typeof__(x) x_ = (x), sum_ = x_ * c_[DEGREE_] + c_[DEGREE_ - 1];   \
        _Pragma("GCC unroll 32") for (int i_ = DEGREE_ - 2; i_ >= 0; i_--) { \
            sum_ = sum_ * x_ + c_[i_];                                       \
        }                                                                    \
        sum_;                                                                \
    })
#define POLYNOMIAL(x, ...) SERIES(__typeof__(x), x, __VA_ARGS__)

// A NaN stays NaN.
#define CLIP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
#define LN2_HIGH_32 0x1.62e4p-1f
#define LN2_LOW_32 ((float)(M_LN2 - LN2_HIGH_32))
#define LN2_HIGH_64 0x1.62e42feep-1
#define LN2_LOW_64 0x1.a39ef35793c76p-33

// Adding this constant rounds off the fraction, and leaves the nearest integer in the sum's low
// bits.
#define ROUNDER_32 0x1.8p23f
#define ROUNDER_64 0x1.8p52

#define NORMAL_PEAK (M_2_SQRTPI * M_SQRT1_2 / 2)  // 1 / sqrt(2 pi)
