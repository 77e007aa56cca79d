// The negative log-likelihood of one class for each sample, and its gradient, in float32.
#include "../runtime.h"

typedef struct {
    const ClassLossPlan *plan;
    const int64_t *targets;
    const float *weights;
    double total_weight;
} Samples;

INLINE bool counts(const ClassLossPlan *plan, int64_t target) {
    return target != plan->ignored && (uint64_t)target < (uint64_t)plan->classes;
}

INLINE double weight_of(const Samples *samples, int64_t target) {
    return samples->weights ? samples->weights[target] : 1;
}

// Checks the targets, and adds up their weights.
static Status weigh(Samples *samples, const ClassLossPlan *plan, char *const *data) {
    *samples = (Samples){plan, (int64_t *)data[2], plan->has_weight ? (float *)data[3] : NULL, 0};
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

// Data: the loss, the log-probabilities, the targets, and perhaps the weights.
static Status class_loss(const void *untyped, char *const *data) {
    const ClassLossPlan *plan = untyped;
    Samples samples;
    if (weigh(&samples, plan, data) != DONE) return DECLINED;
    float *result = (float *)data[0];
    const float *logs = (const float *)data[1];
    double total = 0;
    for (int64_t i = 0; i < plan->samples; i++) {
        int64_t target = samples.targets[i];
        double loss = 0;
        if (counts(plan, target)) {
            float chosen = logs[i * plan->scores.row + target * plan->scores.column];
            loss = -chosen * weight_of(&samples, target);
        }
        if (plan->reduction == REDUCE_NONE) result[i] = loss;
        total += loss;
    }
    if (plan->reduction == REDUCE_SUM) *result = total;
    if (plan->reduction == REDUCE_MEAN) *result = total / samples.total_weight;
    return DONE;
}
EXPORT(class_loss)

typedef struct {
    Samples samples;
    float *result;
    const float *grad;
} Gradient;

static Status fill_rows(const void *context, Range rows) {
    const Gradient *gradient = context;
    const Samples *samples = &gradient->samples;
    const ClassLossPlan *plan = samples->plan;
    double scale = plan->reduction == REDUCE_MEAN ? 1 / samples->total_weight : 1;
    float *result = gradient->result;
    memset(result + rows.begin * plan->classes, 0, length(rows) * plan->classes * sizeof(float));
    for (int64_t i = rows.begin; i < rows.end; i++) {
        int64_t target = samples->targets[i];
        if (!counts(plan, target)) continue;
        double grad = gradient->grad[plan->reduction == REDUCE_NONE ? i : 0] * scale;
        result[i * plan->classes + target] = -weight_of(samples, target) * grad;
    }
    return DONE;
}

// Data: the log-probabilities' gradient, the loss's gradient, the targets, and perhaps the weights.
static Status class_loss_gradient(const void *untyped, char *const *data) {
    const ClassLossPlan *plan = untyped;
    Gradient gradient = {.result = (float *)data[0], .grad = (const float *)data[1]};
    if (weigh(&gradient.samples, plan, data) != DONE) return DECLINED;
    return parallel_for(plan->samples, grain_for(plan->classes), fill_rows, &gradient);
}
EXPORT(class_loss_gradient)
