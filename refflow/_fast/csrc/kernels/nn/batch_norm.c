// Batch normalisation, on arrays of (outer, channels, inner).
//
// There are two kinds of pass: sums over every channel, taken in float64, and an affine map with
// coefficients per channel. Vectors lie along `inner`, and threads share the channels. When `inner`
// is 1, as for a channels-last image, vectors lie along the channels, and threads share parts of
// the rows, which depend on the shape alone.
#include "kernels/common/slices.h"
#include "kernels/reductions/moments.h"

enum { CHANNEL_DIM = 1 << 1 };  // As a set of dims.

typedef struct {
    int64_t outer, channels, inner;
    double eps, momentum;
    bool training;
} BatchNormPlan;

INLINE bool is_channels_last(const BatchNormPlan *plan) { return plan->inner == 1; }

INLINE Sums sum_planes(const BatchNormPlan *plan, Term term, const Real *x, const Real *grad,
                       int64_t channel, double centre) {
    Tally tally = {0};
    for (int64_t outer = 0; outer < plan->outer; outer++) {
        int64_t start = (outer * plan->channels + channel) * plan->inner;
        int64_t next = outer + 1 < plan->outer ? start + plan->channels * plan->inner
                                               : (channel + 1) * plan->inner;
        Upcoming upcoming = {x + next, term == OF_GRAD ? grad + next : NULL};
        tally_run(&tally, term, x + start, term == OF_GRAD ? grad + start : NULL, NULL, plan->inner,
                  centre, upcoming);
    }
    return total_of(&tally);
}

static Status for_channels(const BatchNormPlan *plan, Task task, const void *context) {
    return parallel_for(plan->channels, grain_for(plan->outer * plan->inner), task, context);
}

// Channels-last: the sums of all channels at once, and a map of all channels at once.

enum { MOST_PARTS = 32, ROWS_AT_ONCE = 4, LEAST_ROWS = 32 };

typedef struct {
    const BatchNormPlan *plan;
    Real *result;
    const Real *x, *grad;  // Either may be NULL, to drop its terms.
    int64_t parts;
    double *centres, *sums;  // The sums of each part: all plain ones, then all weighted ones.
    Real *centre, *slope, *shift, *gain;
} Rows;

static bool prepare_rows(Rows *rows) {
    int64_t channels = rows->plan->channels, least = larger(LEAST_ROWS, grain_for(channels));
    rows->parts = smaller(MOST_PARTS, divide_up(rows->plan->outer, least));
    int64_t doubles = (1 + 2 * rows->parts) * channels;
    rows->centres = scratch(SCRATCH_KERNEL, doubles * sizeof(double) + channels * sizeof(Affine));
    if (!rows->centres) return false;
    rows->sums = rows->centres + channels;
    rows->centre = (Real *)(rows->centres + doubles);
    rows->slope = rows->centre + channels;
    rows->shift = rows->slope + channels;
    rows->gain = rows->shift + channels;
    return true;
}

INLINE void add_rows(const Rows *rows, Term term, int64_t first, int count, double *plain) {
    int64_t channels = rows->plan->channels, c = 0;
    const Real *x = rows->x, *grad = rows->grad;
    const double *centres = rows->centres;
    double *weighted = plain + channels;
    for (; c + WIDE_LANES <= channels; c += WIDE_LANES) {
        Wide centre = *(const Wide *)(centres + c), sum = *(Wide *)(plain + c),
             product = *(Wide *)(weighted + c);
        for (int row = 0; row < count; row++) {
            int64_t at = (first + row) * channels + c;
            if (c % 16 == 0) __builtin_prefetch(x + at + count * channels);
            Wide deviation = load_widened(x + at) - centre;
            Wide g = term == OF_GRAD ? load_widened(grad + at) : deviation;
            sum += g, product += g * deviation;
        }
        *(Wide *)(plain + c) = sum, *(Wide *)(weighted + c) = product;
    }
    for (; c < channels; c++) {
        for (int row = 0; row < count; row++) {
            int64_t at = (first + row) * channels + c;
            double deviation = x[at] - centres[c], g = term == OF_GRAD ? grad[at] : deviation;
            plain[c] += g, weighted[c] += g * deviation;
        }
    }
}

INLINE void sum_part_of(const Rows *rows, Term term, int64_t part) {
    double *sums = rows->sums + 2 * part * rows->plan->channels;
    memset(sums, 0, 2 * rows->plan->channels * sizeof *sums);
    Range range = piece(rows->plan->outer, rows->parts, part);
    int64_t row = range.begin;
    for (; row + ROWS_AT_ONCE <= range.end; row += ROWS_AT_ONCE)
        add_rows(rows, term, row, ROWS_AT_ONCE, sums);
    for (; row < range.end; row++) add_rows(rows, term, row, 1, sums);
}

static Status sum_parts(const void *context, Range parts) {
    const Rows *rows = context;
    for (int64_t part = parts.begin; part < parts.end; part++) {
        rows->grad ? sum_part_of(rows, OF_GRAD, part) : sum_part_of(rows, OF_DEVIATION, part);
    }
    return DONE;
}

static void sum_rows(const Rows *rows) {
    parallel_for(rows->parts, 1, sum_parts, rows);
    int64_t width = 2 * rows->plan->channels;
    for (int64_t part = 1; part < rows->parts; part++) {
        for (int64_t i = 0; i < width; i++) rows->sums[i] += rows->sums[part * width + i];
    }
}

INLINE Sums sums_of(const Rows *rows, int64_t c) {
    return (Sums){rows->sums[c], rows->sums[rows->plan->channels + c]};
}

INLINE void set_map(const Rows *rows, int64_t c, Affine map) {
    rows->centre[c] = map.centre, rows->slope[c] = map.slope;
    rows->shift[c] = map.shift, rows->gain[c] = map.gain;
}

static Status map_rows(const void *context, Range range) {
    const Rows rows = *(const Rows *)context;
    int64_t channels = rows.plan->channels;
    for (int64_t at = range.begin * channels; at < range.end * channels; at += channels) {
        FOR_VECTORS(channels, {
            Vector y = {0};
            if (rows.x)
                y = (get(rows.x + at) - get(rows.centre)) * get(rows.slope) + get(rows.shift);
            put(rows.result + at, rows.grad ? y + get(rows.grad + at) * get(rows.gain) : y);
        });
    }
    return DONE;
}

static Status map_all_rows(const Rows *rows) {
    return parallel_for(rows->plan->outer, grain_for(rows->plan->channels), map_rows, rows);
}

// Stages the tensors that are shaped like `x` as channels-last if `x` is, and otherwise as
// row-major. `results` says how many are results, and those from `updated` on are both read and
// written.
static Status run_over_channels(const Arguments *arguments, const Array *x, int results,
                                int updated, Kernel kernel, BatchNormPlan *plan) {
    Order order = with_innermost(x->ndim, 1), of_vector = row_major(1);
    plan->channels = x->shape[1], plan->inner = 1;
    if (!is_dense_in(x, order) && x->strides[1] != 1) {
        order = row_major(x->ndim), plan->inner = count_elements(x, 2, x->ndim);
    }
    plan->outer = x->numel / (plan->channels * plan->inner);
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < arguments->tensor_count; i++) {
        const Array *array = tensor(arguments, i);
        Use use = i < results ? WRITTEN : i < updated ? READ : UPDATED;
        stage_real(&staging, array, use, array && array->ndim > 1 ? &order : &of_vector);
    }
    return run_staged(&staging, kernel, plan);
}

// The statistics. Data: mean, variance, input, and the running mean and variance or NULL.

INLINE void record(const BatchNormPlan *plan, Real *const *data, int64_t c, Sums sums,
                   double pivot) {
    double count = plan->outer * plan->inner, momentum = plan->momentum;
    Moments moments = moments_from(sums, pivot, count);
    data[0][c] = moments.mean;
    data[1][c] = moments.squares / count;
    if (data[3]) {
        data[3][c] = (1 - momentum) * data[3][c] + momentum * moments.mean;
        data[4][c] = (1 - momentum) * data[4][c] + momentum * moments.squares / (count - 1);
    }
}

static Status measure_channels(const void *context, Range channels) {
    const Call *call = context;
    const BatchNormPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    for (int64_t c = channels.begin; c < channels.end; c++) {
        double pivot = pivot_from(data[2][c * plan->inner]);
        if (PIVOTS_ON_MEAN) {
            Sums sums = sum_planes(plan, OF_DEVIATION, data[2], NULL, c, pivot);
            pivot = pivot_on_mean(sums, pivot, plan->outer * plan->inner);
        }
        record(plan, data, c, sum_planes(plan, OF_DEVIATION, data[2], NULL, c, pivot), pivot);
    }
    return DONE;
}

static Status measure(const void *untyped, char *const *bytes) {
    const BatchNormPlan *plan = untyped;
    if (!is_channels_last(plan)) return for_channels(plan, measure_channels, &(Call){plan, bytes});

    Real *const *data = (Real *const *)bytes;
    Rows rows = {plan, .x = data[2]};
    if (!prepare_rows(&rows)) return OUT_OF_MEMORY;
    for (int64_t c = 0; c < plan->channels; c++) rows.centres[c] = pivot_from(rows.x[c]);
    if (PIVOTS_ON_MEAN) {
        sum_rows(&rows);
        for (int64_t c = 0; c < plan->channels; c++) {
            rows.centres[c] = pivot_on_mean(sums_of(&rows, c), rows.centres[c], plan->outer);
        }
    }
    sum_rows(&rows);
    for (int64_t c = 0; c < plan->channels; c++)
        record(plan, data, c, sums_of(&rows, c), rows.centres[c]);
    return DONE;
}

// Attributes: momentum.
static Status batch_statistics(const Arguments *arguments) {
    BatchNormPlan plan = {.momentum = arguments->attributes[0].real};
    return run_over_channels(arguments, tensor(arguments, 2), 2, 3, measure, &plan);
}
EXPORT_SLICED(batch_statistics, "CCxcc", CHANNEL_DIM)

// The normalisation. Data: result, input, mean, variance, weight or NULL, bias or NULL.

static Status map_planes(const void *context, Range planes) {
    const Rows rows = *(const Rows *)context;
    int64_t inner = rows.plan->inner, channels = rows.plan->channels, c = planes.begin % channels;
    for (int64_t at = planes.begin * inner; at < planes.end * inner; at += inner) {
        map_run(rows.result + at, rows.x + at, inner,
                (Affine){rows.centre[c], rows.slope[c], rows.shift[c]});
        if (++c == channels) c = 0;
    }
    return DONE;
}

static Status normalise(const void *untyped, char *const *bytes) {
    const BatchNormPlan *plan = untyped;
    Real *const *data = (Real *const *)bytes;
    const Real *mean = data[2], *variance = data[3], *weight = data[4], *bias = data[5];
    Rows rows = {plan, .result = data[0], .x = data[1]};
    if (!prepare_rows(&rows)) return OUT_OF_MEMORY;
    _Pragma("GCC ivdep") for (int64_t c = 0; c < plan->channels; c++) {
        double slope = (weight ? weight[c] : 1) / sqrt(variance[c] + plan->eps);
        set_map(&rows, c, (Affine){mean[c], slope, bias ? bias[c] : 0});
    }
    if (is_channels_last(plan)) return map_all_rows(&rows);
    return parallel_for(plan->outer * plan->channels, grain_for(plan->inner), map_planes, &rows);
}

// Attributes: eps.
static Status batch_norm(const Arguments *arguments) {
    BatchNormPlan plan = {.eps = arguments->attributes[0].real};
    return run_over_channels(arguments, tensor(arguments, 1), 1, MAX_TENSORS, normalise, &plan);
}
EXPORT_SLICED(batch_norm, "xxcccc", ALL_DIMS)

// The gradients. Data: those of the input, the weight and the bias; then the output's gradient,
// input, mean, variance, and the weight or NULL.

enum { OF_X, OF_WEIGHT, OF_BIAS, GRAD, X, MEAN, VARIANCE, WEIGHT };

// Writes a channel's parameter gradients, and returns the affine map that gives the input's
// gradient.
INLINE Affine differentiate(const BatchNormPlan *plan, Real *const *data, int64_t c, Sums sums) {
    double scale = 1 / sqrt(data[VARIANCE][c] + plan->eps);
    double gain = data[WEIGHT] ? scale * data[WEIGHT][c] : scale;
    double of_weight = scale * sums.weighted, share = -gain / (plan->outer * plan->inner);
    data[OF_WEIGHT][c] = of_weight;
    data[OF_BIAS][c] = sums.plain;
    return (Affine){data[MEAN][c], share * scale * of_weight, share * sums.plain, gain};
}

enum { START_OF_PLANE = 256 };  // The processor does not prefetch across the jump to a new plane.

// A channel is mapped right after it is summed, while it is still in the cache.
static Status differentiate_channels(const void *context, Range channels) {
    const Call *call = context;
    const BatchNormPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t inner = plan->inner;
    for (int64_t c = channels.begin; c < channels.end; c++) {
        Sums sums = sum_planes(plan, OF_GRAD, data[X], data[GRAD], c, data[MEAN][c]);
        Affine map = differentiate(plan, data, c, sums);
        for (int64_t outer = 0; outer < plan->outer; outer++) {
            int64_t at = (outer * plan->channels + c) * inner;
            int64_t next = outer + 1 < plan->outer ? at + plan->channels * inner : (c + 1) * inner;
            for (int64_t i = 0; i < smaller(inner, START_OF_PLANE);
                 i += CACHE_LINE / sizeof(Real)) {
                __builtin_prefetch(data[OF_X] + next + i, 1);
            }
            if (plan->training) {
                map_gradient_run(data[OF_X] + at, data[X] + at, data[GRAD] + at, inner, map);
            } else {  // Running statistics do not depend on the input.
                map_run(data[OF_X] + at, data[GRAD] + at, inner, (Affine){.slope = map.gain});
            }
        }
    }
    return DONE;
}

static Status differentiate_all(const void *untyped, char *const *bytes) {
    const BatchNormPlan *plan = untyped;
    if (!is_channels_last(plan))
        return for_channels(plan, differentiate_channels, &(Call){plan, bytes});

    Real *const *data = (Real *const *)bytes;
    Rows rows = {plan, data[OF_X], data[X], data[GRAD]};
    if (!prepare_rows(&rows)) return OUT_OF_MEMORY;
    for (int64_t c = 0; c < plan->channels; c++) rows.centres[c] = data[MEAN][c];
    sum_rows(&rows);
    for (int64_t c = 0; c < plan->channels; c++) {
        set_map(&rows, c, differentiate(plan, data, c, sums_of(&rows, c)));
    }
    if (!plan->training) rows.x = NULL;
    return map_all_rows(&rows);
}

// Attributes: eps, training.
static Status batch_norm_backward(const Arguments *arguments) {
    BatchNormPlan plan = {.eps = arguments->attributes[0].real,
                          .training = arguments->attributes[1].integer};
    return run_over_channels(arguments, tensor(arguments, X), 3, MAX_TENSORS, differentiate_all,
                             &plan);
}
EXPORT_SLICED(batch_norm_backward, "xCCxxccc", CHANNEL_DIM)
