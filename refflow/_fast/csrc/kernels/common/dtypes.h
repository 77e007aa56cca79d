// The dtypes under their Python names, and the conversions of the 16-bit floats.
//
// Every conversion computes all its cases and then selects, so that loops over it vectorise.
#pragma once

#include "runtime/runtime.h"

typedef uint8_t boolean, uint8;
typedef int8_t int8;
typedef int16_t int16;
typedef int32_t int32;
typedef int64_t int64;
typedef uint16_t float16, bfloat16;  // Bits only: they are computed in float32.
typedef float float32;
typedef double float64;
typedef float _Complex complex64;
typedef double _Complex complex128;

// C's own product calls a function to recover infinities from NaN, which NumPy does not do.
INLINE complex128 complex_product(complex128 a, complex128 b) {
    return __builtin_complex(__real__ a * __real__ b - __imag__ a * __imag__ b,
                             __real__ a * __imag__ b + __imag__ a * __real__ b);
}

#define BIT_CAST(name, To, From)                \
    INLINE To name(From value) {                \
        To result;                              \
        memcpy(&result, &value, sizeof result); \
        return result;                          \
    }

BIT_CAST(float32_bits, uint32_t, float)
BIT_CAST(float32_from_bits, float, uint32_t)
BIT_CAST(float64_bits, uint64_t, double)
BIT_CAST(float64_from_bits, double, uint64_t)

enum {
    FLOAT32_INFINITY = 0x7f800000,
    FLOAT16_INFINITY = 0x7c00,
    FLOAT16_NAN = 0x7e00,
    FLOAT16_SMALLEST_NORMAL = 0x0400,
    FLOAT16_DROPPED_BITS = 13,
    FLOAT16_REBIAS = (127 - 15) << 23,
    BFLOAT16_NAN = 0x7fc0,
};

// Drops the low bits, rounding to nearest with ties to even.
INLINE uint32_t round_off(uint32_t bits, int dropped) {
    uint32_t odd = (bits >> dropped) & 1;
    return (bits + (1u << (dropped - 1)) - 1 + odd) >> dropped;
}

INLINE float widen_bfloat16(bfloat16 x) { return float32_from_bits((uint32_t)x << 16); }

INLINE bfloat16 narrow_to_bfloat16(float x) {
    return x != x ? BFLOAT16_NAN : round_off(float32_bits(x), 16);
}

INLINE float widen_float16(float16 x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16;
    int32_t magnitude = x & 0x7fff;
    uint32_t shifted = (uint32_t)magnitude << FLOAT16_DROPPED_BITS;
    uint32_t subnormal = float32_bits((float)magnitude * 0x1p-24f);
    uint32_t bits = magnitude < FLOAT16_SMALLEST_NORMAL ? subnormal : shifted + FLOAT16_REBIAS;
    bits |= magnitude >= FLOAT16_INFINITY ? FLOAT32_INFINITY : 0;
    return float32_from_bits(sign | bits);
}

INLINE float16 narrow_to_float16(float x) {
    uint32_t sign = (float32_bits(x) >> 16) & 0x8000;
    float magnitude = __builtin_fabsf(x);
    uint32_t normal = round_off(float32_bits(magnitude) - FLOAT16_REBIAS, FLOAT16_DROPPED_BITS);
    // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
    uint32_t subnormal = float32_bits(magnitude + 0.5f) - float32_bits(0.5f);
    uint32_t bits = magnitude < 0x1p-14f ? subnormal : normal;
    bits = magnitude >= 0x1p16f ? FLOAT16_INFINITY : bits;
    bits = x != x ? FLOAT16_NAN : bits;
    return sign | bits;
}
