// Tests whether numbers are finite.
#pragma once

#include <math.h>

#include "dtypes.h"
#include "real.h"
#include "runtime/arguments.h"

// Tests the bits of the exponents, which serves every floating and complex dtype.
INLINE bool are_finite(const void *values, DType dtype, int64_t count) {
    int found = 0;
    count *= 1 + is_complex(dtype);
#define SEARCH_EXPONENTS(Bits, exponent) \
    for (int64_t i = 0; i < count; i++) found |= (((const Bits *)values)[i] & exponent) == exponent
    if (dtype == FLOAT16 || dtype == COMPLEX32) SEARCH_EXPONENTS(uint16_t, FLOAT16_INFINITY);
    if (dtype == BFLOAT16) SEARCH_EXPONENTS(uint16_t, FLOAT32_INFINITY >> 16);
    if (real_part(dtype) == FLOAT32) SEARCH_EXPONENTS(uint32_t, FLOAT32_INFINITY);
    if (real_part(dtype) == FLOAT64) SEARCH_EXPONENTS(uint64_t, 0x7ff0000000000000);
    return !found;
}

INLINE bool all_finite(const Real *values, int64_t count) {
    return are_finite(values, REAL_DTYPE, count);
}

// The array must be dense.
INLINE bool is_finite(const Array *array) {
    return are_finite(array->data, array->dtype, array->numel);
}
