// Lane-wise operations on a `Vector` that C has no operator for, and vectors of doubles.
#pragma once

#include <math.h>

#include "simd.h"

// Builds a vector by evaluating the expression for each `lane`.
#define EACH_LANE(expression)                                                \
    ({                                                                       \
        Vector each_;                                                        \
        for (int lane = 0; lane < LANES; lane++) each_[lane] = (expression); \
        each_;                                                               \
    })

// Returns `usual`, except that each `lane` where `rare` is set evaluates `call`.
#define EXCEPT(rare, usual, call)                                      \
    ({                                                                 \
        IntVector rare_ = (rare);                                      \
        Vector result_ = (usual);                                      \
        if (__builtin_expect(in_any_lane(rare_), 0)) {                 \
            result_ = EACH_LANE(rare_[lane] ? (call) : result_[lane]); \
        }                                                              \
        result_;                                                       \
    })

INLINE Vector vector_pick(IntVector mask, Vector yes, Vector no) {
    return (Vector)((mask & (IntVector)yes) | (~mask & (IntVector)no));
}

INLINE bool in_any_lane(IntVector mask) {
#if VECTOR_BYTES == 64
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(X86)
    return NATIVE(movemask)((Vector)mask);
#elif defined(NEON)
    return vmaxvq_u32((uint32x4_t)mask);
#else
    return mask[0] | mask[1] | mask[LANES - 2] | mask[LANES - 1];
#endif
}

#define SIGN_BITS ((IntVector)splat(-0.0))

INLINE Vector vector_fabs(Vector x) { return (Vector)((IntVector)x & ~SIGN_BITS); }

INLINE Vector vector_copysign(Vector size, Vector sign) {
    return (Vector)((IntVector)vector_fabs(size) | ((IntVector)sign & SIGN_BITS));
}

// Both return `x` if either operand is NaN.

INLINE Vector vector_at_most(Vector x, Vector limit) {
#ifdef X86
    return NATIVE(min)(limit, x);
#else
    return vector_pick(limit < x, limit, x);
#endif
}

INLINE Vector vector_at_least(Vector x, Vector limit) {
#ifdef X86
    return NATIVE(max)(limit, x);
#else
    return vector_pick(limit > x, limit, x);
#endif
}

INLINE Vector vector_sqrt(Vector x) {
#ifdef NATIVE
    return NATIVE(sqrt)(x);
#else
    return EACH_LANE(sqrt(x[lane]));
#endif
}

// Rounds to a whole number, with ties going to the even one.
INLINE Vector vector_rint(Vector x) {
    Real rounder = REAL_BYTES == 4 ? 0x1p23 : 0x1p52;  // No larger number has a fraction.
    Vector size = vector_fabs(x);
    return vector_pick(size < rounder, vector_copysign((size + rounder) - rounder, x), x);
}

// Computes a b + c without rounding the product.
INLINE Vector exact_multiply_add(Vector a, Vector b, Vector c) {
#if defined(__FMA__)
    return NATIVE(fmadd)(a, b, c);
#elif defined(NEON)
    return NATIVE(fma)(c, a, b);
#elif REAL_BYTES == 4
    return EACH_LANE((double)a[lane] * b[lane] + c[lane]);
#else
    return EACH_LANE(fma(a[lane], b[lane], c[lane]));
#endif
}

// Like `load_first`, but fills the remaining lanes with `padding`.
INLINE Vector load_padded(const Real *from, int count, Real padding) {
    return vector_pick(LANE_NUMBERS < count, load_first(from, count), splat(padding));
}

// No lane may be NaN.
INLINE Real largest_lane(Vector value) {
#if VECTOR_BYTES == 64
    return NATIVE(reduce_max)(value);
#elif defined(NEON)
    return NATIVE(maxv)(value);
#else
#define OPPOSITE_HALF(lane) ((lane) ^ (LANES / 2))
#define NEIGHBOUR(lane) ((lane) ^ 1)
    value = vector_at_least(value, SHUFFLE(IntVector, value, value, LIST_LANES(OPPOSITE_HALF)));
    value = vector_at_least(value, SHUFFLE(IntVector, value, value, LIST_LANES(NEIGHBOUR)));
    return value[0] > value[2 % LANES] ? value[0] : value[2 % LANES];
#endif
}

// Stores the first `count` lanes, of which there are at most LANES.
INLINE void store_lanes(Real *to, Vector value, int count) {
#if VECTOR_BYTES == 64
    NATIVE(mask_storeu)(to, (1 << count) - 1, value);
#else
    // Store in pieces, since a masked store may be slower.
    const Real *from = (const Real *)&value;
    _Pragma("GCC unroll 4") for (int size = LANES; size > 0; size /= 2) {
        if (count & size) memcpy(to, from, size * sizeof *to), to += size, from += size;
    }
#endif
}

// Doubles, as wide as a `Vector`.
enum { WIDE_LANES = VECTOR_BYTES / 8 };
typedef double Wide __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));

INLINE Wide widen_floats(const float *from) {
#if VECTOR_BYTES == 64
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif VECTOR_BYTES == 32
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#elif defined(NEON)
    return vcvt_f64_f32(vld1_f32(from));
#else
    return (Wide){from[0], from[1]};
#endif
}

INLINE void store_as_floats(float *to, Wide value) {
    typedef float Floats __attribute__((vector_size(VECTOR_BYTES / 2), aligned(4), may_alias));
    *(Floats *)to = __builtin_convertvector(value, Floats);
}

INLINE Wide load_widened(const Real *from) {
#if REAL_BYTES == 4
    return widen_floats(from);
#else
    return *(const Wide *)from;
#endif
}

INLINE double sum_wide_lanes(Wide value) {
    double sum = value[0];
    for (int lane = 1; lane < WIDE_LANES; lane++) sum += value[lane];
    return sum;
}
