// float32 softmax and log_softmax over contiguous rows. Data: result, input.
//
// A row is shifted by its largest element, so that no exponential overflows, and summed in float64.
#include "elementary.h"

enum { LANES = 16 };

// A NaN is passed over here. It spreads through the sum.
static float largest_of(const float *xs, int64_t count) {
    float lanes[LANES], largest = -INFINITY;
    int64_t done = 0;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = -INFINITY;
    for (; done + LANES <= count; done += LANES) {
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
            lanes[lane] = xs[done + lane] > lanes[lane] ? xs[done + lane] : lanes[lane];
        }
    }
    for (int lane = 0; lane < LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    for (; done < count; done++) largest = xs[done] > largest ? xs[done] : largest;
    return largest;
}

// Writes exp(x - shift) for each x, and gives their sum.
static double exponentiate(float *restrict results, const float *xs, int64_t count, float shift) {
    for (int64_t i = 0; i < count; i++) results[i] = exp_float32(xs[i] - shift);

    double lanes[LANES] = {0}, sum = 0;
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES) {
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += results[done + lane];
    }
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    for (; done < count; done++) sum += results[done];
    return sum;
}

INLINE Status normalise_rows(const Call *call, Range rows, bool as_logarithm) {
    int64_t size = ((const SoftmaxPlan *)call->plan)->columns;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        float *restrict results = (float *)call->data[0] + row * size;
        const float *xs = (const float *)call->data[1] + row * size;
        float largest = largest_of(xs, size);
        double sum = exponentiate(results, xs, size, largest);
        if (as_logarithm) {
            float log_sum = log(sum);
            for (int64_t i = 0; i < size; i++) results[i] = (xs[i] - largest) - log_sum;
        } else {
            float scale = 1 / sum;
            for (int64_t i = 0; i < size; i++) results[i] *= scale;
        }
    }
    return DONE;
}

static Status softmax_rows(const void *call, Range rows) {
    return normalise_rows(call, rows, false);
}

static Status log_softmax_rows(const void *call, Range rows) {
    return normalise_rows(call, rows, true);
}

static Status for_rows(const SoftmaxPlan *plan, char *const *data, Task task) {
    enum { COST_OF_EXP = 4 };  // In additions.
    return parallel_for(plan->rows, grain_for(plan->columns * COST_OF_EXP), task,
                        &(Call){plan, data});
}

static Status softmax(const void *plan, char *const *data) {
    return for_rows(plan, data, softmax_rows);
}
EXPORT(softmax)

static Status log_softmax(const void *plan, char *const *data) {
    return for_rows(plan, data, log_softmax_rows);
}
EXPORT(log_softmax)
