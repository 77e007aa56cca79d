// Vectors of floats, as wide as the instruction set that this file is being compiled for.
#pragma once

#include "runtime/runtime.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t IntVector __attribute__((vector_size(4 * LANES)));  // As a mask: 0 or -1.
typedef float UnalignedVector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Vector load(const float *from) { return *(const UnalignedVector *)from; }
INLINE void store(float *to, Vector value) { *(UnalignedVector *)to = value; }
INLINE Vector splat(float value) { return value - (Vector){0}; }

// Selects lanes by index from `a` followed by `b`.
#ifdef __clang__
#define SHUFFLE(Numbers, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Numbers, a, b, ...) __builtin_shuffle(a, b, (Numbers){__VA_ARGS__})
#endif

// Loads every other float, and reads 2 * LANES floats to do so.
INLINE Vector load_every_other(const float *from) {
    Vector low = load(from), high = load(from + LANES);
#if LANES == 16
    return SHUFFLE(IntVector, low, high, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
#elif LANES == 8
    return SHUFFLE(IntVector, low, high, 0, 2, 4, 6, 8, 10, 12, 14);
#else
    return SHUFFLE(IntVector, low, high, 0, 2, 4, 6);
#endif
}

// Loads `count` floats, or LANES if that is fewer, and pads them with zeros. It touches no others.
INLINE Vector load_first(const float *from, int count) {
#if LANES == 16
    return _mm512_maskz_loadu_ps((1 << larger(0, smaller(count, LANES))) - 1, from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)((IntVector){0, 1, 2, 3, 4, 5, 6, 7} < count));
#else
    return (Vector){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
                    count > 3 ? from[3] : 0};
#endif
}

// Stores the first `count` lanes, and writes no other memory.
INLINE void store_first(float *to, Vector value, int count) {
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1 << larger(0, smaller(count, LANES))) - 1, value);
#else
    if (count >= LANES) return store(to, value);
    for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
#endif
}

// Four floats: the one width that every instruction set has.
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t IntQuad __attribute__((vector_size(16)));

INLINE float sum_lanes(Vector value) {
    union {
        Vector whole;
        Quad quads[LANES / 4];
    } parts = {value};
    Quad sum = parts.quads[0];
    for (int quad = 1; quad < LANES / 4; quad++) sum += parts.quads[quad];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void transpose_4x4(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    Quad rows[4];
    for (int row = 0; row < 4; row++) rows[row] = *(const Quad *)(from + row * from_stride);
    Quad top_left = SHUFFLE(IntQuad, rows[0], rows[1], 0, 4, 1, 5);
    Quad top_right = SHUFFLE(IntQuad, rows[0], rows[1], 2, 6, 3, 7);
    Quad bottom_left = SHUFFLE(IntQuad, rows[2], rows[3], 0, 4, 1, 5);
    Quad bottom_right = SHUFFLE(IntQuad, rows[2], rows[3], 2, 6, 3, 7);
    *(Quad *)to = SHUFFLE(IntQuad, top_left, bottom_left, 0, 1, 4, 5);
    *(Quad *)(to + to_stride) = SHUFFLE(IntQuad, top_left, bottom_left, 2, 3, 6, 7);
    *(Quad *)(to + 2 * to_stride) = SHUFFLE(IntQuad, top_right, bottom_right, 0, 1, 4, 5);
    *(Quad *)(to + 3 * to_stride) = SHUFFLE(IntQuad, top_right, bottom_right, 2, 3, 6, 7);
}
