// Lane-wise operations on a `Vector` that C has no operator for, and vectors of doubles.
#pragma once

#include <math.h>

#include "simd.h"

#ifdef __SSE2__
#include <immintrin.h>
#if LANES == 16
#define X86(name) _mm512_##name
#elif LANES == 8
#define X86(name) _mm256_##name
#else
#define X86(name) _mm_##name
#endif
#endif

// Builds a vector by evaluating the expression for each `lane`.
#define EACH_LANE(expression)                                                \
    ({                                                                       \
        Vector each_;                                                        \
        for (int lane = 0; lane < LANES; lane++) each_[lane] = (expression); \
        each_;                                                               \
    })

INLINE Vector vector_pick(IntVector mask, Vector yes, Vector no) {
    return (Vector)((mask & (IntVector)yes) | (~mask & (IntVector)no));
}

INLINE bool in_any_lane(IntVector mask) {
#if LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(X86)
    return X86(movemask_ps)((Vector)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE Vector vector_fabs(Vector x) { return (Vector)((IntVector)x & INT32_MAX); }

INLINE Vector vector_copysign(Vector size, Vector sign) {
    return (Vector)((IntVector)vector_fabs(size) | ((IntVector)sign & INT32_MIN));
}

// Both return `x` if either operand is NaN.

INLINE Vector vector_at_most(Vector x, Vector limit) {
#ifdef X86
    return X86(min_ps)(limit, x);
#else
    return vector_pick(limit < x, limit, x);
#endif
}

INLINE Vector vector_at_least(Vector x, Vector limit) {
#ifdef X86
    return X86(max_ps)(limit, x);
#else
    return vector_pick(limit > x, limit, x);
#endif
}

INLINE Vector vector_sqrt(Vector x) {
#ifdef X86
    return X86(sqrt_ps)(x);
#else
    return EACH_LANE(sqrtf(x[lane]));
#endif
}

// Computes a b + c without rounding the product.
INLINE Vector exact_multiply_add(Vector a, Vector b, Vector c) {
#ifdef __FMA__
    return X86(fmadd_ps)(a, b, c);
#else
    return EACH_LANE((double)a[lane] * b[lane] + c[lane]);
#endif
}

// Like `load_first`, but fills the remaining lanes with `padding`.
INLINE Vector load_padded(const float *from, int count, float padding) {
    return vector_pick(EACH_LANE(lane) < (float)count, load_first(from, count), splat(padding));
}

INLINE float largest_lane(Vector value) {
#ifdef X86
    union {
        Vector whole;
        __m128 quads[LANES / 4];
    } parts = {value};
    __m128 top = parts.quads[0];
    for (int quad = 1; quad < LANES / 4; quad++) top = _mm_max_ps(top, parts.quads[quad]);
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return _mm_max_ps(top, _mm_shuffle_ps(top, top, 1))[0];
#else
    return fmaxf(fmaxf(value[0], value[1]), fmaxf(value[2], value[3]));
#endif
}

// Stores the first `count` lanes, of which there are at most LANES.
INLINE void store_lanes(float *to, Vector value, int count) {
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
#else
    // Store in pieces, since a masked store may be slower.
    const float *from = (const float *)&value;
    _Pragma("GCC unroll 4") for (int size = LANES; size > 0; size /= 2) {
        if (count & size) memcpy(to, from, size * sizeof *to), to += size, from += size;
    }
#endif
}

// As wide as a `Vector`, so with half as many lanes.
enum { WIDE_LANES = LANES / 2 };
typedef double Wide __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

INLINE Wide load_widened(const float *from) {
#if LANES == 16
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif LANES == 8
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return (Wide){from[0], from[1]};
#endif
}

INLINE double sum_wide_lanes(Wide value) {
    double sum = value[0];
    for (int lane = 1; lane < WIDE_LANES; lane++) sum += value[lane];
    return sum;
}
