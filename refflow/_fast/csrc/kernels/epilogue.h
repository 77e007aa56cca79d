// What a fused layer does to its sums before they reach memory: see `Epilogue` in api.h.
#pragma once

#include "simd.h"

// Of a layer's data: the outputs, the inputs, the packed filters, and those of these that it has.
typedef struct {
    const float *bias, *residual;
} Addends;

INLINE Addends addends_of(const Epilogue *epilogue, char *const *data) {
    return (Addends){epilogue->has_bias ? (const float *)data[3] : NULL,
                     epilogue->has_residual ? (const float *)data[3 + epilogue->has_bias] : NULL};
}

// A NaN stays one.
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
