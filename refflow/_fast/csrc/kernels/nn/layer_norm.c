// Layer, RMS and group normalisation, and their gradients.
//
// A row is the elements that share statistics. It is read from memory once, for its sums, and then
// again from the cache. The parameters' gradients are added up over parts of the samples, which
// depend on the shape alone, and the parts are merged in order.
#include "kernels/common/slices.h"
#include "kernels/reductions/moments.h"

// For dense arrays of (samples, groups, channels, inner). A group's elements share statistics.
typedef struct {
    int64_t samples, groups, channels, inner;
    double eps;
    bool is_centred;
} LayerNormPlan;

typedef struct {
    double mean, scale;
} Standard;

INLINE Standard standardise(const LayerNormPlan *plan, const Real *x, int64_t count,
                            Upcoming upcoming) {
    Moments moments =
        plan->is_centred
            ? moments_of(x, count, upcoming)
            : (Moments){0, sum_run(OF_DEVIATION, x, NULL, NULL, count, 0, upcoming).weighted};
    return (Standard){moments.mean, 1 / sqrt(moments.squares / count + plan->eps)};
}

// Data: result, input, weight or NULL, bias or NULL.

static Status normalise_rows(const void *context, Range rows) {
    const Call *call = context;
    const LayerNormPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t inner = plan->inner, count = plan->channels * inner;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        int64_t first = plan->groups > 1 ? row % plan->groups * plan->channels : 0;
        const Real *weight = data[2] ? data[2] + first : NULL;
        const Real *bias = data[3] ? data[3] + first : NULL;
        const Real *x = data[1] + row * count;
        Real *result = data[0] + row * count;
        Standard standard = standardise(plan, x, count, (Upcoming){inner == 1 ? result : NULL});
        if (inner > 1) {
            for (int64_t c = 0; c < plan->channels; c++) {
                double slope = standard.scale * (weight ? weight[c] : 1);
                map_run(result + c * inner, x + c * inner, inner,
                        affine(standard.mean, slope, bias ? bias[c] : 0, 0));
            }
            continue;
        }
        Affine map = affine(standard.mean, standard.scale, 0, 0);
        FOR_VECTORS(count, {
            __builtin_prefetch(x + count + i);
            Vector y = (get(x) - map.centre) * map.slope + map.shift;
            if (weight) y *= get(weight);
            put(result, bias ? y + get(bias) : y);
        });
    }
    return DONE;
}

static Status normalise(const void *untyped, char *const *data) {
    const LayerNormPlan *plan = untyped;
    return parallel_for(plan->samples * plan->groups, grain_for(2 * plan->channels * plan->inner),
                        normalise_rows, &(Call){plan, data});
}

// Data: the gradients of the input, the weight and, if it is centred, the bias; then the result's
// gradient, the input, and the weight or NULL.

typedef struct {
    const LayerNormPlan *plan;
    Real *of_x, *of_weight, *of_bias;
    const Real *grad, *x, *weight;
    int64_t parts;
    double *partials;  // For each part, for each group: of its weights, and then of its biases.
} Backward;

// The statistics depend on the input, and cancel any shift or scaling of it.
INLINE Affine absorbed(const LayerNormPlan *plan, Standard standard, Sums sums, double gain) {
    double share = standard.scale / (plan->channels * plan->inner);
    double slope = -share * standard.scale * standard.scale * sums.weighted;
    return affine(standard.mean, slope, plan->is_centred ? -share * sums.plain : 0, gain);
}

// Differentiates a row in which each element has its own parameters.
INLINE void differentiate_elements(const Backward *job, int64_t start, const Real *weight,
                                   Real *restrict of_weight, Real *restrict of_bias) {
    int64_t count = job->plan->channels;
    const Real *x = job->x + start, *grad = job->grad + start;
    Real *restrict of_x = job->of_x + start;
    Standard standard = standardise(job->plan, x, count, (Upcoming){of_x});
    Upcoming next = {x + count, grad + count};
    Sums sums = weight ? sum_run(OF_WEIGHTED_GRAD, x, grad, weight, count, standard.mean, next)
                       : sum_run(OF_GRAD, x, grad, NULL, count, standard.mean, next);
    Affine map = absorbed(job->plan, standard, sums, standard.scale);
    Affine unit = affine(standard.mean, standard.scale, 0, 0);
    FOR_DISJOINT_VECTORS(count, {
        Vector deviation = get(x) - map.centre, g = get(grad);
        put(of_weight, get(of_weight) + g * (deviation * unit.slope + unit.shift));
        put(of_bias, get(of_bias) + g);
        if (weight) g *= get(weight);
        put(of_x, deviation * map.slope + map.shift + g * map.gain);
    });
}

// Differentiates a row of planes, each with one weight and one bias.
INLINE void differentiate_planes(const Backward *job, int64_t start, const Real *weight,
                                 double *of_weight, double *of_bias) {
    int64_t channels = job->plan->channels, inner = job->plan->inner;
    Standard standard = standardise(job->plan, job->x + start, channels * inner, (Upcoming){0});
    Sums all = {0, 0};
    for (int64_t c = 0, at = start; c < channels; c++, at += inner) {
        Sums sums = sum_run(OF_GRAD, job->x + at, job->grad + at, NULL, inner, standard.mean,
                            (Upcoming){job->of_x + at});
        of_weight[c] += sums.weighted * standard.scale;
        of_bias[c] += sums.plain;
        all.plain += sums.plain * (weight ? weight[c] : 1);
        all.weighted += sums.weighted * (weight ? weight[c] : 1);
    }
    Affine map = absorbed(job->plan, standard, all, 0);
    for (int64_t c = 0, at = start; c < channels; c++, at += inner) {
        map.gain = standard.scale * (weight ? weight[c] : 1);
        map_gradient_run(job->of_x + at, job->x + at, job->grad + at, inner, map);
    }
}

enum { ROWS_IN_BLOCK = 16, MOST_PARTS = 32 };

static Status differentiate_parts(const void *context, Range tasks) {
    const Backward *job = context;
    const LayerNormPlan *plan = job->plan;
    int64_t channels = plan->channels, count = channels * plan->inner;
    Real *block = scratch(SCRATCH_PACKED_A, 2 * channels * sizeof(Real));
    if (!block) return OUT_OF_MEMORY;
    memset(block, 0, 2 * channels * sizeof *block);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t group = task % plan->groups;
        Range samples = piece(plan->samples, job->parts, task / plan->groups);
        const Real *weight = job->weight ? job->weight + group * channels : NULL;
        double *totals = job->partials + task * 2 * channels;
        memset(totals, 0, 2 * channels * sizeof *totals);
        for (int64_t sample = samples.begin; sample < samples.end; sample++) {
            int64_t start = (sample * plan->groups + group) * count;
            if (plan->inner > 1) {
                differentiate_planes(job, start, weight, totals, totals + channels);
                continue;
            }
            differentiate_elements(job, start, weight, block, block + channels);
            if ((samples.end - 1 - sample) % ROWS_IN_BLOCK == 0) {
                for (int64_t i = 0; i < 2 * channels; i++) totals[i] += block[i], block[i] = 0;
            }
        }
    }
    return DONE;
}

static Status differentiate(const void *untyped, char *const *bytes) {
    const LayerNormPlan *plan = untyped;
    Real *const *results = (Real *const *)bytes, *const *operands = results + 2 + plan->is_centred;
    int64_t channels = plan->channels, width = 2 * plan->groups * channels;
    int64_t row = channels * plan->inner,
            least = larger(grain_for(4 * row), plan->inner > 1 ? 1 : 8);
    int64_t parts = smaller(MOST_PARTS, divide_up(plan->samples, least));
    Backward job = {plan,
                    results[0],
                    results[1],
                    plan->is_centred ? results[2] : NULL,
                    operands[0],
                    operands[1],
                    operands[2],
                    parts,
                    scratch(SCRATCH_KERNEL, parts * width * sizeof(double))};
    if (!job.partials) return OUT_OF_MEMORY;
    Status status = parallel_for(parts * plan->groups, grain_for(4 * row * (plan->samples / parts)),
                                 differentiate_parts, &job);
    if (status != DONE) return status;

    double *totals = job.partials;
    for (int64_t part = 1; part < parts; part++) {
        for (int64_t i = 0; i < width; i++) totals[i] += totals[part * width + i];
    }
    for (int64_t first = 0; first < plan->groups * channels; first += channels) {
        for (int64_t c = 0; c < channels; c++) {
            job.of_weight[first + c] = totals[2 * first + c];
            if (job.of_bias) job.of_bias[first + c] = totals[2 * first + channels + c];
        }
    }
    return DONE;
}

typedef struct {
    bool is_centred, is_backward;
    int64_t group;  // The channels in a group, or 0 if the last dims are normalised.
} Form;

// Attributes: the last dims or the number of groups, and eps.
static Status run_slice(const Arguments *arguments, const void *context) {
    const Form *form = context;
    const Array *x = tensor(arguments, 0);  // The first result has the input's shape.
    LayerNormPlan plan = {.eps = arguments->attributes[1].real, .is_centred = form->is_centred};
    if (form->group) {
        plan.samples = x->shape[0], plan.groups = x->shape[1] / form->group;
        plan.channels = form->group, plan.inner = count_elements(x, 2, x->ndim);
    } else {
        int first = arguments->attributes[0].items[0];
        plan.samples = count_elements(x, 0, first), plan.groups = plan.inner = 1;
        plan.channels = count_elements(x, first, x->ndim);
    }
    return form->is_backward
               ? run_contiguous_reals(arguments, 2 + plan.is_centred, differentiate, &plan)
               : run_contiguous_reals(arguments, 1, normalise, &plan);
}

static Status run_over_samples(const Arguments *arguments, const char *roles, bool is_centred,
                               bool is_backward) {
    const Attribute *first = &arguments->attributes[0];
    Form form = {is_centred, is_backward,
                 first->items ? 0 : tensor(arguments, 0)->shape[1] / first->integer};
    Slicing slicing = {roles, dims_before(form.group ? 2 : first->items[0]), form.group};
    return run_in_slices(arguments, slicing, run_slice, &form);
}

#define ENTRY(name, ...)                                 \
    static Status name(const Arguments *arguments) {     \
        return run_over_samples(arguments, __VA_ARGS__); \
    }                                                    \
    EXPORT_REAL(name)

ENTRY(layer_norm, "xx--", true, false)
ENTRY(layer_norm_backward, "x++xx-", true, true)
ENTRY(rms_norm, "xx-", false, false)
ENTRY(rms_norm_backward, "x+xx-", false, true)
ENTRY(group_norm, "xxcc", true, false)
ENTRY(group_norm_backward, "xCCxxc", true, true)
