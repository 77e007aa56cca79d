// The forward-backward algorithm of connectionist temporal classification, in float64.
//
// Vectors lie along the states of one sample, and threads share the samples.
#define REAL_IS_FLOAT64

#include "kernels/common/staging.h"
#include "kernels/math/short_names.h"

// The data ends with these four. The log-probabilities are (steps, samples, classes).
enum { LOGS, STATES, TIMES, LENGTHS };

typedef struct {
    int64_t steps, samples, classes, states;
    bool is_backward;
} AlignmentPlan;

// A row has a number for each state, and at least two of -inf on either side.
typedef struct {
    const double *logs;
    const int64_t *states;
    int64_t steps, count, pitch, step_stride;
    double *skips;  // 0 where a state may be reached from the one two before it, and else -inf.
    double *emitted, *rows;
} Sample;

// log(exp(a) + exp(b) + exp(c)), which is NaN if one of them is.
INLINE Vector log_sum(Vector a, Vector b, Vector c) {
    Vector peak = at_least(at_least(a, b), c), shift = pick(fabs(peak) == INFINITY, 0, peak);
    Vector sum = exp(a - shift) + exp(b - shift) + exp(c - shift);
    return pick(sum == 0, -INFINITY, shift + log(pick(sum == 0, 1, sum)));
}

INLINE Vector unless_barred(Vector skip, Vector reach) { return pick(skip == 0, reach, skip); }

static void emit(const Sample *sample, int64_t step) {
    const double *logs = sample->logs + step * sample->step_stride;
    for (int64_t s = 0; s < sample->count; s++) sample->emitted[s] = logs[sample->states[s]];
}

// Fills a row for each number of steps taken, and returns the log-likelihood.
static double run_forward(const Sample *sample) {
    double *row = sample->rows;
    row[0] = 0;
    for (int64_t step = 0; step < sample->steps; step++, row += sample->pitch) {
        emit(sample, step);
        for (int64_t s = 0; s < sample->count; s += LANES) {
            Vector skipping = unless_barred(load(sample->skips + s), load(row + s - 2));
            Vector reach =
                log_sum(load(row + s), load(row + s - 1), skipping) + load(sample->emitted + s);
            store_first(row + sample->pitch + s, reach, sample->count - s);
        }
    }
    return log_sum(splat(row[sample->count - 1]), splat(row[sample->count - 2]),
                   splat(-INFINITY))[0];
}

// Adds to each class the probability of the states that emit it. `rest` is a spare row.
static void run_backward(const Sample *sample, double *rest, double likelihood, double grad,
                         double *result) {
    rest[sample->count - 1] = 0, rest[larger(sample->count - 2, 0)] = 0;
    for (int64_t step = sample->steps - 1; step >= 0; step--) {
        double *row = sample->rows + (step + 1) * sample->pitch;
        emit(sample, step);
        for (int64_t s = 0; s < sample->count; s += LANES) {
            store(row + s, exp(load(row + s) + load(rest + s) - likelihood));
            store_first(rest + s, load(rest + s) + load(sample->emitted + s), sample->count - s);
        }
        // The probabilities add up to 1. Dividing by their sum cancels the error that they share.
        double total = 0;
        for (int64_t s = 0; s < sample->count; s++) total += row[s];
        double scale = isfinite(total) && total > 0 ? grad / total : grad;
        for (int64_t s = 0; s < sample->count; s++)
            result[step * sample->step_stride + sample->states[s]] += scale * row[s];
        for (int64_t s = 0; s < sample->count; s += LANES) {
            Vector skipping = unless_barred(load(sample->skips + s + 2), load(rest + s + 2));
            store_first(rest + s, log_sum(load(rest + s), load(rest + s + 1), skipping),
                        sample->count - s);
        }
    }
}

static Status align_samples(const void *context, Range samples) {
    const Call *call = context;
    const AlignmentPlan *plan = call->plan;
    char *const *data = call->data + 1 + plan->is_backward;
    double *result = (double *)call->data[0];
    for (int64_t n = samples.begin; n < samples.end; n++) {
        Sample sample = {(const double *)data[LOGS] + n * plan->classes,
                         (const int64_t *)data[STATES] + n * plan->states,
                         ((const int64_t *)data[TIMES])[n],
                         2 * ((const int64_t *)data[LENGTHS])[n] + 1};
        if ((uint64_t)sample.steps > (uint64_t)plan->steps ||
            (uint64_t)sample.count > (uint64_t)plan->states)
            return DECLINED;
        sample.pitch = sample.count + 2 * LANES + 2,
        sample.step_stride = plan->samples * plan->classes;
        int64_t size = (sample.steps + 4) * sample.pitch + 2;
        double *memory = scratch(SCRATCH_KERNEL, size * sizeof(double));
        if (!memory) return OUT_OF_MEMORY;
        for (int64_t i = 0; i < size; i++) memory[i] = -INFINITY;
        sample.skips = memory + 2, sample.emitted = sample.skips + sample.pitch;
        sample.rows = sample.emitted + 2 * sample.pitch;
        for (int64_t s = 0; s < sample.count; s++) {
            if ((uint64_t)sample.states[s] >= (uint64_t)plan->classes) return DECLINED;
            if (s >= 2 && sample.states[s] != sample.states[s - 2]) sample.skips[s] = 0;
        }
        double likelihood = run_forward(&sample);
        if (!plan->is_backward) {
            result[n] = likelihood;
            continue;
        }
        for (int64_t step = 0; step < plan->steps; step++) {
            memset(result + step * sample.step_stride + n * plan->classes, 0,
                   plan->classes * sizeof(double));
        }
        if (likelihood == -INFINITY) continue;
        run_backward(&sample, sample.emitted + sample.pitch, likelihood,
                     ((const double *)call->data[1])[n], result + n * plan->classes);
    }
    return DONE;
}

static Status align(const void *untyped, char *const *data) {
    const AlignmentPlan *plan = untyped;
    return parallel_for(plan->samples, grain_for(16 * plan->steps * plan->states), align_samples,
                        &(Call){plan, data});
}

// Tensors: the result, for the gradient that of the log-likelihoods, and the four operands.
static Status log_likelihood(const Arguments *arguments) {
    int first = arguments->tensor_count - 4;
    const Array *logs = tensor(arguments, first + LOGS),
                *states = tensor(arguments, first + STATES);
    AlignmentPlan plan = {logs->shape[0], logs->shape[1], logs->shape[2], states->shape[1],
                          first == 2};
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < arguments->tensor_count; i++) {
        stage_contiguous(&staging, tensor(arguments, i), i ? READ : WRITTEN,
                         i <= first ? FLOAT64 : INT64);
    }
    return run_staged(&staging, align, &plan);
}
EXPORT(log_likelihood)
