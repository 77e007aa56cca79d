// The negative log-likelihood of one class for each sample, and its gradient. They
// decline a target that is out of range, for which the reference raises.
#include "kernels/common/staging.h"

typedef enum { REDUCE_NONE, REDUCE_SUM, REDUCE_MEAN } LossReduction;

typedef struct {
    int64_t samples, classes, ignored;
    int64_t sample_stride, class_stride;  // Of the log-probabilities.
    LossReduction reduction;
} NllPlan;

typedef struct {
    const NllPlan *plan;
    const int64_t *targets;
    const Real *weights;
    double total_weight;
} Samples;

INLINE bool counts(const NllPlan *plan, int64_t target) {
    return target != plan->ignored && (uint64_t)target < (uint64_t)plan->classes;
}

INLINE double weight_of(const Samples *samples, int64_t target) {
    return samples->weights ? samples->weights[target] : 1;
}

// Checks the targets, and adds up their weights.
static Status weigh(Samples *samples, const NllPlan *plan, char *const *data) {
    *samples = (Samples){plan, (int64_t *)data[2], (Real *)data[3], 0};
    double total = 0;
    for (int64_t i = 0; i < plan->samples; i++) {
        int64_t target = samples->targets[i];
        if (target == plan->ignored) continue;
        if (!counts(plan, target)) return DECLINED;
        total += weight_of(samples, target);
    }
    samples->total_weight = total;
    return DONE;
}

// Data: the loss, the log-probabilities, the targets, and the weights or NULL.
static Status add_up_losses(const void *untyped, char *const *data) {
    const NllPlan *plan = untyped;
    Samples samples;
    if (weigh(&samples, plan, data) != DONE) return DECLINED;
    Real *result = (Real *)data[0];
    const Real *logs = (const Real *)data[1];
    double total = 0;
    for (int64_t i = 0; i < plan->samples; i++) {
        int64_t target = samples.targets[i];
        double loss = 0;
        if (counts(plan, target)) {
            Real chosen = logs[i * plan->sample_stride + target * plan->class_stride];
            loss = -chosen * weight_of(&samples, target);
        }
        if (plan->reduction == REDUCE_NONE) result[i] = loss;
        total += loss;
    }
    if (plan->reduction == REDUCE_SUM) *result = total;
    if (plan->reduction == REDUCE_MEAN) *result = total / samples.total_weight;
    return DONE;
}

typedef struct {
    Samples samples;
    Real *result;
    const Real *grad;
} Gradient;

static Status fill_rows(const void *context, Range rows) {
    const Gradient *gradient = context;
    const Samples *samples = &gradient->samples;
    const NllPlan *plan = samples->plan;
    double scale = plan->reduction == REDUCE_MEAN ? 1 / samples->total_weight : 1;
    Real *result = gradient->result;
    memset(result + rows.begin * plan->classes, 0, length(rows) * plan->classes * sizeof(Real));
    for (int64_t i = rows.begin; i < rows.end; i++) {
        int64_t target = samples->targets[i];
        if (!counts(plan, target)) continue;
        double grad = gradient->grad[plan->reduction == REDUCE_NONE ? i : 0] * scale;
        result[i * plan->classes + target] = -weight_of(samples, target) * grad;
    }
    return DONE;
}

// Data: the log-probabilities' gradient, the loss's gradient, the targets, and the weights or NULL.
static Status differentiate(const void *untyped, char *const *data) {
    const NllPlan *plan = untyped;
    Gradient gradient = {.result = (Real *)data[0], .grad = (const Real *)data[1]};
    if (weigh(&gradient.samples, plan, data) != DONE) return DECLINED;
    return parallel_for(plan->samples, grain_for(plan->classes), fill_rows, &gradient);
}

// The first two tensors are staged already. The last attributes: ignore_index, reduction.
static Status run_nll(const Arguments *arguments, Staging *staging, const Array *scores,
                      Kernel kernel) {
    const Attribute *last = &arguments->attributes[arguments->attribute_count - 2];
    NllPlan plan = {
        .samples = scores->shape[0],
        .classes = scores->shape[1],
        .ignored = last[0].integer,
        .sample_stride = scores->strides[0],
        .class_stride = scores->strides[1],
        .reduction = is_string(&last[1], "mean")  ? REDUCE_MEAN
                     : is_string(&last[1], "sum") ? REDUCE_SUM
                                                  : REDUCE_NONE,
    };
    stage_contiguous(staging, tensor(arguments, 2), READ, INT64);
    stage_contiguous_real(staging, tensor(arguments, 3), READ);
    return run_staged(staging, kernel, &plan);
}

static Status nll(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous_real(&staging, tensor(arguments, 0), WRITTEN);
    const Array *logs = stage_real(&staging, tensor(arguments, 1), READ, NULL);
    return run_nll(arguments, &staging, logs, add_up_losses);
}
EXPORT_REAL(nll)

static Status nll_backward(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    const Array *result = stage_contiguous_real(&staging, tensor(arguments, 0), WRITTEN);
    stage_contiguous_real(&staging, tensor(arguments, 1), READ);
    return run_nll(arguments, &staging, result, differentiate);
}
EXPORT_REAL(nll_backward)
