// The running logarithm of a sum of exponentials, in float64. Data: result, input.
//
// It tracks the largest element so far, and the sum of exp(x - largest) over all the others.
#define REAL_IS_FLOAT64

#include "kernels/math/complex_functions.h"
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

// Tracks the largest real part so far, and the sum of exp(x - largest). An element that is not
// finite makes a result NaN or infinite, and the call is then declined.
static void scan_complex(double *re, double *im, int64_t count, double *peak, double total[2]) {
    double peaks[BUNDLE + 1] = {*peak}, decays[BUNDLE];
    for (int64_t i = 0; i < count; i++) peaks[i + 1] = *peak = re[i] > *peak ? re[i] : *peak;
    for (int64_t i = 0; i < count; i += LANES) {
        Vector x = load(re + i), largest = load(peaks + i + 1);
        Complex term = complex_exp((Complex){x - largest + 0 * x, load(im + i)});
        store(re + i, term.re), store(im + i, term.im);
        Vector rise = load(peaks + i) - largest;
        store(decays + i, EITHER(rise < 0, exp(rise), splat(1)));
    }
    for (int64_t i = 0; i < count; i++) {
        re[i] = total[0] = total[0] * decays[i] + re[i],
        im[i] = total[1] = total[1] * decays[i] + im[i];
    }
    for (int64_t i = 0; i < count; i += LANES) {
        Complex logarithm = complex_log((Complex){load(re + i), load(im + i)});
        store(re + i, load(peaks + i + 1) + logarithm.re), store(im + i, logarithm.im);
    }
}

// The first result is the first element, whatever its phase.
#define COMPLEX_SCAN(T, Part)                                                           \
    INLINE void lines_of_##T(const LinesPlan *plan, char *const *data, Bundle bundle) { \
        for (int64_t line = bundle.start; line < bundle.start + bundle.width; line++) { \
            Part *results = (Part *)data[0] + 2 * line;                                 \
            const Part *xs = (const Part *)data[1] + 2 * line;                          \
            double peak = xs[0], total[2] = {0, 0}, re[BUNDLE] = {0}, im[BUNDLE] = {0}; \
            for (int64_t first = 0, step = 2 * bundle.stride; first < bundle.length;    \
                 first += BUNDLE) {                                                     \
                int64_t count = smaller(BUNDLE, bundle.length - first);                 \
                for (int64_t i = 0, at = first * step; i < count; i++, at += step)      \
                    re[i] = xs[at], im[i] = xs[at + 1];                                 \
                scan_complex(re, im, count, &peak, total);                              \
                for (int64_t i = 0, at = first * step; i < count; i++, at += step)      \
                    results[at] = re[i], results[at + 1] = im[i];                       \
            }                                                                           \
            results[0] = xs[0], results[1] = xs[1];                                     \
        }                                                                               \
    }                                                                                   \
    LINES(logcumsumexp_##T, 64, lines_of_##T, lines_of_##T)

COMPLEX_SCAN(complex64, float32)
COMPLEX_SCAN(complex128, float64)
