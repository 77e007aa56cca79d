// Arithmetic in which PyTorch differs from C: maximum and minimum propagate NaN, division rounds
// down, and nothing traps. Signed overflow wraps, because the kernels are compiled with -fwrapv.
#pragma once

#include <tgmath.h>

#include "kernels/common/dtypes.h"

#define maximum(a, b) ((a) < (b) || (b) != (b) ? (b) : (a))
#define minimum(a, b) ((a) > (b) || (b) != (b) ? (b) : (a))

// The processor traps on a divisor of 0, and on the lowest integer over -1. The ops reject the
// first before a kernel runs, but another thread may still write a zero, so it gives 0 here.

// A double holds the quotient of 32-bit integers closely enough, and its division vectorises.
#define truncated_quotient(x, y)                                          \
    ((y) == 0         ? 0                                                 \
     : (y) == -1      ? -(x)                                              \
     : sizeof(x) <= 4 ? (__typeof__(x))(int32)((double)(x) / (double)(y)) \
                      : (x) / (y))

#define truncated_remainder(x, y) ((y) == 0 ? 0 : (x) - truncated_quotient(x, y) * (y))

// Whether rounding down differs from rounding towards zero, given the latter's remainder.
#define opposes(remainder, divisor) (((remainder) != 0) & (((remainder) < 0) != ((divisor) < 0)))

#define floored_quotient(x, y)                          \
    ({                                                  \
        __typeof__(x) rest = truncated_remainder(x, y); \
        truncated_quotient(x, y) - opposes(rest, y);    \
    })

#define floored_remainder(x, y)                         \
    ({                                                  \
        __typeof__(x) rest = truncated_remainder(x, y); \
        opposes(rest, y) ? rest + y : rest;             \
    })

// Stein's algorithm, which subtracts and shifts instead of dividing.
static inline int64 greatest_divisor(int64 x, int64 y) {
    uint64_t a = x < 0 ? -x : x, b = y < 0 ? -y : y;
    if (!a || !b) return a | b;
    int twos = __builtin_ctzll(a | b);
    for (a >>= __builtin_ctzll(a); b;) {
        b >>= __builtin_ctzll(b);
        uint64_t least = a < b ? a : b;
        b = (a < b ? b : a) - least, a = least;
    }
    return a << twos;
}

// C multiplies narrow integers in 32 bits, so that they wrap only after the sign is dropped.
INLINE int64 least_multiple(int64 x, int64 y, int bytes) {
    int64 divisor = greatest_divisor(x, y), multiple = truncated_quotient(x, divisor) * y;
    if (bytes <= 4) multiple = (int32)multiple;
    return multiple < 0 ? -multiple : multiple;
}

// Neighbouring floats of one sign have neighbouring bits.
#define NEXT_AFTER(Float, Bits)                                                                \
    INLINE Float next_after_##Float(Float x, Float y) {                                        \
        Bits bits = Float##_bits(x == 0 ? copysign(x, y) : x);                                 \
        Float next = Float##_from_bits((x == 0) | ((y > x) == (x > 0)) ? bits + 1 : bits - 1); \
        return (x != x) | (y != y) ? x + y : x == y ? y : next;                                \
    }

NEXT_AFTER(float32, uint32_t)
NEXT_AFTER(float64, uint64_t)

// As `frexp`. A subnormal number is first scaled up, and zeros, infinities and NaN have exponent 0.
#define SPLIT(Float, Bits, digits, bias)                                                       \
    INLINE Bits normal_bits_of_##Float(Float x) {                                              \
        return Float##_bits(Float##_bits(fabs(x)) >> digits ? x : x * (Float)0x1p64);          \
    }                                                                                          \
    INLINE int32 exponent_of_##Float(Float x) {                                                \
        int32 stored = normal_bits_of_##Float(x) >> digits & (2 * bias + 1);                   \
        stored -= Float##_bits(fabs(x)) >> digits ? bias - 1 : bias - 1 + 64;                  \
        return (x != 0) & (fabs(x) < INFINITY) ? stored : 0;                                   \
    }                                                                                          \
    INLINE Float mantissa_of_##Float(Float x) {                                                \
        Bits others = normal_bits_of_##Float(x) & ~((Bits)(2 * bias + 1) << digits);           \
        return (x != 0) & (fabs(x) < INFINITY) ? Float##_from_bits(others | Float##_bits(0.5)) \
                                               : x;                                            \
    }

SPLIT(float32, uint32_t, 23, 127)
SPLIT(float64, uint64_t, 52, 1023)

// Vectors of bytes shift only by a constant, so a byte takes a step for each bit of the count.
#define shifted(x, direction, by)                                           \
    ({                                                                      \
        __typeof__(x) value = x, steps = (by);                              \
        if (sizeof value > 1) value = value direction steps;                \
        if (sizeof value == 1) {                                            \
            value = steps & 1 ? (__typeof__(x))(value direction 1) : value; \
            value = steps & 2 ? (__typeof__(x))(value direction 2) : value; \
            value = steps & 4 ? (__typeof__(x))(value direction 4) : value; \
        }                                                                   \
        value;                                                              \
    })

// With a negative exponent the result is 0, unless the base is 1 or -1.
INLINE int64 integer_power(int64 base, int64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    int64 power = 1;
    for (uint64_t bits = exponent; bits; bits >>= 1, base *= base) {
        if (bits & 1) power *= base;
    }
    return power;
}
