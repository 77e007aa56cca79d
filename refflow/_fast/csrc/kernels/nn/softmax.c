// Softmax, log_softmax and logsumexp, and the gradients of the first two.
//
// A line is shifted by its largest element, so that no exponential overflows. Sums are in float64,
// but for short blocks of the exponentials, which are all positive.
#include "exponential_sums.h"
#include "kernels/reductions/lines.h"

// logsumexp shifts by a finite number, since infinity minus itself would be NaN.
INLINE Real shift_for(Form form, Real largest) {
    return form == LOGSUMEXP ? CLIP(largest, -REAL_MAX, REAL_MAX) : largest;
}

// Where an element is infinite, the sum only tells whether the result is NaN.
INLINE Real logsumexp_of(const Real *xs, Bundle line, Real largest, double sum) {
    if (largest < INFINITY) return shift_for(LOGSUMEXP, largest) + log(sum);
    for (int64_t i = 0; i < line.length; i++) {
        if (isnan(xs[i * line.stride])) return NAN;
    }
    return INFINITY;
}

// Data: result, input.

INLINE void normalise_along(Form form, char *const *data, Bundle line) {
    Real *results = (Real *)data[0] + (form == LOGSUMEXP ? line.number : line.start);
    const Real *xs = (const Real *)data[1] + line.start;
    Real largest = largest_of(xs, line.length);
    double sum = exponentiate(form, results, xs, line.length, shift_for(form, largest));
    if (form == LOGSUMEXP) {
        *results = logsumexp_of(xs, line, largest, sum);
    } else if (form == LOG_SOFTMAX) {
        map_run(results, xs, line.length, (Affine){largest, 1, -log(sum)});
    } else {
        Real scale = 1 / sum;
        for (int64_t i = 0; i < line.length; i++) results[i] *= scale;
    }
}

INLINE void normalise_across(Form form, char *const *data, Bundle bundle) {
    Real *results = (Real *)data[0] + (form == LOGSUMEXP ? bundle.number : bundle.start);
    const Real *xs = (const Real *)data[1] + bundle.start;
    int64_t width = bundle.width;
    Real largest[BUNDLE], shifts[BUNDLE], spare[BUNDLE];
    double sums[BUNDLE];
    for (int64_t i = 0; i < width; i++) largest[i] = -INFINITY, sums[i] = 0;
    FOR_ROWS(bundle) {
        FOR_VECTORS(width, put(largest, vector_at_least(get(largest), get(xs + at))));
    }
    for (int64_t i = 0; i < width; i++) shifts[i] = shift_for(form, largest[i]);
    FOR_ROWS(bundle) {
        Real *terms = form == SOFTMAX ? results + at : spare;
        FOR_VECTORS(width, put(terms, vector_decay(get(xs + at) - get(shifts))));
        for (int64_t i = 0; i < width; i++) sums[i] += terms[i];
    }
    if (form == LOGSUMEXP) {
        for (int64_t i = 0; i < width; i++)
            results[i] = logsumexp_of(xs + i, bundle, largest[i], sums[i]);
    } else if (form == LOG_SOFTMAX) {
        Real logs[BUNDLE];
        for (int64_t i = 0; i < width; i++) spare[i] = sums[i];
        FOR_VECTORS(width, put(logs, vector_log(get(spare))));
        FOR_ROWS(bundle)
        FOR_VECTORS(width, put(results + at, get(xs + at) - get(shifts) - get(logs)));
    } else {
        for (int64_t i = 0; i < width; i++) spare[i] = 1 / sums[i];
        FOR_ROWS(bundle) for (int64_t i = 0; i < width; i++) results[at + i] *= spare[i];
    }
}

// Data: the input's gradient, the result's gradient, the result.

INLINE Vector gradient(Form form, Vector grad, Vector y, Vector sum) {
    return form == SOFTMAX ? y * (grad - sum) : grad - vector_decay(y) * sum;
}

INLINE void differentiate_along(Form form, char *const *data, Bundle line) {
    Real *results = (Real *)data[0] + line.start;
    const Real *grads = (Real *)data[1] + line.start, *ys = (Real *)data[2] + line.start;
    Sums sums =
        sum_run(OF_GRAD, ys, grads, NULL, line.length, 0, (Upcoming){ys + line.length, results});
    Vector sum = splat(form == SOFTMAX ? sums.weighted : sums.plain);
    FOR_VECTORS(line.length, __builtin_prefetch(grads + line.length + i),
                put(results, gradient(form, get(grads), get(ys), sum)));
}

INLINE void differentiate_across(Form form, char *const *data, Bundle bundle) {
    Real *results = (Real *)data[0] + bundle.start, rounded[BUNDLE];
    const Real *grads = (Real *)data[1] + bundle.start, *ys = (Real *)data[2] + bundle.start;
    double sums[BUNDLE] = {0};
    FOR_ROWS(bundle) for (int64_t i = 0; i < bundle.width; i++) {
        sums[i] += (double)grads[at + i] * (form == SOFTMAX ? ys[at + i] : 1);
    }
    for (int64_t i = 0; i < bundle.width; i++) rounded[i] = sums[i];
    FOR_ROWS(bundle) {
        FOR_VECTORS(bundle.width,
                    put(results + at, gradient(form, get(grads + at), get(ys + at), get(rounded))));
    }
}

#define KERNEL(name, work, form)                                                         \
    INLINE void name##_along(const LinesPlan *plan, char *const *data, Bundle line) {    \
        work##_along(form, data, line);                                                  \
    }                                                                                    \
    INLINE void name##_across(const LinesPlan *plan, char *const *data, Bundle bundle) { \
        work##_across(form, data, bundle);                                               \
    }                                                                                    \
    LINES(JOIN(name, REAL_NAME), COST_OF_EXP, name##_along, name##_across)

KERNEL(softmax, normalise, SOFTMAX)
KERNEL(log_softmax, normalise, LOG_SOFTMAX)
KERNEL(logsumexp, normalise, LOGSUMEXP)
KERNEL(softmax_backward, differentiate, SOFTMAX)
KERNEL(log_softmax_backward, differentiate, LOG_SOFTMAX)
