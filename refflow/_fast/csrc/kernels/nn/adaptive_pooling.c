// The position of the maximum in each box of adaptive and fractional max pooling.
//
// Data: the indices, the input, and for each of three dims a table that lists each box's inputs.
#include "kernels/common/staging.h"

typedef struct {
    int64_t planes;
    // For each dim. `plane_stride` is 0 for a table that all planes share.
    struct {
        int64_t size, boxes, taps, plane_stride;
    } dims[3];
} BoxPlan;

// The first of equal values wins, and the last NaN.
static Status search_planes(const void *context, Range planes) {
    const Call *call = context;
    const BoxPlan *plan = call->plan;
    const typeof(*plan->dims) *deep = plan->dims, *down = deep + 1, *across = deep + 2;
    int64_t boxes = deep->boxes * down->boxes * across->boxes, only = 0;
    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        const Real *x =
            (const Real *)call->data[1] + plane * deep->size * down->size * across->size;
        const int64_t *tables[3];
        for (int dim = 0; dim < 3; dim++) {
            const int64_t *table = (const int64_t *)call->data[2 + dim];
            tables[dim] = table ? table + plane * plan->dims[dim].plane_stride : &only;
            for (int64_t i = 0; i < plan->dims[dim].boxes * plan->dims[dim].taps; i++) {
                if ((uint64_t)tables[dim][i] >= (uint64_t)plan->dims[dim].size) return DECLINED;
            }
        }
        for (int64_t box = 0; box < boxes; box++) {
            const int64_t *slices = tables[0] + box / across->boxes / down->boxes * deep->taps;
            const int64_t *rows = tables[1] + box / across->boxes % down->boxes * down->taps;
            const int64_t *columns = tables[2] + box % across->boxes * across->taps;
            int64_t found = (*slices * down->size + *rows) * across->size + *columns;
            Real best = x[found];
            for (int64_t i = 0; i < deep->taps; i++) {
                for (int64_t j = 0; j < down->taps; j++) {
                    int64_t line = (slices[i] * down->size + rows[j]) * across->size;
                    for (int64_t k = 0; k < across->taps; k++) {
                        int64_t at = line + columns[k];
                        if (__builtin_expect(x[at] <= best, true)) continue;
                        if (x[at] > best || (x[at] != x[at] && at > found))
                            best = x[at], found = at;
                    }
                }
            }
            ((int64_t *)call->data[0])[plane * boxes + box] = found;
        }
    }
    return DONE;
}

static Status search(const void *untyped, char *const *data) {
    const BoxPlan *plan = untyped;
    int64_t area = plan->dims[0].size * plan->dims[1].size * plan->dims[2].size;
    return parallel_for(plan->planes, grain_for(4 * area), search_planes, &(Call){plan, data});
}

// Tensors: indices, x, a list of tables.
static Status box_argmax(const Arguments *arguments) {
    const Array *x = tensor(arguments, 1);
    int rank = arguments->tensors[2].count;
    BoxPlan plan = {count_elements(x, 0, x->ndim - rank)};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, INT64);
    stage_contiguous_real(&staging, x, READ);
    for (int back = 3; back > 0; back--) {
        const Array *table = back > rank ? NULL : &arguments->tensors[2].items[rank - back];
        stage_contiguous(&staging, table, READ, INT64);
        int64_t boxes = table ? table->shape[table->ndim - 2] : 1,
                taps = table ? table->shape[table->ndim - 1] : 1;
        bool is_shared = !table || table->numel == boxes * taps;
        if (!is_shared && table->numel != plan.planes * boxes * taps) return DECLINED;
        plan.dims[3 - back] = (typeof(*plan.dims)){table ? x->shape[x->ndim - back] : 1, boxes,
                                                   taps, is_shared ? 0 : boxes * taps};
    }
    return run_staged(&staging, search, &plan);
}
EXPORT_REAL(box_argmax)
