// One-hot encoding. The kernel declines a class that is out of range, so that the reference raises.
#include "kernels/common/staging.h"

typedef struct {
    int64_t rows, classes;
} OneHotPlan;

static Status mark_rows(const void *context, Range rows) {
    const Call *call = context;
    int64_t classes = ((const OneHotPlan *)call->plan)->classes, *result = (int64_t *)call->data[0];
    memset(result + rows.begin * classes, 0, length(rows) * classes * sizeof *result);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        int64_t chosen = ((const int64_t *)call->data[1])[row];
        if (chosen < 0 || chosen >= classes) return DECLINED;
        result[row * classes + chosen] = 1;
    }
    return DONE;
}

static Status mark_all(const void *untyped, char *const *data) {
    const OneHotPlan *plan = untyped;
    return parallel_for(plan->rows, grain_for(plan->classes), mark_rows, &(Call){plan, data});
}

// Tensors: a new result, the classes. Attributes: the number of classes.
static Status one_hot(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, INT64);
    const Array *x = stage_contiguous(&staging, tensor(arguments, 1), READ, INT64);
    return run_staged(&staging, mark_all,
                      &(OneHotPlan){x->numel, arguments->attributes[0].integer});
}
EXPORT(one_hot)
