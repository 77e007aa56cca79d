// Pointwise loops for arithmetic whose arrays are all of one 16-bit float.
//
// They convert in registers. That spares the trip through buffers of float32, which would take
// longer than the arithmetic. The results are the same.
#include "kernels/common/dtypes.h"
#include "kernels/common/lanes.h"

typedef struct {
    Vector first, second;
} Pair;

typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

// Loads the even and the odd elements as two vectors, which needs no shuffle.
INLINE Pair load_bfloat16(const bfloat16 *from) {
    Bits both = *(const Bits *)from;
    return (Pair){(Vector)(both << 16), (Vector)(both & 0xffff0000)};
}

// A NaN made from bfloat16 has no low bits, so rounding leaves it a NaN.
INLINE Bits round_high_half(Vector x) { return (Bits)x + 0x7fff + (((Bits)x >> 16) & 1); }

INLINE void store_bfloat16(bfloat16 *to, Pair pair) {
    *(Bits *)to = (round_high_half(pair.first) >> 16) | (round_high_half(pair.second) & 0xffff0000);
}

#define LOOP(name, T, operator)                                                                   \
    static void pointwise_##name##_##T(char *const *data, int64_t count, const double *unused) {  \
        T *results = (T *)data[0];                                                                \
        const T *xs = (const T *)data[1], *ys = (const T *)data[2];                               \
        int64_t i = 0;                                                                            \
        for (; i + 2 * LANES <= count; i += 2 * LANES) {                                          \
            Pair x = load_##T(xs + i), y = load_##T(ys + i);                                      \
            store_##T(results + i, (Pair){x.first operator y.first, x.second operator y.second}); \
        }                                                                                         \
        for (; i < count; i++)                                                                    \
            results[i] = narrow_to_##T(widen_##T(xs[i]) operator widen_##T(ys[i]));               \
    }                                                                                             \
    EXPORT_AS("pointwise_" #name "_" #T, "TTT", pointwise_##name##_##T)

#define ARITHMETIC(T) LOOP(add, T, +) LOOP(sub, T, -) LOOP(mul, T, *) LOOP(div, T, /)

ARITHMETIC(bfloat16)

#ifdef __F16C__
#if LANES == 16
typedef __m256i_u Halves;
#else
typedef __m128i_u Halves;
#endif

INLINE Pair load_float16(const float16 *from) {
    return (Pair){X86(cvtph_ps)(((const Halves *)from)[0]),
                  X86(cvtph_ps)(((const Halves *)from)[1])};
}

INLINE void store_float16(float16 *to, Pair pair) {
    ((Halves *)to)[0] = X86(cvtps_ph)(pair.first, _MM_FROUND_TO_NEAREST_INT);
    ((Halves *)to)[1] = X86(cvtps_ph)(pair.second, _MM_FROUND_TO_NEAREST_INT);
}

ARITHMETIC(float16)
#endif

// These only change the sign bit.
#define SIGN_LOOP(name, T, expression)                                                           \
    static void pointwise_##name##_##T(char *const *data, int64_t count, const double *unused) { \
        T *results = (T *)data[0];                                                               \
        const T *xs = (const T *)data[1];                                                        \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) results[i] = (expression);      \
    }                                                                                            \
    EXPORT_AS("pointwise_" #name "_" #T, "TT", pointwise_##name##_##T)

#define SIGN_LOOPS(T) SIGN_LOOP(neg, T, xs[i] ^ 0x8000) SIGN_LOOP(abs, T, xs[i] & 0x7fff)

SIGN_LOOPS(bfloat16)
SIGN_LOOPS(float16)

// Neighbouring floats of one sign have neighbouring bits.
#define NEXT_AFTER(T)                                                                             \
    static void pointwise_nextafter_##T(char *const *data, int64_t count, const double *unused) { \
        T *results = (T *)data[0], nan = narrow_to_##T(NAN);                                      \
        const T *xs = (const T *)data[1], *ys = (const T *)data[2];                               \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {                                \
            float x = widen_##T(xs[i]), y = widen_##T(ys[i]);                                     \
            T next = x == 0 ? (ys[i] & 0x8000) + 1 : (y > x) == (x > 0) ? xs[i] + 1 : xs[i] - 1;  \
            results[i] = (x != x) | (y != y) ? nan : x == y ? ys[i] : next;                       \
        }                                                                                         \
    }                                                                                             \
    EXPORT_AS("pointwise_nextafter_" #T, "TTT", pointwise_nextafter_##T)

NEXT_AFTER(bfloat16)
NEXT_AFTER(float16)

#define NOT_EQUAL(T)                                                                       \
    static void pointwise_ne_##T(char *const *data, int64_t count, const double *unused) { \
        boolean *results = (boolean *)data[0];                                             \
        const T *xs = (const T *)data[1], *ys = (const T *)data[2];                        \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) results[i] =              \
            widen_##T(xs[i]) != widen_##T(ys[i]);                                          \
    }                                                                                      \
    EXPORT_AS("pointwise_ne_" #T, "BTT", pointwise_ne_##T)

NOT_EQUAL(bfloat16)
