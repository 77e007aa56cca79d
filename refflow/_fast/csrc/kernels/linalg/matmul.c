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

// Describes the product of the matrices that start at `starts`.
static Product product_at(const MatmulPlan *whole, char *const *starts) {
    const Orientation *plan = &whole->product;
    int a = plan->swap_operands ? SECOND : FIRST, b = plan->swap_operands ? FIRST : SECOND;
    Product product = {
        .rows = plan->rows,
        .columns = plan->columns,
        .depth = plan->depth,
        .c = {(Real *)starts[C], plan->c.row, plan->c.column},
        .a = {(Real *)starts[a], plan->a.row, plan->a.column},
        .b = {(Real *)starts[b], plan->b.row, plan->b.column},
        .addend = {(Real *)starts[BIAS], plan->bias.row, plan->bias.column},
    };
    if (whole->dtypes[a] != REAL_DTYPE) {
        product.half_a =
            (HalfMatrix){(uint16_t *)starts[a], plan->a.row, plan->a.column, whole->dtypes[a]};
    }
    if (whole->dtypes[b] != REAL_DTYPE) {
        product.half_b =
            (HalfMatrix){(uint16_t *)starts[b], plan->b.row, plan->b.column, whole->dtypes[b]};
    }
    return product;
}

static Status multiply_part(const Call *call, int64_t index, Range rows, Range columns) {
    const MatmulPlan *plan = call->plan;
    Cursor cursor;
    seek(&cursor, &plan->batch, index);
    char *starts[ARRAYS];
    for (int i = 0; i < ARRAYS; i++)
        starts[i] = call->data[i] ? call->data[i] + cursor.offset[i] : NULL;
    Product product = product_at(plan, starts);
    return multiply(&product, rows, columns);
}

// A small result of a long sum, such as the gradient of a small layer's weight, is cut along the
// depth. If its rows or columns were cut, each thread would have to read all of one operand.
enum {
    SMALL_RESULT = 128 * 128,
    DEPTH_OF_A_PART = 288,
    MOST_PARTS = 16,
    PRODUCTS_OF_A_PART = 1 << 18
};

typedef struct {
    Product whole;
    int64_t parts;
    Real *sums;  // A dense matrix for each part.
} DeepProduct;

INLINE bool is_deep(const Orientation *product) {
    return product->rows * product->columns <= SMALL_RESULT &&
           product->depth >= 2 * DEPTH_OF_A_PART &&
           product->depth >= 4 * larger(product->rows, product->columns) &&
           product->rows * product->columns * product->depth >= PRODUCTS_OF_A_PART / 2;
}

static Status multiply_depths(const void *context, Range one) {
    const DeepProduct *job = context;
    Product part = job->whole;
    Range depth = piece(part.depth, job->parts, one.begin);
    part.depth = length(depth);
    part.a = submatrix(part.a, 0, depth.begin), part.b = submatrix(part.b, depth.begin, 0);
    if (part.half_a.data) part.half_a.data += depth.begin * part.half_a.column_stride;
    if (part.half_b.data) part.half_b.data += depth.begin * part.half_b.row_stride;
    part.c = (Matrix){job->sums + one.begin * part.rows * part.columns, part.columns, 1};
    if (one.begin) part.addend.data = NULL;
    return multiply(&part, (Range){0, part.rows}, (Range){0, part.columns});
}

static Status multiply_deep(const MatmulPlan *plan, char *const *data) {
    DeepProduct job = {product_at(plan, data)};
    int64_t rows = job.whole.rows, columns = job.whole.columns, depth = job.whole.depth;
    int64_t least = larger(4 * DEPTH_OF_A_PART, PRODUCTS_OF_A_PART / (rows * columns));
    job.parts = larger(2, smaller(MOST_PARTS, count_ranges(depth, least)));
    if (!(job.sums = take_block(job.parts * rows * columns * sizeof(Real)))) return OUT_OF_MEMORY;
    Status status = parallel_for(job.parts, 1, multiply_depths, &job);
    for (int64_t part = 1; part < job.parts; part++) {
        const Real *terms = job.sums + part * rows * columns;
        for (int64_t i = 0; i < rows * columns; i++) job.sums[i] += terms[i];
    }
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < columns; i++)
            *submatrix(job.whole.c, row, i).data = job.sums[row * columns + i];
    }
    return_block(job.sums);
    return status;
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
    if (plan->batch.count == 1 && is_deep(product)) return multiply_deep(plan, data);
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
                 smaller(shape[0], shape[1]) > 1 && larger(shape[0], shape[1]) > TINY &&
                 (strides[0] == 1 || strides[1] == 1);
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
    batch_loops(&batch, &rows, arrays, ARRAYS);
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
