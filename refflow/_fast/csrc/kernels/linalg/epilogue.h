// The epilogue of a fused layer: what is applied to its sums before they are stored.
#pragma once

#include "kernels/common/simd.h"
#include "kernels/pointwise/pointwise.h"

// Outputs are activation(clamp(sums + bias + residual, low, high)).
typedef struct {
    float low, high;
    PointwiseLoop activation;  // Or NULL.
    double constants[MAX_CONSTANTS];
} Epilogue;

// Either may be NULL. The residual lies as the outputs do.
typedef struct {
    const float *bias, *residual;
} Addends;

// A layer's data is its outputs, its inputs, its packed filters, and these.
INLINE Addends addends_of(char *const *data) {
    return (Addends){(const float *)data[3], (const float *)data[4]};
}

// A NaN stays NaN.
INLINE Vector clamped(Vector x, Vector low, Vector high) {
#if LANES == 16
    return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif LANES == 8
    return _mm256_min_ps(high, _mm256_max_ps(low, x));
#else
    IntVector below = x<low, above = x> high;
    return (Vector)((below & (IntVector)low) | (above & (IntVector)high) |
                    (~(below | above) & (IntVector)x));
#endif
}

INLINE void activate(const Epilogue *epilogue, float *values, int64_t count) {
    if (!epilogue->activation) return;
    epilogue->activation((char *[]){(char *)values, (char *)values}, count, epilogue->constants);
}
