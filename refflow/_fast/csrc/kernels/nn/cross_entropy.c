// The cross entropy of logits with one class for each sample, and its gradient.
//
// The forward pass keeps only the two terms of each row's logsumexp, from which the gradient finds
// the softmax again. Threads share the rows, and widen those of 16-bit floats one at a time.
#include "class_targets.h"
#include "exponential_sums.h"

typedef struct {
    Samples samples;
    const char *logits;
    Real *peaks, *logs;  // Of each row: the largest logit, and log(sum(exp(logit - peak))).
    char *result;
    const Real *grad;
} Job;

// Returns a row of logits as `Real`s, using the buffer if they are not.
INLINE const Real *row_of(const Job *job, int64_t sample, Real *buffer) {
    const ClassPlan *plan = job->samples.plan;
    const char *row = job->logits + sample * plan->sample_stride;
    if (!buffer) return (const Real *)row;
    plan->read((char *)buffer, 0, REAL_BYTES, row, 0, plan->itemsize, 1, plan->classes);
    return buffer;
}

static Status measure_rows(const void *context, Range rows) {
    const Job *job = context;
    const ClassPlan *plan = job->samples.plan;
    Real *buffer = NULL;
    if (plan->itemsize != REAL_BYTES &&
        !(buffer = scratch(SCRATCH_KERNEL, plan->classes * REAL_BYTES)))
        return OUT_OF_MEMORY;
    for (int64_t i = rows.begin; i < rows.end; i++) {
        const Real *xs = row_of(job, i, buffer);
        job->peaks[i] = largest_of(xs, plan->classes);
        job->logs[i] = log(exponentiate(LOGSUMEXP, NULL, xs, plan->classes, job->peaks[i]));
    }
    return DONE;
}

// Data: the loss, the peaks, the logarithms, the total weight or NULL, the logits, the targets, and
// the weights or NULL.
static Status add_up_losses(const void *untyped, char *const *data) {
    const ClassPlan *plan = untyped;
    Job job = {.logits = data[4], .peaks = (Real *)data[1], .logs = (Real *)data[2]};
    if (weigh(&job.samples, plan, data + 5) != DONE) return DECLINED;
    Status status = parallel_for(plan->samples, grain_for(COST_OF_EXP * (plan->classes + 16)),
                                 measure_rows, &job);
    if (status != DONE) return status;
    WRITE_LOSS((Real *)data[0], &job.samples, i, target,
               job.logs[i] + ((double)job.peaks[i] - score_at(plan, job.logits, i, target)));
    if (data[3]) *(Real *)data[3] = job.samples.total_weight;
    return DONE;
}

INLINE const Array *stage_logits(Staging *staging, const Array *logits) {
    bool has_rows = logits->strides[1] == 1;
    return has_rows ? stage(staging, logits, READ, logits->dtype, NULL)
                    : stage_contiguous(staging, logits, READ, logits->dtype);
}

// Only a mean has the total weight among its results.
static Status cross_entropy(const Arguments *arguments) {
    int results = arguments->tensor_count - 3;
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < 4; i++)
        stage_contiguous_real(&staging, i < results ? tensor(arguments, i) : NULL, WRITTEN);
    ClassPlan plan = plan_for(arguments, stage_logits(&staging, tensor(arguments, results)));
    stage_targets(&staging, results + 1);
    return run_staged(&staging, add_up_losses, &plan);
}
EXPORT_REAL(cross_entropy)

static Status differentiate_rows(const void *context, Range rows) {
    const Job *job = context;
    const ClassPlan *plan = job->samples.plan;
    Real *buffer = NULL;
    if (plan->itemsize != REAL_BYTES &&
        !(buffer = scratch(SCRATCH_KERNEL, plan->classes * REAL_BYTES)))
        return OUT_OF_MEMORY;
    for (int64_t sample = rows.begin; sample < rows.end; sample++) {
        const Real *xs = row_of(job, sample, buffer);
        char *row = job->result + sample * plan->classes * plan->itemsize;
        Real *slopes = buffer ? buffer : (Real *)row, peak = job->peaks[sample];
        Real share = share_of(&job->samples, job->grad, sample), logarithm = job->logs[sample];
        int64_t target = job->samples.targets[sample];
        bool has_target = counts(plan, target);
        double chosen = has_target ? expm1((double)xs[target] - peak - logarithm) * share : 0;
        Real scale = share * exp(-(double)logarithm);
        FOR_DISJOINT_VECTORS(plan->classes, put(slopes, vector_decay(get(xs) - peak) * scale));
        if (has_target) slopes[target] = chosen;
        if (buffer)
            plan->write(row, 0, plan->itemsize, (char *)buffer, 0, REAL_BYTES, 1, plan->classes);
    }
    return DONE;
}

// Data: the logits' gradient, the loss's gradient, the logits, the targets, the weights or NULL,
// the peaks, the logarithms.
static Status differentiate(const void *untyped, char *const *data) {
    const ClassPlan *plan = untyped;
    Job job = {{0}, data[2], (Real *)data[5], (Real *)data[6], data[0], (const Real *)data[1]};
    if (weigh(&job.samples, plan, data + 3) != DONE) return DECLINED;
    return parallel_for(plan->samples, grain_for(COST_OF_EXP * (plan->classes + 16)),
                        differentiate_rows, &job);
}

static Status cross_entropy_backward(const Arguments *arguments) {
    const Array *logits = tensor(arguments, 2), *statistics = arguments->tensors[5].items;
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, logits->dtype);
    stage_contiguous_real(&staging, tensor(arguments, 1), READ);
    ClassPlan plan = plan_for(arguments, stage_logits(&staging, logits));
    stage_targets(&staging, 3);
    for (int i = 0; i < 2; i++) stage_contiguous_real(&staging, &statistics[i], READ);
    return run_staged(&staging, differentiate, &plan);
}
EXPORT_REAL(cross_entropy_backward)
