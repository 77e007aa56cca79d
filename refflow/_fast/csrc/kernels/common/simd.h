// Vectors of `Real`, as wide as the instruction set that this file is being compiled for.
#pragma once

#include "real.h"

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#define LANES (VECTOR_BYTES / REAL_BYTES)

// NATIVE(min) names an intrinsic for a `Vector`, such as `_mm256_min_ps` or `vminq_f64`.
#if defined(__SSE2__)
#include <immintrin.h>
#if VECTOR_BYTES == 64
#define X86(name) _mm512_##name
#elif VECTOR_BYTES == 32
#define X86(name) _mm256_##name
#else
#define X86(name) _mm_##name
#endif
#if REAL_BYTES == 4
#define NATIVE(name) X86(name##_ps)
#else
#define NATIVE(name) X86(name##_pd)
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON
#if REAL_BYTES == 4
#define NATIVE(name) v##name##q_f32
#else
#define NATIVE(name) v##name##q_f64
#endif
#endif

typedef Real Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef LaneInt IntVector __attribute__((vector_size(VECTOR_BYTES)));  // As a mask: 0 or -1.
typedef Real UnalignedVector
    __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));

INLINE Vector load(const Real *from) { return *(const UnalignedVector *)from; }
INLINE void store(Real *to, Vector value) { *(UnalignedVector *)to = value; }
INLINE Vector splat(Real value) { return value - (Vector){0}; }

#define UNROLLED _Pragma("GCC unroll 16")

// Selects lanes by index from `a` followed by `b`.
#ifdef __clang__
#define SHUFFLE(Numbers, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Numbers, a, b, ...) __builtin_shuffle(a, b, (Numbers){__VA_ARGS__})
#endif

// The list `f(0), f(1), ...`, with an item for each lane.
#define TWO_LANES(f, first) f(first), f(first + 1)
#define FOUR_LANES(f, first) TWO_LANES(f, first), TWO_LANES(f, first + 2)
#define EIGHT_LANES(f, first) FOUR_LANES(f, first), FOUR_LANES(f, first + 4)
#if LANES == 16
#define LIST_LANES(f) EIGHT_LANES(f, 0), EIGHT_LANES(f, 8)
#elif LANES == 8
#define LIST_LANES(f) EIGHT_LANES(f, 0)
#elif LANES == 4
#define LIST_LANES(f) FOUR_LANES(f, 0)
#else
#define LIST_LANES(f) TWO_LANES(f, 0)
#endif

#define SAME_LANE(lane) (lane)
#define EVEN_LANE(lane) (2 * (lane))
#define LANE_NUMBERS ((IntVector){LIST_LANES(SAME_LANE)})

// Loads every other number, and reads 2 * LANES of them to do so.
INLINE Vector load_every_other(const Real *from) {
    return SHUFFLE(IntVector, load(from), load(from + LANES), LIST_LANES(EVEN_LANE));
}

// Loads `count` numbers, or LANES if that is fewer, and pads them with zeros. It touches no others.
INLINE Vector load_first(const Real *from, int count) {
#if VECTOR_BYTES == 64
    return NATIVE(maskz_loadu)((1 << larger(0, smaller(count, LANES))) - 1, from);
#elif VECTOR_BYTES == 32
    return NATIVE(maskload)(from, (__m256i)(LANE_NUMBERS < count));
#else
#define IF_PRESENT(lane) (count > (lane) ? from[lane] : 0)
    return (Vector){LIST_LANES(IF_PRESENT)};
#endif
}

// Stores the first `count` lanes, and writes no other memory.
INLINE void store_first(Real *to, Vector value, int count) {
#if VECTOR_BYTES == 64
    NATIVE(mask_storeu)(to, (1 << larger(0, smaller(count, LANES))) - 1, value);
#else
    if (count >= LANES) return store(to, value);
    for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
#endif
}

// Sixteen bytes: the one width that every instruction set has.
typedef Real Slice __attribute__((vector_size(16), aligned(REAL_BYTES), may_alias));
typedef LaneInt IntSlice __attribute__((vector_size(16)));

INLINE Real sum_lanes(Vector value) {
    union {
        Vector whole;
        Slice slices[VECTOR_BYTES / 16];
    } parts = {value};
    Slice sum = parts.slices[0];
    for (int slice = 1; slice < VECTOR_BYTES / 16; slice++) sum += parts.slices[slice];
#if REAL_BYTES == 4
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
#else
    return sum[0] + sum[1];
#endif
}

// Transposes a 2x2 block of elements of 8 bytes.
INLINE void transpose_2x2(void *to, int64_t to_stride, const void *from, int64_t from_stride) {
    typedef int64_t Pair __attribute__((vector_size(16), aligned(4), may_alias));
    Pair top = *(const Pair *)from, bottom = *(const Pair *)((const int64_t *)from + from_stride);
    *(Pair *)to = SHUFFLE(Pair, top, bottom, 0, 2);
    *(Pair *)((int64_t *)to + to_stride) = SHUFFLE(Pair, top, bottom, 1, 3);
}

INLINE void transpose_4x4(Real *to, int64_t to_stride, const Real *from, int64_t from_stride) {
#if REAL_BYTES == 4
    Slice rows[4];
    for (int row = 0; row < 4; row++) rows[row] = *(const Slice *)(from + row * from_stride);
    Slice top_left = SHUFFLE(IntSlice, rows[0], rows[1], 0, 4, 1, 5);
    Slice top_right = SHUFFLE(IntSlice, rows[0], rows[1], 2, 6, 3, 7);
    Slice bottom_left = SHUFFLE(IntSlice, rows[2], rows[3], 0, 4, 1, 5);
    Slice bottom_right = SHUFFLE(IntSlice, rows[2], rows[3], 2, 6, 3, 7);
    *(Slice *)to = SHUFFLE(IntSlice, top_left, bottom_left, 0, 1, 4, 5);
    *(Slice *)(to + to_stride) = SHUFFLE(IntSlice, top_left, bottom_left, 2, 3, 6, 7);
    *(Slice *)(to + 2 * to_stride) = SHUFFLE(IntSlice, top_right, bottom_right, 0, 1, 4, 5);
    *(Slice *)(to + 3 * to_stride) = SHUFFLE(IntSlice, top_right, bottom_right, 2, 3, 6, 7);
#else
    for (int row = 0; row < 4; row += 2) {
        for (int column = 0; column < 4; column += 2) {
            transpose_2x2(to + column * to_stride + row, to_stride,
                          from + row * from_stride + column, from_stride);
        }
    }
#endif
}
