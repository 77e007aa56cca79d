// Non-maximum suppression, and the pooling of regions of interest.
//
// Images and bins are staged as channels-last, so that the innermost loops run over channels. The
// ops have checked that every image and pixel in the tables exists.
#include <math.h>

#include "kernels/common/staging.h"

typedef struct {
    int64_t count;
    double threshold;
} SuppressionPlan;

INLINE Real overlap(Real start, Real end, Real other_start, Real other_end) {
    Real side = (end < other_end ? end : other_end) - (start > other_start ? start : other_start);
    return side < 0 ? 0 : side;
}

// Data: the mask, the boxes. Their coordinates are copied to an array each, so that one box is
// compared with a vector of others.
static Status suppress(const void *untyped, char *const *data) {
    const SuppressionPlan *plan = untyped;
    int64_t count = plan->count;
    Real *x1 = scratch(SCRATCH_KERNEL, 5 * count * sizeof(Real));
    if (!x1) return OUT_OF_MEMORY;
    Real *y1 = x1 + count, *x2 = y1 + count, *y2 = x2 + count, *areas = y2 + count;
    uint8_t *restrict is_kept = (uint8_t *)data[0];
    for (int64_t i = 0; i < count; i++) {
        const Real *box = (const Real *)data[1] + 4 * i;
        x1[i] = box[0], y1[i] = box[1], x2[i] = box[2], y2[i] = box[3];
        areas[i] = (box[2] - box[0]) * (box[3] - box[1]), is_kept[i] = 1;
    }
    double threshold = plan->threshold;
    for (int64_t i = 0; i < count; i++) {
        if (!is_kept[i]) continue;
        for (int64_t j = i + 1; j < count; j++) {
            Real shared = overlap(x1[i], x2[i], x1[j], x2[j]) * overlap(y1[i], y2[i], y1[j], y2[j]);
            is_kept[j] &= !(shared / (areas[i] + areas[j] - shared) > threshold);
        }
    }
    return DONE;
}

static Status unsuppressed(const Arguments *arguments) {
    SuppressionPlan plan = {tensor(arguments, 0)->numel, arguments->attributes[0].real};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, BOOL);
    stage_contiguous_real(&staging, tensor(arguments, 1), READ);
    return run_staged(&staging, suppress, &plan);
}
EXPORT_REAL(unsuppressed)

typedef struct {
    int64_t images, channels, height, width, boxes;
    int64_t bins_down, bins_across, taps_down, taps_across;
} RegionPlan;

static RegionPlan plan_regions(const Array *x, const Array *rows, const Array *columns) {
    return (RegionPlan){x->shape[0],       x->shape[1],    x->shape[2],
                        x->shape[3],       rows->shape[0], rows->shape[1],
                        columns->shape[1], rows->shape[2], columns->shape[2]};
}

enum { BINS, PIXELS, IMAGES, ROWS, ROW_WEIGHTS, COLUMNS, COLUMN_WEIGHTS };

// Adds the weighted pixels to their bins or, for the gradient, the weighted bins to their pixels.
INLINE void add_taps(const Call *call, int64_t box, Range channels, bool is_backward) {
    const RegionPlan *plan = call->plan;
    int64_t down = plan->bins_down * plan->taps_down,
            across = plan->bins_across * plan->taps_across;
    const int64_t *rows = (const int64_t *)call->data[ROWS] + box * down;
    const int64_t *columns = (const int64_t *)call->data[COLUMNS] + box * across;
    const Real *row_weights = (const Real *)call->data[ROW_WEIGHTS] + box * down;
    const Real *column_weights = (const Real *)call->data[COLUMN_WEIGHTS] + box * across;
    int64_t image = ((const int64_t *)call->data[IMAGES])[box], depth = plan->channels;
    for (int64_t i = 0; i < down; i++) {
        if (rows[i] < 0) continue;
        Real *row =
            (Real *)call->data[PIXELS] + (image * plan->height + rows[i]) * plan->width * depth;
        Real *bin = (Real *)call->data[BINS] +
                    (box * plan->bins_down + i / plan->taps_down) * plan->bins_across * depth;
        for (int64_t first = 0; first < across; first += plan->taps_across, bin += depth) {
            for (int64_t j = first; j < first + plan->taps_across; j++) {
                if (columns[j] < 0) continue;
                Real *pixel = row + columns[j] * depth, weight = row_weights[i] * column_weights[j];
                Real *restrict to = is_backward ? pixel : bin;
                const Real *restrict from = is_backward ? bin : pixel;
                for (int64_t c = channels.begin; c < channels.end; c++) to[c] += weight * from[c];
            }
        }
    }
}

static Status sum_boxes(const void *context, Range boxes) {
    const Call *call = context;
    const RegionPlan *plan = call->plan;
    int64_t bytes = plan->bins_down * plan->bins_across * plan->channels * sizeof(Real);
    for (int64_t box = boxes.begin; box < boxes.end; box++) {
        memset(call->data[BINS] + box * bytes, 0, bytes);
        add_taps(call, box, (Range){0, plan->channels}, false);
    }
    return DONE;
}

// The number of terms of one box in one channel.
INLINE int64_t terms_of_box(const RegionPlan *plan) {
    return plan->bins_down * plan->taps_down * plan->bins_across * plan->taps_across;
}

static Status sum_all(const void *plan, char *const *data) {
    const RegionPlan *regions = plan;
    int64_t grain = grain_for(terms_of_box(plan) * regions->channels);
    return parallel_for(regions->boxes, grain, sum_boxes, &(Call){plan, data});
}

enum { CHANNELS_AT_ONCE = 64 };

// A task owns some channels of every image, so no two threads add to the same element.
static Status scatter_channels(const void *context, Range blocks) {
    const RegionPlan *plan = ((const Call *)context)->plan;
    Range channels = {blocks.begin * CHANNELS_AT_ONCE,
                      smaller(blocks.end * CHANNELS_AT_ONCE, plan->channels)};
    for (int64_t box = 0; box < plan->boxes; box++) add_taps(context, box, channels, true);
    return DONE;
}

static Status scatter_all(const void *untyped, char *const *data) {
    const RegionPlan *plan = untyped;
    memset(data[PIXELS], 0,
           plan->images * plan->height * plan->width * plan->channels * sizeof(Real));
    int64_t grain = grain_for(plan->boxes * terms_of_box(plan) * CHANNELS_AT_ONCE);
    return parallel_for(divide_up(plan->channels, CHANNELS_AT_ONCE), grain, scatter_channels,
                        &(Call){plan, data});
}

// The first two tensors are the bins and the images, and the gradient has them the other way round.
static Status run_taps(const Arguments *arguments, bool is_backward) {
    const Array *bins = tensor(arguments, is_backward), *x = tensor(arguments, !is_backward);
    RegionPlan plan = plan_regions(x, tensor(arguments, ROWS), tensor(arguments, COLUMNS));
    Order channels_last = with_innermost(4, 1);
    Staging staging;
    start_staging(&staging, arguments);
    stage_real(&staging, bins, is_backward ? READ : WRITTEN, &channels_last);
    stage_real(&staging, x, is_backward ? WRITTEN : READ, &channels_last);
    stage_contiguous(&staging, tensor(arguments, IMAGES), READ, INT64);
    for (int table = ROWS; table <= COLUMNS; table += 2) {
        stage_contiguous(&staging, tensor(arguments, table), READ, INT64);
        stage_contiguous_real(&staging, tensor(arguments, table + 1), READ);
    }
    return run_staged(&staging, is_backward ? scatter_all : sum_all, &plan);
}

static Status sum_taps(const Arguments *arguments) { return run_taps(arguments, false); }
EXPORT_REAL(sum_taps)

static Status sum_taps_backward(const Arguments *arguments) { return run_taps(arguments, true); }
EXPORT_REAL(sum_taps_backward)

// Data: winners, pixels, the image of each box, and the edges of its bins down and across.
static Status search_bins(const void *context, Range bins) {
    const Call *call = context;
    const RegionPlan *plan = call->plan;
    int64_t *const *tables = (int64_t *const *)call->data, depth = plan->channels;
    Real *restrict peaks = scratch(SCRATCH_KERNEL, depth * sizeof(Real));
    if (!peaks) return OUT_OF_MEMORY;
    for (int64_t bin = bins.begin; bin < bins.end; bin++) {
        int64_t line = bin / plan->bins_across, box = line / plan->bins_down;
        const int64_t *rows = tables[3] + 2 * line;
        const int64_t *columns =
            tables[4] + 2 * (box * plan->bins_across + bin % plan->bins_across);
        const Real *image =
            (const Real *)call->data[1] + tables[2][box] * plan->height * plan->width * depth;
        int64_t *restrict winners = tables[0] + bin * depth;
        for (int64_t c = 0; c < depth; c++) winners[c] = -1, peaks[c] = -INFINITY;
        // The search runs backwards, so that the first of equal pixels wins, and -inf can win too.
        for (int64_t y = rows[1] - 1; y >= rows[0]; y--) {
            for (int64_t at = y * plan->width + columns[1] - 1; at >= y * plan->width + columns[0];
                 at--) {
                for (int64_t c = 0; c < depth; c++) {
                    Real value = image[at * depth + c];
                    bool wins = value >= peaks[c];
                    winners[c] = wins ? at : winners[c], peaks[c] = wins ? value : peaks[c];
                }
            }
        }
    }
    return DONE;
}

enum { TYPICAL_BIN_AREA = 16 };

static Status search_all(const void *untyped, char *const *data) {
    const RegionPlan *plan = untyped;
    return parallel_for(plan->boxes * plan->bins_down * plan->bins_across,
                        grain_for(TYPICAL_BIN_AREA * plan->channels), search_bins,
                        &(Call){plan, data});
}

static Status bin_argmax(const Arguments *arguments) {
    RegionPlan plan =
        plan_regions(tensor(arguments, 1), tensor(arguments, 3), tensor(arguments, 4));
    Order channels_last = with_innermost(4, 1);
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, tensor(arguments, 0), WRITTEN, INT64, &channels_last);
    stage_real(&staging, tensor(arguments, 1), READ, &channels_last);
    for (int i = 2; i < 5; i++) stage_contiguous(&staging, tensor(arguments, i), READ, INT64);
    return run_staged(&staging, search_all, &plan);
}
EXPORT_REAL(bin_argmax)
