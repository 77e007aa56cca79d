// Arithmetic in which PyTorch differs from C: maximum and minimum propagate NaN, division rounds
// down, and nothing traps. Signed overflow wraps, because the kernels are compiled with -fwrapv.
#pragma once

#include <tgmath.h>

#include "kernels/common/dtypes.h"

#define maximum(a, b) ((a) < (b) || (b) != (b) ? (b) : (a))
#define minimum(a, b) ((a) > (b) || (b) != (b) ? (b) : (a))

// The processor traps on a divisor of 0, and on the lowest integer over -1. The ops reject the
// first before a kernel runs, but another thread may still write a zero, so it gives 0 here.

INLINE int64 truncated_quotient(int64 x, int64 y) { return y == 0 ? 0 : y == -1 ? -x : x / y; }

INLINE int64 truncated_remainder(int64 x, int64 y) { return y == 0 || y == -1 ? 0 : x % y; }

// Whether rounding down differs from rounding towards zero, given the latter's remainder.
#define opposes(remainder, divisor) ((remainder) != 0 && ((remainder) < 0) != ((divisor) < 0))

INLINE int64 floored_quotient(int64 x, int64 y) {
    return truncated_quotient(x, y) - opposes(truncated_remainder(x, y), y);
}

INLINE int64 floored_remainder(int64 x, int64 y) {
    int64 rest = truncated_remainder(x, y);
    return opposes(rest, y) ? rest + y : rest;
}

// For floats, both come from fmod, which is exact. floor(x / y) would be off by one wherever the
// quotient rounds up to a whole number.
#define FLOORED_DIVISION(Float)                                      \
    INLINE Float floored_remainder_##Float(Float x, Float y) {       \
        Float rest = fmod(x, y);                                     \
        return opposes(rest, y) ? rest + y : rest;                   \
    }                                                                \
                                                                     \
    INLINE Float floored_quotient_##Float(Float x, Float y) {        \
        if (y == 0) return x / y;                                    \
        Float rest = fmod(x, y);                                     \
        Float nearly_whole = (x - rest) / y - opposes(rest, y);      \
        if (nearly_whole == 0) return copysign(nearly_whole, x / y); \
        Float below = floor(nearly_whole);                           \
        return nearly_whole - below > 0.5f ? below + 1 : below;      \
    }

FLOORED_DIVISION(float32)
FLOORED_DIVISION(float64)

// With a negative exponent the result is 0, unless the base is 1 or -1.
INLINE int64 integer_power(int64 base, int64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    int64 power = 1;
    for (uint64_t bits = exponent; bits; bits >>= 1, base *= base) {
        if (bits & 1) power *= base;
    }
    return power;
}
