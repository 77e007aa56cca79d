// Products of complex matrices, each computed as one real product.
//
// The parts of A and of C stay interleaved as they lie, so each is a real matrix with twice as many
// columns. Row 2k of the real B is then row k of the complex one, and row 2k + 1 is i times that.
// Those rows exist only in the packed panels, where conjugating either operand is a change of
// signs.
#include "gemm.h"
#include "kernels/common/lanes.h"
#include "kernels/common/staging.h"
#include "matmul.h"

enum { C, A, B, BIAS, ARRAYS };

typedef struct {
    Loop rows, columns;
    int64_t depth, b_row_stride;
    Real a_sign, b_sign;  // Of the imaginary parts.
    Walk batch;
} ComplexPlan;

#define OTHER_PART(lane) ((lane) ^ 1)

INLINE Vector alternating(Real even, Real odd) {
    return vector_pick((LANE_NUMBERS & 1) == 0, splat(even), splat(odd));
}

// Packs the two real rows that come from complex row `k`, as far as they lie in `depth`, for the
// panel that starts at real column `column`.
INLINE void pack_pair(const Product *product, Real *panel, int64_t k, Range depth, int64_t column,
                      int64_t width) {
    const ComplexPlan *plan = product->context;
    const Real *from = submatrix(product->b, k, column / 2).data;
    Vector halves[2];
    if (product->b.column_stride == 2 && width >= PANEL_WIDTH) {
        halves[0] = load(from), halves[1] = load(from + LANES);
    } else if (width >= PANEL_WIDTH) {
        UNROLLED for (int half = 0; half < 2; half++) {
#define PART_AT(lane) from[(half * LANES + (lane)) / 2 * product->b.column_stride + (lane) % 2]
            halves[half] = (Vector){LIST_LANES(PART_AT)};
        }
    } else {
        Real parts[PANEL_WIDTH] = {0};
        for (int i = 0; i < width; i++) parts[i] = from[i / 2 * product->b.column_stride + i % 2];
        halves[0] = load(parts), halves[1] = load(parts + LANES);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        Vector plain = halves[half] * alternating(1, plan->b_sign);
        Vector turned = SHUFFLE(IntVector, plain, plain, LIST_LANES(OTHER_PART)) *
                        alternating(-plan->a_sign, plan->a_sign);
        Real *to = panel + (2 * k - depth.begin) * PANEL_WIDTH + half * LANES;
        if (2 * k >= depth.begin) store(to, plain);
        if (2 * k + 1 < depth.end) store(to + PANEL_WIDTH, turned);
    }
}

// A few rows of B are packed at a time, which reads whole cache lines whichever way it lies.
static Status pack_turned(const Product *product, Panels panels, Range depth, Range columns) {
    enum { ROWS_AT_ONCE = 8 };
    int64_t end = divide_up(depth.end, 2),
            step = product->b.column_stride == 2 ? ROWS_AT_ONCE : end;
    for (int64_t first = depth.begin / 2; first < end; first += step) {
        Real *panel = panels.data;
        for (int64_t column = columns.begin; column < columns.end; column += PANEL_WIDTH) {
            for (int64_t k = first; k < smaller(first + step, end); k++) {
                pack_pair(product, panel, k, depth, column, columns.end - column);
            }
            panel += panels.panel_stride;
        }
    }
    return DONE;
}

static Status multiply_part(const Call *call, int64_t index, Range rows, Range columns) {
    const ComplexPlan *plan = call->plan;
    Cursor cursor;
    seek(&cursor, &plan->batch, index);
    Matrix matrices[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) {
        Real *data = call->data[i] ? (Real *)(call->data[i] + cursor.offset[i]) : NULL;
        matrices[i] = (Matrix){data, plan->rows.strides[i] / REAL_BYTES, 1};
    }
    matrices[B].row_stride = plan->b_row_stride;
    matrices[B].column_stride = plan->columns.strides[B] / REAL_BYTES;
    Product product = {
        plan->rows.size, 2 * plan->columns.size, 2 * plan->depth, matrices[C], matrices[A],
        matrices[B],     matrices[BIAS],         pack_turned,     plan};
    return multiply(&product, rows, columns);
}

static Status multiply_all(const void *untyped, char *const *data) {
    const ComplexPlan *plan = untyped;
    return multiply_in_parallel(plan->batch.count, plan->rows.size, 2 * plan->columns.size,
                                2 * plan->depth, multiply_part, &(Call){plan, data});
}

// Stages an array with contiguous rows.
INLINE const Array *stage_rows(Staging *staging, const Array *given, Use use) {
    int last = given->ndim - 1;
    return given->shape[last] == 1 || given->strides[last] == 1
               ? stage(staging, given, use, given->dtype, NULL)
               : stage_contiguous(staging, given, use, given->dtype);
}

Status multiply_complex(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                        const Array *bias) {
    if (a->dtype != c->dtype || b->dtype != c->dtype) return DECLINED;
    if (bias && (!bias->ndim || bias->shape[bias->ndim - 1] != c->shape[c->ndim - 1]))
        return DECLINED;
    ComplexPlan plan = {.depth = a->shape[a->ndim - 1],
                        .b_row_stride = 2 * b->strides[b->ndim - 2],
                        .a_sign = a->is_conjugate ? -1 : 1,
                        .b_sign = b->is_conjugate ? -1 : 1};
    Array stored_a, stored_b;
    assign(&stored_a, a), assign(&stored_b, b);
    stored_a.is_conjugate = stored_b.is_conjugate = false;
    Staging staging;
    start_staging(&staging, arguments);
    const Array *arrays[ARRAYS];
    c = arrays[C] = stage_rows(&staging, c, WRITTEN);
    arrays[A] = stage_rows(&staging, &stored_a, READ);
    arrays[B] = stage(&staging, &stored_b, READ, c->dtype, NULL);
    arrays[BIAS] = stage_contiguous(&staging, bias, READ, c->dtype);

    plan.rows = loop_over(c, c->ndim - 2, arrays, ARRAYS), plan.rows.strides[B] = 0;
    plan.columns = loop_over(c, c->ndim - 1, arrays, ARRAYS);
    Loops batch;
    batch_loops(&batch, &plan.rows, arrays, ARRAYS);
    start_walk(&plan.batch);
    if (!extend_walk(&plan.batch, batch.items, batch.count)) return DECLINED;
    return run_staged(&staging, multiply_all, &plan);
}
