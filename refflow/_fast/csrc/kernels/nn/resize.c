// Resizes one dim in an interpolating mode, and computes its gradient. It lists the taps for
// resample.c.
#include "resample.h"
#include "resize_taps.h"

// Tensors: result, operand.
static Status run_resize(const Arguments *arguments, bool transposed) {
    Resizing resizing;
    Array sources, weights;
    if (!plan_taps(&resizing, &sources, &weights, arguments->attributes) ||
        tensor(arguments, 1)->dtype != REAL_DTYPE)
        return DECLINED;
    if (!arguments->dry_run && !list_taps(resizing, &sources, &weights)) return OUT_OF_MEMORY;
    Status status = resample_by_tables(arguments, &sources, &weights, transposed);
    return_block(sources.data);
    return status;
}

static Status resize(const Arguments *arguments) { return run_resize(arguments, false); }
EXPORT_REAL(resize)

static Status resize_backward(const Arguments *arguments) { return run_resize(arguments, true); }
EXPORT_REAL(resize_backward)
