// Sums and maxima over bags of rows. An index that is out of range is declined.
#include <math.h>

#include "kernels/common/staging.h"

enum { AHEAD = 8 };

typedef struct {
    int64_t count, width, sources, bags;
    Converter widen;  // For the rows of a 16-bit table. Otherwise NULL.
} BagPlan;

static bool all_below(const int64_t *indices, int64_t count, uint64_t limit) {
    int64_t outside = 0;
    for (int64_t i = 0; i < count; i++) outside |= (uint64_t)indices[i] >= limit;
    return !outside;
}

// Data: sums, table, the row to read for each term, the row to add it to, its factor or NULL. Each
// thread looks at all the terms, and adds those for its own rows.
static Status add_to_rows(const void *context, Range rows) {
    const Call *call = context;
    const BagPlan *plan = call->plan;
    int64_t width = plan->width;
    const int64_t *sources = (const int64_t *)call->data[2],
                  *targets = (const int64_t *)call->data[3];
    const Real *factors = (const Real *)call->data[4];
    const char *table = call->data[1];
    int64_t pitch = width * (plan->widen ? 2 : REAL_BYTES);
    char *buffer = scratch(SCRATCH_KERNEL, width * REAL_BYTES);
    if (!buffer) return OUT_OF_MEMORY;
    memset((Real *)call->data[0] + rows.begin * width, 0, length(rows) * width * sizeof(Real));
    for (int64_t i = 0; i < plan->count; i++) {
        if (targets[i] < rows.begin || targets[i] >= rows.end ||
            (uint64_t)sources[i] >= (uint64_t)plan->sources)
            continue;
        __builtin_prefetch(table + sources[smaller(i + AHEAD, plan->count - 1)] * pitch);
        Real *restrict to = (Real *)call->data[0] + targets[i] * width,
                       factor = factors ? factors[i] : 1;
        const char *row = table + sources[i] * pitch;
        if (plan->widen) plan->widen(buffer, 0, REAL_BYTES, row, 0, 2, 1, width);
        const Real *from = (const Real *)(plan->widen ? buffer : row);
        for (int64_t j = 0; j < width; j++) to[j] += factor * from[j];
    }
    return DONE;
}

static Status add_up(const void *untyped, char *const *data) {
    const BagPlan *plan = untyped;
    if (!all_below((int64_t *)data[2], plan->count, plan->sources) ||
        !all_below((int64_t *)data[3], plan->count, plan->bags))
        return DECLINED;
    int64_t parts =
        smaller(get_num_threads(), 1 + (plan->count + plan->bags) * plan->width / TASK_ELEMENTS);
    return parallel_for(plan->bags, divide_up(plan->bags, parts), add_to_rows, &(Call){plan, data});
}

static Status bag_sum(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *table = tensor(arguments, 1);
    BagPlan plan = {tensor(arguments, 2)->numel, table->shape[1], table->shape[0], result->shape[0],
                    table->dtype == REAL_DTYPE ? NULL : converter(table->dtype, REAL_DTYPE)};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous_real(&staging, result, WRITTEN),
        stage_contiguous(&staging, table, READ, table->dtype);
    stage_contiguous(&staging, tensor(arguments, 2), READ, INT64);
    stage_contiguous(&staging, tensor(arguments, 3), READ, INT64);
    stage_contiguous_real(&staging, tensor(arguments, 4), READ);
    return run_staged(&staging, add_up, &plan);
}
EXPORT_REAL(bag_sum)

// Data: winners, rows, the bag of each row. The first of equal values wins, and so does the first
// NaN.
static Status find_winners(const void *untyped, char *const *data) {
    const BagPlan *plan = untyped;
    int64_t *winners = (int64_t *)data[0], width = plan->width, none = plan->count;
    const int64_t *bags = (const int64_t *)data[2];
    if (!all_below(bags, plan->count, plan->bags)) return DECLINED;
    Real *peaks = scratch(SCRATCH_KERNEL, plan->bags * width * sizeof(Real));
    if (!peaks) return OUT_OF_MEMORY;
    for (int64_t i = 0; i < plan->bags * width; i++) winners[i] = none, peaks[i] = -INFINITY;
    for (int64_t row = 0; row < plan->count; row++) {
        const Real *values = (const Real *)data[1] + row * width;
        Real *restrict peak = peaks + bags[row] * width;
        int64_t *restrict winner = winners + bags[row] * width;
        for (int64_t j = 0; j < width; j++) {
            bool wins = (winner[j] == none) | (!(values[j] <= peak[j]) & (peak[j] == peak[j]));
            peak[j] = wins ? values[j] : peak[j], winner[j] = wins ? row : winner[j];
        }
    }
    return DONE;
}

static Status bag_argmax(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *rows = tensor(arguments, 1);
    BagPlan plan = {rows->shape[0], rows->shape[1], .bags = result->shape[0]};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, result, WRITTEN, INT64), stage_contiguous_real(&staging, rows, READ);
    stage_contiguous(&staging, tensor(arguments, 2), READ, INT64);
    return run_staged(&staging, find_winners, &plan);
}
EXPORT_REAL(bag_argmax)
