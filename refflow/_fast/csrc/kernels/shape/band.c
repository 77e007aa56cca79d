// Keeps a band of diagonals of each matrix, for `tril`, `triu` and `eye`.
#include "kernels/common/staging.h"

typedef struct {
    Converter convert;
    int64_t rows, columns, low, high, itemsize;
    int64_t row_stride, column_stride;  // Those of the operand, in bytes.
    Walk matrices;                      // It steps through the operand.
} BandPlan;

// Data: the contiguous result, the operand. The rows of all matrices are counted together.
static Status copy_rows(const void *context, Range rows) {
    const Call *call = context;
    const BandPlan *plan = call->plan;
    int64_t size = plan->itemsize, row = rows.begin % plan->rows;
    Cursor matrix;
    seek(&matrix, &plan->matrices, rows.begin / plan->rows);
    for (int64_t at = rows.begin; at < rows.end; at++) {
        int64_t begin = smaller(larger(row + plan->low, 0), plan->columns);
        int64_t end = smaller(larger(row + plan->high + 1, begin), plan->columns);
        char *to = call->data[0] + at * plan->columns * size;
        const char *from = call->data[1] + matrix.offset[0] + row * plan->row_stride;
        memset(to, 0, begin * size), memset(to + end * size, 0, (plan->columns - end) * size);
        if (begin < end) {
            plan->convert(to + begin * size, 0, size, from + begin * plan->column_stride, 0,
                          plan->column_stride, 1, end - begin);
        }
        if (++row == plan->rows) row = 0, advance(&matrix, &plan->matrices);
    }
    return DONE;
}

static Status copy_band(const void *untyped, char *const *data) {
    const BandPlan *plan = untyped;
    return parallel_for(plan->matrices.count * plan->rows,
                        grain_for(plan->columns * plan->itemsize / 4), copy_rows,
                        &(Call){plan, data});
}

// Tensors: result, x. Attributes: the lowest and the highest diagonal.
static Status band(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    int last = x->ndim - 1;
    Order order = row_major(x->ndim);
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, result, WRITTEN, x->dtype, &order);
    x = stage(&staging, x, READ, x->dtype, x->strides[last] > 1 ? &order : NULL);
    BandPlan plan = {converter(x->dtype, x->dtype),
                     x->shape[last - 1],
                     x->shape[last],
                     arguments->attributes[0].integer,
                     arguments->attributes[1].integer,
                     x->itemsize,
                     x->strides[last - 1] * x->itemsize,
                     x->strides[last] * x->itemsize};
    if (!plan.convert || last - 1 > MAX_DIMS) return DECLINED;
    start_walk(&plan.matrices);
    for (int dim = last - 2; dim >= 0; dim--) {
        Loop loop = loop_over(x, dim, &x, 1);
        extend_walk(&plan.matrices, &loop, 1);
    }
    return run_staged(&staging, copy_band, &plan);
}
EXPORT(band)
