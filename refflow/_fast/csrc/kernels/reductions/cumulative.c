// Cumulative sums and products, and their gradients. Data: result, input. Floats accumulate
// in float64.
#include "kernels/common/dtypes.h"
#include "kernels/common/lanes.h"
#include "lines.h"
#include "runtime/arguments.h"

// Computes a cumulative sum four floats at a time. Each group is summed first, so that only one
// addition in four waits for the running total. Returns how many elements it did.
INLINE int64_t add_up_groups(float *results, const float *xs, int64_t count, double *total) {
    int64_t done = 0;
#ifdef __AVX2__
    __m256d carry = _mm256_set1_pd(*total), nothing = _mm256_set1_pd(-0.);
    for (; done + 4 <= count; done += 4) {
        __m256d group = _mm256_cvtps_pd(_mm_loadu_ps(xs + done));
        group += _mm256_unpacklo_pd(nothing, group);
        __m256d pairs = _mm256_unpackhi_pd(group, group);
        __m256d swapped = _mm256_permute2f128_pd(pairs, pairs, 1);
        group += _mm256_blend_pd(nothing, swapped, 0xc);
        _mm_storeu_ps(results + done, _mm256_cvtpd_ps(group + carry));
        carry += pairs + swapped;
    }
    *total = carry[0];
#endif
    return done;
}

#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) _Generic((a), complex128: complex_product(a, b), default: (a) * (b))

#define SCAN(name, T, Total, identity, combine, head_start)                                  \
    INLINE void name##_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {    \
        T *results = (T *)data[0] + line.start;                                              \
        const T *xs = (const T *)data[1] + line.start;                                       \
        Total total = identity;                                                              \
        int64_t i = head_start;                                                              \
        if (!i) results[i++] = total = xs[0];                                                \
        for (; i < line.length; i++) results[i] = total = combine(total, xs[i]);             \
    }                                                                                        \
                                                                                             \
    INLINE void name##_across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) { \
        T *results = (T *)data[0] + bundle.start;                                            \
        const T *xs = (const T *)data[1] + bundle.start;                                     \
        Total totals[BUNDLE];                                                                \
        for (int64_t i = 0; i < bundle.width; i++) results[i] = totals[i] = xs[i];           \
        for (int64_t at = bundle.stride; at < bundle.length * bundle.stride;                 \
             at += bundle.stride) {                                                          \
            _Pragma("GCC ivdep") for (int64_t i = 0; i < bundle.width; i++) {                \
                results[at + i] = totals[i] = combine(totals[i], xs[at + i]);                \
            }                                                                                \
        }                                                                                    \
    }                                                                                        \
    LINES(name##_##T, 2, name##_along_##T, name##_across_##T)

SCAN(cumsum, float32, float64, -0., PLUS, add_up_groups(results, xs, line.length, &total))
SCAN(cumsum, float64, float64, 0, PLUS, 0)
SCAN(cumsum, int32, int32, 0, PLUS, 0)
SCAN(cumsum, int64, int64, 0, PLUS, 0)
SCAN(cumsum, complex64, complex128, 0, PLUS, 0)
SCAN(cumsum, complex128, complex128, 0, PLUS, 0)
SCAN(running_sum, float32, float32, 0, PLUS, 0)
SCAN(running_sum, float64, float64, 0, PLUS, 0)
SCAN(cumprod, float32, float64, 1, TIMES, 0)
SCAN(cumprod, float64, float64, 1, TIMES, 0)
SCAN(cumprod, int32, int32, 1, TIMES, 0)
SCAN(cumprod, int64, int64, 1, TIMES, 0)
SCAN(cumprod, complex64, complex128, 1, TIMES, 0)
SCAN(cumprod, complex128, complex128, 1, TIMES, 0)

// Solves tail[i] = terms[i] + factors[i + 1] tail[i + 1] from the end. Data: result, terms,
// factors, and for the gradient of a cumulative product, those products. The one before each tail
// scales it.
#define TAIL(name, T, Total, is_scaled)                                                        \
    INLINE void name##_of_##T(char *const *data, Bundle bundle, int64_t width) {               \
        T *results = (T *)data[0] + bundle.start;                                              \
        const T *terms = (const T *)data[1] + bundle.start,                                    \
                *factors = (const T *)data[2] + bundle.start;                                  \
        const T *products = (const T *)data[2 + is_scaled] + bundle.start;                     \
        Total carried[BUNDLE];                                                                 \
        for (int64_t i = 0; i < width; i++) carried[i] = 0;                                    \
        for (int64_t at = (bundle.length - 1) * bundle.stride; at >= 0; at -= bundle.stride) { \
            _Pragma("GCC ivdep") for (int64_t i = 0; i < width; i++) {                         \
                Total tail = terms[at + i] + carried[i];                                       \
                results[at + i] =                                                              \
                    is_scaled && at ? TIMES(tail, products[at - bundle.stride + i]) : tail;    \
                carried[i] = TIMES(tail, factors[at + i]);                                     \
            }                                                                                  \
        }                                                                                      \
    }                                                                                          \
    INLINE void name##_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {      \
        name##_of_##T(data, line, 1);                                                          \
    }                                                                                          \
    INLINE void name##_across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) {   \
        name##_of_##T(data, bundle, bundle.width);                                             \
    }                                                                                          \
    LINES(name##_##T, 4, name##_along_##T, name##_across_##T)

#define TAILS(T, Total) \
    TAIL(discounted_tail, T, Total, false) TAIL(cumprod_backward, T, Total, true)

TAILS(float32, float64)
TAILS(float64, float64)
TAILS(complex64, complex128)
TAILS(complex128, complex128)
