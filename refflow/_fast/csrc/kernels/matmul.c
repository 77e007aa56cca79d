// Batched float32 matrix products of any strides, with an optional bias. Data: C, two factors,
// bias.
#include "gemm.h"
#include "walk.h"

static Status multiply_part(const Call *call, int64_t index, Range rows, Range columns) {
    const MatmulPlan *plan = call->plan;
    Cursor cursor;
    seek(&cursor, &plan->batch, index);
    float *starts[MAX_OPERANDS];
    for (int array = 0; array < MAX_OPERANDS; array++) {
        char *data = call->data[array];
        starts[array] = data ? (float *)(data + cursor.offset[array]) : NULL;
    }
    Product product = {
        .rows = plan->rows,
        .columns = plan->columns,
        .depth = plan->depth,
        .c = {starts[0], plan->c.row, plan->c.column},
        .a = {starts[plan->swap_operands ? 2 : 1], plan->a.row, plan->a.column},
        .b = {starts[plan->swap_operands ? 1 : 2], plan->b.row, plan->b.column},
        .addend = {starts[3], plan->bias.row, plan->bias.column},
    };
    return multiply(&product, rows, columns);
}

static Status matmul(const void *untyped, char *const *data) {
    const MatmulPlan *plan = untyped;
    return multiply_in_parallel(plan->batch.count, plan->rows, plan->columns, plan->depth,
                                multiply_part, &(Call){plan, data});
}
EXPORT(matmul)
