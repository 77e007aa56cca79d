// Tests whether numbers are finite, so that multiplying them by the zeros of padding cannot give
// NaN.
#pragma once

#include <math.h>

#include "runtime/runtime.h"

INLINE bool all_finite(const float *values, int64_t count) {
    int finite = 1;
    for (int64_t i = 0; i < count; i++) finite &= fabsf(values[i]) < INFINITY;
    return finite;
}
