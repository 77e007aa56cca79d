// The negative log-likelihood of one class for each sample, and its gradient.
#include "class_targets.h"

// Data: the loss, the log-probabilities, the targets, and the weights or NULL.
static Status add_up_losses(const void *plan, char *const *data) {
    Samples samples;
    if (weigh(&samples, plan, data + 2) != DONE) return DECLINED;
    WRITE_LOSS((Real *)data[0], &samples, i, target, -score_at(plan, data[1], i, target));
    return DONE;
}

static Status nll(const Arguments *arguments) {
    const Array *logs = tensor(arguments, 1);
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous_real(&staging, tensor(arguments, 0), WRITTEN);
    ClassPlan plan = plan_for(arguments, stage(&staging, logs, READ, logs->dtype, NULL));
    stage_targets(&staging, 2);
    return run_staged(&staging, add_up_losses, &plan);
}
EXPORT_REAL(nll)

typedef struct {
    Samples samples;
    char *result;
    const Real *grad;
} Gradient;

static Status fill_rows(const void *context, Range rows) {
    const Gradient *job = context;
    const ClassPlan *plan = job->samples.plan;
    int64_t width = plan->classes * plan->itemsize;
    memset(job->result + rows.begin * width, 0, length(rows) * width);
    for (int64_t i = rows.begin; i < rows.end; i++) {
        int64_t target = job->samples.targets[i];
        if (!counts(plan, target)) continue;
        Real slope = -share_of(&job->samples, job->grad, i);
        char *to = job->result + i * width + target * plan->itemsize;
        plan->write(to, 0, plan->itemsize, (char *)&slope, 0, REAL_BYTES, 1, 1);
    }
    return DONE;
}

// Data: the log-probabilities' gradient, the loss's gradient, the targets, and the weights or NULL.
static Status differentiate(const void *untyped, char *const *data) {
    const ClassPlan *plan = untyped;
    Gradient job = {.result = data[0], .grad = (const Real *)data[1]};
    if (weigh(&job.samples, plan, data + 2) != DONE) return DECLINED;
    return parallel_for(plan->samples, grain_for(plan->classes), fill_rows, &job);
}

static Status nll_backward(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    Staging staging;
    start_staging(&staging, arguments);
    ClassPlan plan =
        plan_for(arguments, stage_contiguous(&staging, result, WRITTEN, result->dtype));
    stage_contiguous_real(&staging, tensor(arguments, 1), READ);
    stage_targets(&staging, 2);
    return run_staged(&staging, differentiate, &plan);
}
EXPORT_REAL(nll_backward)
