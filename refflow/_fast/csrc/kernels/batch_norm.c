// float32 batch normalisation, on arrays of (outer, channels, inner).
//
// Each kernel is made of two passes: sums over every channel, taken in float64, and an affine map
// with coefficients per channel. Vectors lie along `inner`. When that is 1, as for a channels-last
// image, they lie along the channels instead.
#include <math.h>

#include "../runtime.h"

enum { LANES = 16 };

INLINE bool is_channels_last(const BatchNormPlan *plan) { return plan->inner == 1; }

// The channels that are summed together: one, or as many as there are lanes.
INLINE int64_t group_size(const BatchNormPlan *plan) { return is_channels_last(plan) ? LANES : 1; }

typedef struct {
    double plain[LANES], weighted[LANES];
} Sums;

// For each channel of a group, the sums of g and of g (x - centre). Without `grad`, g is x -
// centre.
INLINE Sums sum_group(const BatchNormPlan *plan, Range channels, const float *x, const float *grad,
                      bool has_grad, const double *centres) {
    double centre[LANES];
    for (int lane = 0; lane < LANES; lane++) centre[lane] = centres[lane % length(channels)];

    Sums sums = {0};
    int64_t run = length(channels) * plan->inner;
    for (int64_t outer = 0; outer < plan->outer; outer++) {
        int64_t start = (outer * plan->channels + channels.begin) * plan->inner;
        for (int64_t at = start; at < start + run; at += LANES) {
            int64_t lanes = smaller(LANES, start + run - at);
            for (int64_t lane = 0; lane < lanes; lane++) {
                double deviation = x[at + lane] - centre[lane];
                double g = has_grad ? grad[at + lane] : deviation;
                sums.plain[lane] += g;
                sums.weighted[lane] += g * deviation;
            }
        }
    }
    for (int lane = 1; lane < LANES && !is_channels_last(plan); lane++) {
        sums.plain[0] += sums.plain[lane];
        sums.weighted[0] += sums.weighted[lane];
    }
    return sums;
}

static Range channels_of(const BatchNormPlan *plan, int64_t group) {
    int64_t size = group_size(plan);
    return (Range){group * size, smaller((group + 1) * size, plan->channels)};
}

static Status for_groups(const BatchNormPlan *plan, Task task, const void *context) {
    int64_t size = group_size(plan), grain = grain_for(size * plan->outer * plan->inner);
    return parallel_for(divide_up(plan->channels, size), grain, task, context);
}

// The statistics. Data: mean, variance, input, and the running mean and variance if there are any.

static Status measure_groups(const void *context, Range groups) {
    const Call *call = context;
    const BatchNormPlan *plan = call->plan;
    float *const *data = (float *const *)call->data;
    double count = plan->outer * plan->inner, momentum = plan->momentum;
    for (int64_t group = groups.begin; group < groups.end; group++) {
        Range channels = channels_of(plan, group);
        // The mean first, as the variance would cancel if it were taken about any other centre.
        double means[LANES] = {0};
        Sums sums = sum_group(plan, channels, data[2], NULL, false, means);
        for (int lane = 0; lane < LANES; lane++) means[lane] = sums.plain[lane] / count;
        sums = sum_group(plan, channels, data[2], NULL, false, means);

        for (int64_t c = channels.begin; c < channels.end; c++) {
            double mean = means[c - channels.begin], squares = sums.weighted[c - channels.begin];
            data[0][c] = mean;
            data[1][c] = squares / count;
            if (plan->has_running) {
                data[3][c] = (1 - momentum) * data[3][c] + momentum * mean;
                data[4][c] = (1 - momentum) * data[4][c] + momentum * squares / (count - 1);
            }
        }
    }
    return DONE;
}

static Status batch_statistics(const void *plan, char *const *data) {
    return for_groups(plan, measure_groups, &(Call){plan, data});
}
EXPORT(batch_statistics)

// result = (x - centre) slope + shift + grad gain. Either x or grad may be NULL, to drop its terms.
typedef struct {
    const BatchNormPlan *plan;
    float *result;
    const float *x, *grad, *centre;
    float *slope, *shift, *gain;
} Affine;

// `step` is a constant: 1 when the run goes along the channels, and 0 when it stays in one.
INLINE void map_run(const Affine *map, int64_t start, int64_t count, int64_t channel, int step) {
    float *restrict result = map->result + start;
    const float *centre = map->centre + channel, *slope = map->slope + channel;
    const float *shift = map->shift + channel, *gain = map->gain + channel;
    const float *x = map->x, *grad = map->grad;
    if (!grad) {
        for (int64_t i = 0, c = 0; i < count; i++, c += step) {
            result[i] = (x[start + i] - centre[c]) * slope[c] + shift[c];
        }
    } else if (!x) {
        for (int64_t i = 0, c = 0; i < count; i++, c += step) result[i] = grad[start + i] * gain[c];
    } else {
        for (int64_t i = 0, c = 0; i < count; i++, c += step) {
            result[i] =
                (x[start + i] - centre[c]) * slope[c] + shift[c] + grad[start + i] * gain[c];
        }
    }
}

static Status map_rows(const void *context, Range rows) {
    const Affine *map = context;
    int64_t channels = map->plan->channels;
    for (int64_t row = rows.begin; row < rows.end; row++)
        map_run(map, row * channels, channels, 0, 1);
    return DONE;
}

static Status map_planes(const void *context, Range planes) {
    const Affine *map = context;
    int64_t inner = map->plan->inner, channel = planes.begin % map->plan->channels;
    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        map_run(map, plane * inner, inner, channel, 0);
        if (++channel == map->plan->channels) channel = 0;
    }
    return DONE;
}

static Status apply(const Affine *map) {
    const BatchNormPlan *plan = map->plan;
    if (is_channels_last(plan)) {
        return parallel_for(plan->outer, grain_for(plan->channels), map_rows, map);
    }
    return parallel_for(plan->outer * plan->channels, grain_for(plan->inner), map_planes, map);
}

static bool allocate_coefficients(Affine *map) {
    int64_t channels = map->plan->channels;
    map->slope = scratch(SCRATCH_KERNEL, 3 * channels * sizeof(float));
    if (!map->slope) return false;
    map->shift = map->slope + channels;
    map->gain = map->shift + channels;
    return true;
}

// The normalisation. Data: result, input, mean, variance, and those of weight and bias that exist.

static Status batch_norm(const void *untyped, char *const *bytes) {
    const BatchNormPlan *plan = untyped;
    float *const *data = (float *const *)bytes;
    const float *variance = data[3], *weight = plan->has_weight ? data[4] : NULL;
    const float *bias = plan->has_bias ? data[4 + plan->has_weight] : NULL;
    Affine map = {plan, .result = data[0], .x = data[1], .centre = data[2]};
    if (!allocate_coefficients(&map)) return OUT_OF_MEMORY;
    for (int64_t c = 0; c < plan->channels; c++) {
        map.slope[c] = (weight ? weight[c] : 1) / sqrt(variance[c] + plan->eps);
        map.shift[c] = bias ? bias[c] : 0;
    }
    return apply(&map);
}
EXPORT(batch_norm)

// The gradients. Data: those of the input, the weight and the bias; then the output's gradient,
// input, mean, variance, and the weight if there is one.

typedef struct {
    Affine map;
    const float *variance, *weight;
    float *of_weight, *of_bias;
} Backward;

static Status differentiate_groups(const void *context, Range groups) {
    const Backward *backward = context;
    const Affine *map = &backward->map;
    const BatchNormPlan *plan = map->plan;
    double count = plan->outer * plan->inner;
    for (int64_t group = groups.begin; group < groups.end; group++) {
        Range channels = channels_of(plan, group);
        double means[LANES] = {0};
        for (int64_t i = 0; i < length(channels); i++) means[i] = map->centre[channels.begin + i];
        Sums sums = sum_group(plan, channels, map->x, map->grad, true, means);

        for (int64_t c = channels.begin; c < channels.end; c++) {
            double scale = 1 / sqrt(backward->variance[c] + plan->eps);
            double gain = backward->weight ? scale * backward->weight[c] : scale;
            double of_weight = scale * sums.weighted[c - channels.begin];
            double of_bias = sums.plain[c - channels.begin];
            backward->of_weight[c] = of_weight;
            backward->of_bias[c] = of_bias;
            map->gain[c] = gain;
            map->slope[c] = -gain * scale * of_weight / count;
            map->shift[c] = -gain * of_bias / count;
        }
    }
    return DONE;
}

static Status batch_norm_gradients(const void *untyped, char *const *bytes) {
    const BatchNormPlan *plan = untyped;
    float *const *data = (float *const *)bytes;
    Backward backward = {
        .map = {plan, .result = data[0], .grad = data[3], .x = data[4], .centre = data[5]},
        .variance = data[6],
        .weight = plan->has_weight ? data[7] : NULL,
        .of_weight = data[1],
        .of_bias = data[2],
    };
    if (!allocate_coefficients(&backward.map)) return OUT_OF_MEMORY;
    for_groups(plan, differentiate_groups, &backward);
    if (!plan->training) backward.map.x = NULL;  // Running statistics do not move with the input.
    return apply(&backward.map);
}
EXPORT(batch_norm_gradients)
