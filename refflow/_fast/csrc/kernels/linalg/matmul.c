// Batched matrix products of any strides, with an optional bias.
#include "matmul.h"

#include "gemm.h"
#include "kernels/common/lanes.h"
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
    DType dtypes[ARRAYS];
} MatmulPlan;

static Status multiply_part(const Call *call, int64_t index, Range rows, Range columns) {
    const MatmulPlan *whole = call->plan;
    const Orientation *plan = &whole->product;
    Cursor cursor;
    seek(&cursor, &whole->batch, index);
    Real *starts[MAX_OPERANDS];
    for (int array = 0; array < MAX_OPERANDS; array++) {
        char *data = call->data[array];
        starts[array] = data ? (Real *)(data + cursor.offset[array]) : NULL;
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
    DType of_a = whole->dtypes[plan->swap_operands ? SECOND : FIRST];
    DType of_b = whole->dtypes[plan->swap_operands ? FIRST : SECOND];
    if (of_a != REAL_DTYPE)
        product.half_a =
            (HalfMatrix){(uint16_t *)product.a.data, plan->a.row, plan->a.column, of_a};
    if (of_b != REAL_DTYPE)
        product.half_b =
            (HalfMatrix){(uint16_t *)product.b.data, plan->b.row, plan->b.column, of_b};
    return multiply(&product, rows, columns);
}

enum { TINY = 16 };

// In a batch of tiny matrices, a row of B or of C is one vector, and nothing is packed.
static Status multiply_tiny(const void *context, Range matrices) {
    const Call *call = context;
    const MatmulPlan *whole = call->plan;
    const Orientation plan = whole->product;
    Cursor cursor;
    seek(&cursor, &whole->batch, matrices.begin);
    for (int64_t left = length(matrices); left > 0; left--, advance(&cursor, &whole->batch)) {
        Real *c = (Real *)(call->data[C] + cursor.offset[C]);
        const Real *a = (Real *)(call->data[FIRST] + cursor.offset[FIRST]);
        const Real *b = (Real *)(call->data[SECOND] + cursor.offset[SECOND]);
        Vector rows[TINY];
        for (int64_t k = 0; k < plan.depth; k++, b += plan.b.row) {
            rows[k] = plan.b.column == 1 ? load_first(b, plan.columns) : splat(0);
            for (int j = 0; plan.b.column != 1 && j < plan.columns; j++) {
                rows[k] = vector_pick(LANE_NUMBERS == j, splat(b[j * plan.b.column]), rows[k]);
            }
        }
        for (int64_t i = 0; i < plan.rows; i++, a += plan.a.row, c += plan.c.row) {
            Vector sum = splat(0);
            for (int64_t k = 0; k < plan.depth; k++) sum += a[k * plan.a.column] * rows[k];
            store_lanes(c, sum, plan.columns);
        }
    }
    return DONE;
}

static Status multiply_all_tiny(const void *untyped, char *const *data) {
    const MatmulPlan *plan = untyped;
    int64_t grain = grain_for(4 * plan->product.rows * plan->product.depth + 32);
    return parallel_for(plan->batch.count, grain, multiply_tiny, &(Call){plan, data});
}

static Status multiply_all(const void *untyped, char *const *data) {
    const MatmulPlan *plan = untyped;
    const Orientation *product = &plan->product;
    return multiply_in_parallel(plan->batch.count, product->rows, product->columns, product->depth,
                                multiply_part, &(Call){plan, data});
}

// Returns the strides in elements. A row of one element counts as dense.
INLINE MatrixStrides strides_of(const Loop *down, const Loop *across, const DType *dtypes,
                                int array) {
    int64_t size = itemsize_of(dtypes[array]), row = down->strides[array] / size;
    return (MatrixStrides){row, across->size == 1 ? 1 : across->strides[array] / size};
}

static Orientation orient(const Loop *rows, const Loop *columns, const Loop *depth,
                          const DType *dtypes, int a, int b) {
    return (Orientation){
        .rows = rows->size,
        .columns = columns->size,
        .depth = depth->size,
        .swap_operands = a == SECOND,
        .c = strides_of(rows, columns, dtypes, C),
        .a = strides_of(rows, depth, dtypes, a),
        .b = strides_of(depth, columns, dtypes, b),
        .bias = strides_of(rows, columns, dtypes, BIAS),
    };
}

enum { LARGE_OPERAND = 1 << 15 };

// The larger operand, if it has 16 bits, is widened a block at a time instead of being copied
// whole.
INLINE const Array *stage_operand(Staging *staging, const Array *x, const Array *other) {
    const int64_t *shape = x->shape + x->ndim - 2, *strides = x->strides + x->ndim - 2;
    bool stays = REAL_DTYPE == FLOAT32 && (x->dtype == FLOAT16 || x->dtype == BFLOAT16) &&
                 x->numel >= larger(LARGE_OPERAND, other->numel) &&
                 smaller(shape[0], shape[1]) > 1 && (strides[0] == 1 || strides[1] == 1);
    return stays ? stage(staging, x, READ, x->dtype, NULL) : stage_real(staging, x, READ, NULL);
}

// Estimates the cycles spent on moving numbers, which is everything except the multiplications.
static double cost_of(const Orientation *product) {
    double rows = product->rows, columns = product->columns, depth = product->depth;
    double copying_a = product->a.column == 1 ? 0 : rows * depth;
    double packing_b = depth * columns * (product->b.column == 1 ? 0.4 : 1);
    double scattering_c =
        product->c.column == 1 ? 0 : 3 * rows * columns * (1 + product->depth / 512);
    // Columns short of a vector are summed across lanes, or are padded if there is little depth.
    double ragged_edge =
        rows * smaller(6 * (product->columns % (CACHE_LINE / REAL_BYTES)), product->depth);
    return copying_a + packing_b + scattering_c + ragged_edge;
}

Status multiply_arrays(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                       const Array *bias) {
    Staging staging;
    start_staging(&staging, arguments);
    const Array *arrays[ARRAYS];
    c = arrays[C] = stage_real(&staging, c, WRITTEN, NULL);
    a = arrays[FIRST] = stage_operand(&staging, a, b);
    b = arrays[SECOND] = stage_operand(&staging, b, a);
    arrays[BIAS] = stage_real(&staging, bias, READ, NULL);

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
    MatmulPlan plan;
    for (int i = 0; i < ARRAYS; i++) plan.dtypes[i] = arrays[i] ? arrays[i]->dtype : REAL_DTYPE;
    Orientation as_given = orient(&rows, &columns, &depth, plan.dtypes, FIRST, SECOND);
    Orientation swapped =
        orient(&columns, &rows, &depth, plan.dtypes, SECOND, FIRST);  // C^T = B^T A^T
    bool is_tiny = larger(rows.size, depth.size) <= TINY && columns.size <= LANES && !bias &&
                   as_given.c.column == 1 && a->dtype == REAL_DTYPE && b->dtype == REAL_DTYPE;
    plan.product = !is_tiny && cost_of(&swapped) < cost_of(&as_given) ? swapped : as_given;
    start_walk(&plan.batch);
    if (!extend_walk(&plan.batch, batch.items, batch.count)) return DECLINED;
    return run_staged(&staging, is_tiny ? multiply_all_tiny : multiply_all, &plan);
}
