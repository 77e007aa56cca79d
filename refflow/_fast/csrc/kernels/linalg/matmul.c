// Batched float32 matrix products of any strides, with an optional bias.
#include "matmul.h"

#include "gemm.h"
#include "kernels/common/staging.h"

// The arrays, in the order in which a plan has their data and a loop their strides.
enum { C, FIRST, SECOND, BIAS, ARRAYS };

typedef struct {
    int64_t row, column;
} MatrixStrides;

typedef struct {
    int64_t rows, columns, depth;
    bool swap_operands;  // Whether the second operand is A and the first is B.
    MatrixStrides c, a, b, bias;
} Orientation;

typedef struct {
    Orientation product;
    Walk batch;
} MatmulPlan;

static Status multiply_part(const Call *call, int64_t index, Range rows, Range columns) {
    const MatmulPlan *whole = call->plan;
    const Orientation *plan = &whole->product;
    Cursor cursor;
    seek(&cursor, &whole->batch, index);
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

static Status multiply_all(const void *untyped, char *const *data) {
    const MatmulPlan *plan = untyped;
    const Orientation *product = &plan->product;
    return multiply_in_parallel(plan->batch.count, product->rows, product->columns, product->depth,
                                multiply_part, &(Call){plan, data});
}

// Returns the strides in elements. A row of one element counts as dense.
INLINE MatrixStrides strides_of(const Loop *down, const Loop *across, int array) {
    int64_t row = down->strides[array] / sizeof(float);
    return (MatrixStrides){row, across->size == 1 ? 1 : across->strides[array] / sizeof(float)};
}

static Orientation orient(const Loop *rows, const Loop *columns, const Loop *depth, int a, int b) {
    return (Orientation){
        .rows = rows->size,
        .columns = columns->size,
        .depth = depth->size,
        .swap_operands = a == SECOND,
        .c = strides_of(rows, columns, C),
        .a = strides_of(rows, depth, a),
        .b = strides_of(depth, columns, b),
        .bias = strides_of(rows, columns, BIAS),
    };
}

// Estimates the cycles spent on moving numbers, which is everything except the multiplications.
static double cost_of(const Orientation *product) {
    double rows = product->rows, columns = product->columns, depth = product->depth;
    double copying_a = product->a.column == 1 ? 0 : rows * depth;
    double packing_b = depth * columns * (product->b.column == 1 ? 0.4 : 1);
    double scattering_c =
        product->c.column == 1 ? 0 : 3 * rows * columns * (1 + product->depth / 512);
    // Columns short of a vector are summed across lanes, or are padded if there is little depth.
    double ragged_edge = rows * smaller(6 * (product->columns % 16), product->depth);
    return copying_a + packing_b + scattering_c + ragged_edge;
}

Status multiply_arrays(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                       const Array *bias) {
    Staging staging;
    start_staging(&staging, arguments);
    const Array *arrays[ARRAYS];
    c = arrays[C] = stage_float32(&staging, c, WRITTEN, NULL);
    a = arrays[FIRST] = stage_float32(&staging, a, READ, NULL);
    b = arrays[SECOND] = stage_float32(&staging, b, READ, NULL);
    arrays[BIAS] = stage_float32(&staging, bias, READ, NULL);

    // The first operand's last dim and the second one's last but one are summed over.
    Loop rows = loop_over(c, c->ndim - 2, arrays, ARRAYS);
    Loop columns = loop_over(c, c->ndim - 1, arrays, ARRAYS);
    Loop depth = {a->shape[a->ndim - 1]};
    depth.strides[FIRST] = columns.strides[FIRST], columns.strides[FIRST] = 0;
    depth.strides[SECOND] = rows.strides[SECOND], rows.strides[SECOND] = 0;

    Loops batch;
    loops_over(&batch, c, (1u << (c->ndim - 2)) - 1, arrays, ARRAYS);
    coalesce(&batch, C);
    if (batch.count && !batch.items[0].strides[SECOND]) {  // Such a batch is just more rows.
        if (rows.size == 1) {
            rows = take_loop(&batch, 0);
        } else if (continues(&rows, &batch.items[0])) {
            rows.size *= take_loop(&batch, 0).size;
        }
    }
    Orientation as_given = orient(&rows, &columns, &depth, FIRST, SECOND);
    Orientation swapped = orient(&columns, &rows, &depth, SECOND, FIRST);  // C^T = B^T A^T
    MatmulPlan plan;
    plan.product = cost_of(&swapped) < cost_of(&as_given) ? swapped : as_given;
    start_walk(&plan.batch);
    if (!extend_walk(&plan.batch, batch.items, batch.count)) return DECLINED;
    return run_staged(&staging, multiply_all, &plan);
}

// Tensors: result, a, b, each of two or more dims.
static Status matmul(const Arguments *arguments) {
    const Array *a = tensor(arguments, 1), *b = tensor(arguments, 2);
    return multiply_arrays(arguments, tensor(arguments, 0), a, b, NULL);
}
EXPORT(matmul)

// Tensors: result, x, weight, an optional bias.
static Status linear(const Arguments *arguments) {
    Array result, x, weight;
    assign(&result, tensor(arguments, 0)), assign(&x, tensor(arguments, 1));
    if (x.ndim == 1) unsqueeze(&result, 0), unsqueeze(&x, 0);
    transpose_matrices(&weight, tensor(arguments, 2));
    return multiply_arrays(arguments, &result, &x, &weight, tensor(arguments, 3));
}
EXPORT(linear)
