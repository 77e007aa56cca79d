// Vectors whose lanes come from different rows of memory: transposes, four elements at a time.
#pragma once

#include "simd.h"

#if LANES == 16
#define IN_EACH_QUAD(a, b, c, d) \
    QUAD_AT(0, a, b, c, d), QUAD_AT(4, a, b, c, d), QUAD_AT(8, a, b, c, d), QUAD_AT(12, a, b, c, d)
#elif LANES == 8
#define IN_EACH_QUAD(a, b, c, d) QUAD_AT(0, a, b, c, d), QUAD_AT(4, a, b, c, d)
#else
#define IN_EACH_QUAD(a, b, c, d) a, b, c, d
#endif
#define QUAD_AT(first, a, b, c, d) first + a, first + b, first + c, first + d

// Transposes the 4x4 matrix that each quad of four vectors makes.
INLINE void transpose_quads(Vector *to, Vector a, Vector b, Vector c, Vector d) {
    Vector ab_low = SHUFFLE(IntVector, a, b, IN_EACH_QUAD(0, LANES, 1, LANES + 1));
    Vector ab_high = SHUFFLE(IntVector, a, b, IN_EACH_QUAD(2, LANES + 2, 3, LANES + 3));
    Vector cd_low = SHUFFLE(IntVector, c, d, IN_EACH_QUAD(0, LANES, 1, LANES + 1));
    Vector cd_high = SHUFFLE(IntVector, c, d, IN_EACH_QUAD(2, LANES + 2, 3, LANES + 3));
    to[0] = SHUFFLE(IntVector, ab_low, cd_low, IN_EACH_QUAD(0, 1, LANES, LANES + 1));
    to[1] = SHUFFLE(IntVector, ab_low, cd_low, IN_EACH_QUAD(2, 3, LANES + 2, LANES + 3));
    to[2] = SHUFFLE(IntVector, ab_high, cd_high, IN_EACH_QUAD(0, 1, LANES, LANES + 1));
    to[3] = SHUFFLE(IntVector, ab_high, cd_high, IN_EACH_QUAD(2, 3, LANES + 2, LANES + 3));
}

// Quad `q` of the vector lies at `q * stride`.
INLINE Vector load_quads(const float *from, int64_t stride) {
#if LANES == 16
    __m512 all = _mm512_castps128_ps512(_mm_loadu_ps(from));
    all = _mm512_insertf32x4(all, _mm_loadu_ps(from + stride), 1);
    all = _mm512_insertf32x4(all, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(all, _mm_loadu_ps(from + 3 * stride), 3);
#elif LANES == 8
    __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from));
    return _mm256_insertf128_ps(low, _mm_loadu_ps(from + stride), 1);
#else
    return load(from);
#endif
}

INLINE void store_quads(float *to, int64_t stride, Vector value) {
#if LANES == 16
    _mm_storeu_ps(to, _mm512_castps512_ps128(value));
    _mm_storeu_ps(to + stride, _mm512_extractf32x4_ps(value, 1));
    _mm_storeu_ps(to + 2 * stride, _mm512_extractf32x4_ps(value, 2));
    _mm_storeu_ps(to + 3 * stride, _mm512_extractf32x4_ps(value, 3));
#elif LANES == 8
    _mm_storeu_ps(to, _mm256_castps256_ps128(value));
    _mm_storeu_ps(to + stride, _mm256_extractf128_ps(value, 1));
#else
    store(to, value);
#endif
}

// to[i][lane] = from[lane * stride + i], for i below 4.
INLINE void read_four(Vector *to, const float *from, int64_t stride) {
    transpose_quads(to, load_quads(from, 4 * stride), load_quads(from + stride, 4 * stride),
                    load_quads(from + 2 * stride, 4 * stride),
                    load_quads(from + 3 * stride, 4 * stride));
}

INLINE void write_four(float *to, int64_t stride, const Vector *from) {
    Vector rows[4];
    transpose_quads(rows, from[0], from[1], from[2], from[3]);
    for (int row = 0; row < 4; row++) store_quads(to + row * stride, 4 * stride, rows[row]);
}

// Describes a run of strided vectors: vector `i` has the elements `data[lane * across + i *
// along]`.
typedef struct {
    float *data;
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
                ((float *)&to[i])[lane] = from.data[lane * from.across + i * from.along];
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
                to.data[lane * to.across + i * to.along] = ((const float *)&from[i])[lane];
            }
        }
    }
}
