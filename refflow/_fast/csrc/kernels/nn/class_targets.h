// The targets of a loss that takes one class for each sample.
#pragma once

#include "kernels/common/staging.h"

typedef enum { REDUCE_NONE, REDUCE_SUM, REDUCE_MEAN } LossReduction;

// The scores are a matrix of any floating dtype, with a row for each sample.
typedef struct {
    int64_t samples, classes, ignored;
    int64_t sample_stride, class_stride, itemsize;  // Of the scores, in bytes.
    Converter read, write;                          // From their dtype to `Real`, and back.
    LossReduction reduction;
} ClassPlan;

typedef struct {
    const ClassPlan *plan;
    const int64_t *targets;
    const Real *weights;  // They may be NULL.
    double total_weight;
} Samples;

// The last attributes: ignore_index, reduction.
INLINE ClassPlan plan_for(const Arguments *arguments, const Array *scores) {
    const Attribute *last = &arguments->attributes[arguments->attribute_count - 2];
    return (ClassPlan){scores->shape[0],
                       scores->shape[1],
                       last[0].integer,
                       scores->strides[0] * scores->itemsize,
                       scores->strides[1] * scores->itemsize,
                       scores->itemsize,
                       converter(scores->dtype, REAL_DTYPE),
                       converter(REAL_DTYPE, scores->dtype),
                       is_string(&last[1], "mean")  ? REDUCE_MEAN
                       : is_string(&last[1], "sum") ? REDUCE_SUM
                                                    : REDUCE_NONE};
}

// Stages the targets, which are at this position, and the weights that follow them.
INLINE void stage_targets(Staging *staging, int position) {
    stage_contiguous(staging, tensor(staging->arguments, position), READ, INT64);
    stage_contiguous_real(staging, tensor(staging->arguments, position + 1), READ);
}

INLINE bool counts(const ClassPlan *plan, int64_t target) {
    return target != plan->ignored && (uint64_t)target < (uint64_t)plan->classes;
}

INLINE double weight_of(const Samples *samples, int64_t target) {
    return samples->weights ? samples->weights[target] : 1;
}

// Adds up the weights of the staged targets. It declines one that is out of range, for which the
// reference raises.
static Status weigh(Samples *samples, const ClassPlan *plan, char *const *data) {
    *samples = (Samples){plan, (int64_t *)data[0], (Real *)data[1], 0};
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

// Writes the loss, given how to find that of one unweighted sample.
#define WRITE_LOSS(result, weighed, i, target, unweighted)                                       \
    do {                                                                                         \
        const ClassPlan *plan_ = (weighed)->plan;                                                \
        double total = 0;                                                                        \
        for (int64_t i = 0; i < plan_->samples; i++) {                                           \
            int64_t target = (weighed)->targets[i];                                              \
            double loss = counts(plan_, target) ? (unweighted) * weight_of(weighed, target) : 0; \
            if (plan_->reduction == REDUCE_NONE) (result)[i] = loss;                             \
            total += loss;                                                                       \
        }                                                                                        \
        if (plan_->reduction == REDUCE_SUM) *(result) = total;                                   \
        if (plan_->reduction == REDUCE_MEAN) *(result) = total / (weighed)->total_weight;        \
    } while (0)

INLINE Real score_at(const ClassPlan *plan, const char *scores, int64_t sample, int64_t class) {
    const char *at = scores + sample * plan->sample_stride + class * plan->class_stride;
    if (plan->itemsize == REAL_BYTES) return *(const Real *)at;
    Real score;
    plan->read((char *)&score, 0, REAL_BYTES, at, 0, plan->itemsize, 1, 1);
    return score;
}

// The derivative of the loss by that of one unweighted sample, times the loss's gradient.
INLINE double share_of(const Samples *samples, const Real *grad, int64_t sample) {
    const ClassPlan *plan = samples->plan;
    int64_t target = samples->targets[sample];
    if (!counts(plan, target)) return 0;
    double own = grad[plan->reduction == REDUCE_NONE ? sample : 0];
    return weight_of(samples, target) *
           (plan->reduction == REDUCE_MEAN ? own / samples->total_weight : own);
}
