// The running logarithm of a sum of exponentials, in float64. Data: result, input.
//
// It tracks the largest element so far, and the sum of exp(x - largest) over all the others.
#define REAL_IS_FLOAT64

#include "kernels/pointwise/vector_loops.h"
#include "lines.h"

// The ratio of the smaller exponential to the larger.
INLINE Vector ratio_of(Vector x, Vector largest) {
    return pick(x == largest, 1, exp(-fabs(x - largest)));
}

#define SCAN(T)                                                                                    \
    INLINE void along_##T(const LinesPlan *plan, char *const *data, Bundle line) {                 \
        double peaks[BUNDLE + 1], rests[BUNDLE], rest = 0;                                         \
        peaks[BUNDLE] = -INFINITY;                                                                 \
        for (int64_t first = 0; first < line.length; first += BUNDLE) {                            \
            const T *xs = (const T *)data[1] + line.start + first;                                 \
            int64_t count = smaller(BUNDLE, line.length - first);                                  \
            double peak = peaks[0] = peaks[BUNDLE];                                                \
            for (int64_t i = 0; i < count; i++) peaks[i + 1] = peak = xs[i] > peak ? xs[i] : peak; \
            FOR_EACH_VECTOR(count,                                                                 \
                            store(rests + i, ratio_of(ELEMENTS_OF(xs), ELEMENTS_OF(peaks))));      \
            for (int64_t i = 0; i < count; i++) {                                                  \
                rests[i] = rest =                                                                  \
                    peaks[i + 1] > peaks[i] ? (1 + rest) * rests[i] : rest + rests[i];             \
            }                                                                                      \
            FOR_EACH_VECTOR(                                                                       \
                count, store_elements((T *)data[0] + line.start + first + i, sizeof(T),            \
                                      ELEMENTS_OF(peaks + 1) + log1p(ELEMENTS_OF(rests)), lanes)); \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    INLINE void across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) {              \
        double peaks[BUNDLE], rests[BUNDLE];                                                       \
        for (int64_t i = 0; i < BUNDLE; i++) peaks[i] = -INFINITY, rests[i] = 0;                   \
        FOR_ROWS(bundle)                                                                           \
        FOR_EACH_VECTOR(bundle.width, {                                                            \
            Vector x = ELEMENTS_OF((const T *)data[1] + bundle.start + at),                        \
                   peak = load(peaks + i);                                                         \
            Vector ratio = ratio_of(x, peak), rest = load(rests + i);                              \
            rest = pick(x > peak, (1 + rest) * ratio, rest + ratio), peak = at_least(peak, x);     \
            store(peaks + i, peak), store(rests + i, rest);                                        \
            store_elements((T *)data[0] + bundle.start + at + i, sizeof(T), peak + log1p(rest),    \
                           lanes);                                                                 \
        });                                                                                        \
    }                                                                                              \
    LINES(logcumsumexp_##T, 16, along_##T, across_##T)

SCAN(float32)
SCAN(float64)
