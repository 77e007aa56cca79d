// Integer keys that have the order of the elements: NaN is the largest, and both zeros are equal.
#pragma once

#include "kernels/common/dtypes.h"

INLINE int32 key_of_uint8(uint8 x) { return x; }
INLINE int32 key_of_int8(int8 x) { return x; }
INLINE int32 key_of_int16(int16 x) { return x; }
INLINE int32 key_of_int32(int32 x) { return x; }
INLINE int64 key_of_int64(int64 x) { return x; }

INLINE int32 key_of_float32(float32 x) {
    int32 bits = float32_bits(x), size = bits & INT32_MAX, sign = bits >> 31;
    int32 is_nan = -(size > FLOAT32_INFINITY);
    return (((size ^ sign) - sign) & ~is_nan) | (INT32_MAX & is_nan);
}

INLINE int32 key_of_bfloat16(bfloat16 x) { return key_of_float32(widen_bfloat16(x)); }

INLINE int64 key_of_float64(float64 x) {
    int64 bits = float64_bits(x), size = bits & INT64_MAX;
    return x != x ? INT64_MAX : bits < 0 ? -size : size;
}
