// Weighted sums of the slices of a uint8 image, in fixed point. Vectors lie along the slices, so an
// image whose slices are short is first copied with the resized dim outermost.
#define REAL_IS_FLOAT64

#include "kernels/common/dtypes.h"
#include "kernels/common/staging.h"
#include "resize_taps.h"

enum { FRACTION_BITS = 22, RUN = 1024, SHORTEST_SLICE = 64 };

typedef struct {
    int64_t inputs, outputs, taps, outer, inner;
} BytePlan;

// Data: result, image, sources, weights. A weight is a multiple of 2^-FRACTION_BITS.
static Status blend_slices(const void *context, Range slices) {
    const Call *call = context;
    const BytePlan *plan = call->plan;
    for (int64_t slice = slices.begin; slice < slices.end; slice++) {
        const uint8 *image =
            (const uint8 *)call->data[1] + slice / plan->outputs * plan->inputs * plan->inner;
        const uint64_t *sources =
            (const uint64_t *)call->data[2] + slice % plan->outputs * plan->taps;
        const double *weights = (const double *)call->data[3] + slice % plan->outputs * plan->taps;
        for (int64_t first = 0; first < plan->inner; first += RUN) {
            int64_t count = smaller(RUN, plan->inner - first);
            int32 sums[RUN];
            for (int64_t i = 0; i < count; i++) sums[i] = 1 << (FRACTION_BITS - 1);
            for (int64_t tap = 0; tap < plan->taps; tap++) {
                int32 weight = weights[tap] * (1 << FRACTION_BITS);
                if (sources[tap] >= (uint64_t)plan->inputs || !weight) continue;
                const uint8 *from = image + sources[tap] * plan->inner + first;
                for (int64_t i = 0; i < count; i++) sums[i] += weight * from[i];
            }
            uint8 *to = (uint8 *)call->data[0] + slice * plan->inner + first;
            for (int64_t i = 0; i < count; i++) {
                int32 value = sums[i] >> FRACTION_BITS;
                to[i] = value < 0 ? 0 : value > UINT8_MAX ? UINT8_MAX : value;
            }
        }
    }
    return DONE;
}

static Status blend(const void *untyped, char *const *data) {
    const BytePlan *plan = untyped;
    return parallel_for(plan->outer * plan->outputs, grain_for(plan->inner * plan->taps / 2),
                        blend_slices, &(Call){plan, data});
}

// Attributes: dim.
static Status blend_by_tables(const Arguments *arguments, const Array *sources,
                              const Array *weights) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    int dim = arguments->attributes[0].integer, place = 0;
    BytePlan plan = {x->shape[dim], result->shape[dim], sources->shape[1], .inner = 1};
    Order order = memory_order(result);
    for (; order.dims[place] != dim; place++) plan.inner *= result->shape[order.dims[place]];
    for (; plan.inner < SHORTEST_SLICE && place + 1 < x->ndim; place++) {
        order.dims[place] = order.dims[place + 1], order.dims[place + 1] = dim;
        plan.inner *= result->shape[order.dims[place]];
    }
    plan.outer = result->numel / plan.inner / plan.outputs;
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, result, WRITTEN, UINT8, &order), stage(&staging, x, READ, UINT8, &order);
    stage_contiguous(&staging, sources, READ, INT64);
    stage_contiguous(&staging, weights, READ, FLOAT64);
    return run_staged(&staging, blend, &plan);
}

// Tensors: result, image, sources, weights.
static Status resample_bytes(const Arguments *arguments) {
    return blend_by_tables(arguments, tensor(arguments, 2), tensor(arguments, 3));
}
EXPORT(resample_bytes)

// As `_merged` and `_fixed_point` in refflow/ops/nn/interpolation.py.
static void round_weights(Resizing resizing, const int64_t *sources, double *weights) {
    int64_t count = resizing.resized * resizing.taps;
    for (int64_t row = 0; row < count && !resizing.antialias; row += resizing.taps) {
        for (int64_t at = row + 1, first = row; at < row + resizing.taps; at++) {
            if (sources[at] != sources[first]) first = at;
            if (first < at) weights[first] += weights[at], weights[at] = 0;
        }
    }
    double largest = 0;
    for (int64_t i = 0; i < count; i++) largest = weights[i] > largest ? weights[i] : largest;
    double scale = exp2(fmin(ceil(log2((INT16_MAX + 0.5) / largest)) - 1, FRACTION_BITS));
    for (int64_t i = 0; i < count; i++)
        weights[i] = copysign(floor(fabs(weights[i]) * scale + 0.5), weights[i]) / scale;
}

// Tensors: result, image. The attributes are those of `plan_taps`.
static Status resize_bytes(const Arguments *arguments) {
    Resizing resizing;
    Array sources, weights;
    if (!plan_taps(&resizing, &sources, &weights, arguments->attributes)) return DECLINED;
    if (!arguments->dry_run) {
        if (!list_taps(resizing, &sources, &weights)) return OUT_OF_MEMORY;
        round_weights(resizing, (int64_t *)sources.data, (double *)weights.data);
    }
    Status status = blend_by_tables(arguments, &sources, &weights);
    return_block(sources.data);
    return status;
}
EXPORT(resize_bytes)
