// Vectors whose lanes come from different rows of memory: transposes, four elements at a time.
#pragma once

#include "simd.h"

// Slice `s` of the vector, which has 16 bytes, lies at `s * stride`.
INLINE Vector load_slices(const Real *from, int64_t stride) {
#define SLICE(s) _mm_loadu_ps((const float *)(from + s * stride))
#if VECTOR_BYTES == 64
    __m512 all = _mm512_insertf32x4(_mm512_castps128_ps512(SLICE(0)), SLICE(1), 1);
    return (Vector)_mm512_insertf32x4(_mm512_insertf32x4(all, SLICE(2), 2), SLICE(3), 3);
#elif VECTOR_BYTES == 32
    return (Vector)_mm256_insertf128_ps(_mm256_castps128_ps256(SLICE(0)), SLICE(1), 1);
#else
    return load(from);
#endif
}

INLINE void store_slices(Real *to, int64_t stride, Vector value) {
#define PUT_SLICE(s, slice) _mm_storeu_ps((float *)(to + s * stride), slice)
#if VECTOR_BYTES == 64
    PUT_SLICE(0, _mm512_castps512_ps128((__m512)value));
    PUT_SLICE(1, _mm512_extractf32x4_ps((__m512)value, 1));
    PUT_SLICE(2, _mm512_extractf32x4_ps((__m512)value, 2));
    PUT_SLICE(3, _mm512_extractf32x4_ps((__m512)value, 3));
#elif VECTOR_BYTES == 32
    PUT_SLICE(0, _mm256_castps256_ps128((__m256)value));
    PUT_SLICE(1, _mm256_extractf128_ps((__m256)value, 1));
#else
    store(to, value);
#endif
}

enum { SLICE_LANES = 16 / REAL_BYTES };

// Within each slice, these interleave the low or the high halves of two vectors.
#define LOW_HALVES(lane) \
    ((lane) / SLICE_LANES * SLICE_LANES + (lane) % SLICE_LANES / 2 + (lane) % 2 * LANES)
#define HIGH_HALVES(lane) (LOW_HALVES(lane) + SLICE_LANES / 2)
#define INTERLEAVE(a, b, halves) SHUFFLE(IntVector, a, b, LIST_LANES(halves))

// Transposes the square matrix that each slice of SLICE_LANES vectors makes.
INLINE void transpose_slices(Vector *to, const Vector *from) {
#if REAL_BYTES == 4
    Vector ac_low = INTERLEAVE(from[0], from[2], LOW_HALVES);
    Vector ac_high = INTERLEAVE(from[0], from[2], HIGH_HALVES);
    Vector bd_low = INTERLEAVE(from[1], from[3], LOW_HALVES);
    Vector bd_high = INTERLEAVE(from[1], from[3], HIGH_HALVES);
    to[0] = INTERLEAVE(ac_low, bd_low, LOW_HALVES);
    to[1] = INTERLEAVE(ac_low, bd_low, HIGH_HALVES);
    to[2] = INTERLEAVE(ac_high, bd_high, LOW_HALVES);
    to[3] = INTERLEAVE(ac_high, bd_high, HIGH_HALVES);
#else
    to[0] = INTERLEAVE(from[0], from[1], LOW_HALVES);
    to[1] = INTERLEAVE(from[0], from[1], HIGH_HALVES);
#endif
}

// to[i][lane] = from[lane * stride + i], for i below 4.
INLINE void read_four(Vector *to, const Real *from, int64_t stride) {
    for (int first = 0; first < 4; first += SLICE_LANES) {
        Vector rows[SLICE_LANES];
        _Pragma("GCC unroll 4") for (int row = 0; row < SLICE_LANES; row++) {
            rows[row] = load_slices(from + first + row * stride, SLICE_LANES * stride);
        }
        transpose_slices(to + first, rows);
    }
}

INLINE void write_four(Real *to, int64_t stride, const Vector *from) {
    for (int first = 0; first < 4; first += SLICE_LANES) {
        Vector rows[SLICE_LANES];
        transpose_slices(rows, from + first);
        _Pragma("GCC unroll 4") for (int row = 0; row < SLICE_LANES; row++) {
            store_slices(to + first + row * stride, SLICE_LANES * stride, rows[row]);
        }
    }
}

// Describes a run of strided vectors: vector `i` has the elements `data[lane * across + i *
// along]`.
typedef struct {
    Real *data;
    int64_t across, along;
    int lanes;  // How many lanes exist. The others are read as 0, and not written.
} StridedVectors;

INLINE void read_crosswise(Vector *to, StridedVectors from, int64_t count) {
    if (from.lanes >= LANES && from.along == 1 && count >= 4) {
        for (int64_t i = 0; i < count - 4; i += 4) read_four(to + i, from.data + i, from.across);
        read_four(to + count - 4, from.data + count - 4, from.across);
    } else if (from.lanes >= LANES && from.across == 1) {
        for (int64_t i = 0; i < count; i++) to[i] = load(from.data + i * from.along);
    } else {
        for (int64_t i = 0; i < count; i++) {
            to[i] = splat(0);
            for (int lane = 0; lane < smaller(from.lanes, LANES); lane++) {
                ((Real *)&to[i])[lane] = from.data[lane * from.across + i * from.along];
            }
        }
    }
}

INLINE void write_crosswise(StridedVectors to, const Vector *from, int64_t count) {
    if (to.lanes >= LANES && to.along == 1 && count >= 4) {
        for (int64_t i = 0; i < count - 4; i += 4) write_four(to.data + i, to.across, from + i);
        write_four(to.data + count - 4, to.across, from + count - 4);
    } else if (to.lanes >= LANES && to.across == 1) {
        for (int64_t i = 0; i < count; i++) store(to.data + i * to.along, from[i]);
    } else {
        for (int64_t i = 0; i < count; i++) {
            for (int lane = 0; lane < smaller(to.lanes, LANES); lane++) {
                to.data[lane * to.across + i * to.along] = ((const Real *)&from[i])[lane];
            }
        }
    }
}
