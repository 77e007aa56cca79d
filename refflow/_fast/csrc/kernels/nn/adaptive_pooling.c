// The position of the maximum in each box of adaptive and fractional max pooling.
//
// Data: the indices, the input, and for each of three dims a table that lists each box's inputs.
// Where the channels lie side by side, a search takes a run of them at once.
#include "kernels/common/slices.h"

enum { RUN = 64, FEWEST_CHANNELS = 8 };

typedef struct {
    int64_t images, channels;  // Unless the channels lie side by side, each counts as an image.
    // For each dim. `plane_stride` is 0 for a table that all planes share.
    struct {
        int64_t size, boxes, taps, plane_stride;
    } dims[3];
} BoxPlan;

// Runs a statement with `at` at each input of a box.
#define FOR_EACH_INPUT(...)                                                   \
    for (int64_t i = 0; i < deep->taps; i++) {                                \
        for (int64_t j = 0; j < down->taps; j++) {                            \
            int64_t line = (slices[i] * down->size + rows[j]) * across->size; \
            for (int64_t k = 0; k < across->taps; k++) {                      \
                int64_t at = line + columns[k];                               \
                __VA_ARGS__;                                                  \
            }                                                                 \
        }                                                                     \
    }

INLINE void compare_run(Real *restrict best, LaneInt *restrict found, const Real *x, LaneInt at,
                        int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        bool wins = (x[i] > best[i]) | ((x[i] != x[i]) & (at > found[i]));
        best[i] = wins ? x[i] : best[i], found[i] = wins ? at : found[i];
    }
}

// The first of equal values wins, and the last NaN. A task is a run of the channels of an image.
static Status search_runs(const void *context, Range tasks) {
    const Call *call = context;
    const BoxPlan *plan = call->plan;
    const typeof(*plan->dims) *deep = plan->dims, *down = deep + 1, *across = deep + 2;
    int64_t boxes = deep->boxes * down->boxes * across->boxes, only = 0, channels = plan->channels;
    int64_t area = deep->size * down->size * across->size, each = divide_up(channels, RUN);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t image = task / each, first = task % each * RUN;
        int64_t count = smaller(RUN, channels - first);
        const Real *x = (const Real *)call->data[1] + image * area * channels + first;
        int64_t *result = (int64_t *)call->data[0] + (image * channels + first) * boxes;
        const int64_t *tables[3];
        for (int dim = 0; dim < 3; dim++) {
            const int64_t *table = (const int64_t *)call->data[2 + dim];
            tables[dim] = table ? table + image * plan->dims[dim].plane_stride : &only;
            if (task > tasks.begin && !plan->dims[dim].plane_stride) continue;
            for (int64_t i = 0; i < plan->dims[dim].boxes * plan->dims[dim].taps; i++) {
                if ((uint64_t)tables[dim][i] >= (uint64_t)plan->dims[dim].size) return DECLINED;
            }
        }
        for (int64_t box = 0; box < boxes; box++) {
            const int64_t *slices = tables[0] + box / across->boxes / down->boxes * deep->taps;
            const int64_t *rows = tables[1] + box / across->boxes % down->boxes * down->taps;
            const int64_t *columns = tables[2] + box % across->boxes * across->taps;
            int64_t start = (*slices * down->size + *rows) * across->size + *columns;
            if (channels == 1) {
                int64_t found = start;
                Real best = x[start];
                FOR_EACH_INPUT({
                    if (__builtin_expect(x[at] <= best, true)) continue;
                    if (x[at] > best || (x[at] != x[at] && at > found)) best = x[at], found = at;
                });
                result[box] = found;
                continue;
            }
            Real best[RUN];
            LaneInt found[RUN];
            for (int64_t i = 0; i < count; i++) best[i] = x[start * channels + i], found[i] = start;
            FOR_EACH_INPUT(compare_run(best, found, x + at * channels, at, count));
            for (int64_t i = 0; i < count; i++) result[i * boxes + box] = found[i];
        }
    }
    return DONE;
}

static Status search(const void *untyped, char *const *data) {
    const BoxPlan *plan = untyped;
    int64_t area = plan->dims[0].size * plan->dims[1].size * plan->dims[2].size;
    return parallel_for(plan->images * divide_up(plan->channels, RUN),
                        grain_for(area * larger(4, smaller(RUN, plan->channels))), search_runs,
                        &(Call){plan, data});
}

// Returns whether every plane has the same boxes.
static bool shares_tables(const Arguments *arguments) {
    bool is_shared = true;
    for (int i = 0; i < arguments->tensors[2].count; i++)
        is_shared &= arguments->tensors[2].items[i].ndim == 2;
    return is_shared;
}

// Tensors: indices, x, a list of tables.
static Status box_argmax(const Arguments *arguments) {
    const Array *x = tensor(arguments, 1);
    int rank = arguments->tensors[2].count, channel_dim = x->ndim - rank - 1;
    int64_t planes = count_elements(x, 0, x->ndim - rank), channels = x->shape[channel_dim];
    bool are_adjacent = shares_tables(arguments) && x->strides[channel_dim] == 1 &&
                        channels >= FEWEST_CHANNELS && x->numel <= INT32_MAX;
    BoxPlan plan = {are_adjacent ? planes / channels : planes, are_adjacent ? channels : 1};
    Order order = are_adjacent ? with_innermost(x->ndim, channel_dim) : row_major(x->ndim);
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, INT64);
    stage_real(&staging, x, READ, &order);
    for (int back = 3; back > 0; back--) {
        const Array *table = back > rank ? NULL : &arguments->tensors[2].items[rank - back];
        stage_contiguous(&staging, table, READ, INT64);
        int64_t boxes = table ? table->shape[table->ndim - 2] : 1,
                taps = table ? table->shape[table->ndim - 1] : 1;
        bool is_shared = !table || table->numel == boxes * taps;
        if (!is_shared && table->numel != planes * boxes * taps) return DECLINED;
        plan.dims[3 - back] = (typeof(*plan.dims)){table ? x->shape[x->ndim - back] : 1, boxes,
                                                   taps, is_shared ? 0 : boxes * taps};
    }
    return run_staged(&staging, search, &plan);
}
EXPORT_SLICED(box_argmax, "xx-",
              shares_tables(arguments)
                  ? dims_before(tensor(arguments, 1)->ndim - arguments->tensors[2].count)
                  : 0)
