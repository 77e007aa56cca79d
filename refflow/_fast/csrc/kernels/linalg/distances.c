// The distances of order 1 and 2 between all rows of two matrices, and their gradients. Both are
// computed from differences.
//
// The second matrix is packed as in gemm.c, so that a tile of distances stays in registers.
#include <tgmath.h>

#include "gemm.h"
#include "kernels/common/lanes.h"
#include "kernels/common/staging.h"

enum { ROWS = 4, RUN = 128 };  // Terms are added in runs, which keeps the error of a long sum down.

typedef struct {
    int64_t rows, columns, depth;
    bool is_squared;
    Walk batch;
} DistancePlan;

// In float32 a square may overflow or underflow, although the distance does not.
static Real careful_distance(const Real *x, const Real *y, int64_t depth) {
    double sum = 0;
    for (int64_t k = 0; k < depth; k++) sum += ((double)x[k] - y[k]) * ((double)x[k] - y[k]);
    return sqrt(sum);
}

INLINE void measure_tile(Vector totals[ROWS][2], const Real *const *xs, const Real *panel,
                         int64_t depth, bool is_squared) {
    memset(totals, 0, ROWS * sizeof *totals);
    for (int64_t first = 0; first < depth; first += RUN) {
        Vector sums[ROWS][2] = {0};
        for (int64_t k = first; k < smaller(first + RUN, depth); k++) {
            UNROLLED for (int i = 0; i < 2 * ROWS; i++) {
                Vector gap = xs[i / 2][k] - load(panel + k * PANEL_WIDTH + i % 2 * LANES);
                sums[i / 2][i % 2] += is_squared ? gap * gap : vector_fabs(gap);
            }
        }
        UNROLLED for (int i = 0; i < 2 * ROWS; i++) totals[i / 2][i % 2] += sums[i / 2][i % 2];
    }
}

static Status measure_part(const Call *call, int64_t index, Range rows, Range columns) {
    const DistancePlan *plan = call->plan;
    int64_t depth = plan->depth;
    Cursor cursor;
    seek(&cursor, &plan->batch, index);
    Real *result = (Real *)(call->data[0] + cursor.offset[0]);
    Real *x = (Real *)(call->data[1] + cursor.offset[1]),
         *y = (Real *)(call->data[2] + cursor.offset[2]);
    int64_t panels = divide_up(length(columns), PANEL_WIDTH);
    Real *packed = scratch(SCRATCH_PACKED_B, panels * depth * PANEL_WIDTH * sizeof(Real));
    if (!packed) return OUT_OF_MEMORY;
    pack_matrix((Panels){packed, depth * PANEL_WIDTH, PANEL_WIDTH},
                (Matrix){y + columns.begin * depth, 1, depth}, depth, length(columns));
    for (int64_t row = rows.begin; row < rows.end; row += ROWS) {
        const Real *xs[ROWS];
        for (int i = 0; i < ROWS; i++) xs[i] = x + smaller(row + i, rows.end - 1) * depth;
        for (int64_t column = columns.begin; column < columns.end; column += PANEL_WIDTH) {
            const Real *panel = packed + (column - columns.begin) * depth;
            Vector totals[ROWS][2];
            plan->is_squared ? measure_tile(totals, xs, panel, depth, true)
                             : measure_tile(totals, xs, panel, depth, false);
            for (int i = 0; i < 2 * smaller(ROWS, rows.end - row); i++) {
                int64_t first = column + i % 2 * LANES, count = smaller(LANES, columns.end - first);
                Vector total = totals[i / 2][i % 2];
                if (plan->is_squared) {
                    IntVector is_rare =
                        ((total < 0x1p-100f) | (total == INFINITY)) & (LANE_NUMBERS < (int)count);
                    total = EXCEPT(is_rare, vector_sqrt(total),
                                   careful_distance(xs[i / 2], y + (first + lane) * depth, depth));
                }
                store_first(result + (row + i / 2) * plan->columns + first, total, count);
            }
        }
    }
    return DONE;
}

static Status measure(const void *untyped, char *const *data) {
    const DistancePlan *plan = untyped;
    return multiply_in_parallel(plan->batch.count, plan->rows, plan->columns, plan->depth,
                                measure_part, &(Call){plan, data});
}

// Runs a kernel on contiguous matrices, whose batch dims broadcast to those of the result.
static Status run_on_matrices(const Arguments *arguments, const Array *distances, const Array *x,
                              Kernel kernel) {
    double p = arguments->attributes[0].real;
    if (p != 1 && p != 2) return DECLINED;
    Staging staging;
    start_staging(&staging, arguments);
    const Array *arrays[5];
    for (int i = 0; i < arguments->tensor_count; i++)
        arrays[i] = stage_contiguous_real(&staging, tensor(arguments, i), i ? READ : WRITTEN);
    int last = distances->ndim - 1;
    DistancePlan plan = {distances->shape[last - 1], distances->shape[last], x->shape[x->ndim - 1],
                         p == 2};
    Loops batch;
    loops_over(&batch, arrays[0], (1u << (last - 1)) - 1, arrays, arguments->tensor_count);
    start_walk(&plan.batch);
    if (!extend_walk(&plan.batch, batch.items, batch.count)) return DECLINED;
    return run_staged(&staging, kernel, &plan);
}

// Tensors: result, x, y. Attributes: p.
static Status cdist(const Arguments *arguments) {
    return run_on_matrices(arguments, tensor(arguments, 0), tensor(arguments, 1), measure);
}
EXPORT_REAL(cdist)

INLINE Vector signs_of(Vector x) {
    return vector_pick(x > 0, splat(1), vector_pick(x < 0, splat(-1), splat(0)));
}

enum { VECTORS = 4 };  // The gradient is summed for this many vectors of a row at a time.

// Data: the gradient of x, that of the distances, x, y, the distances. A task is a row of x.
static Status sum_slopes(const void *context, Range rows) {
    const Call *call = context;
    const DistancePlan *plan = call->plan;
    int64_t depth = plan->depth, columns = plan->columns;
    for (int64_t at = rows.begin, row; at < rows.end; at++) {
        Cursor cursor;
        seek(&cursor, &plan->batch, at / plan->rows), row = at % plan->rows;
        Real *arrays[5];
        for (int i = 0; i < 5; i++) arrays[i] = (Real *)(call->data[i] + cursor.offset[i]);
        const Real *grads = arrays[1] + row * columns, *distances = arrays[4] + row * columns;
        for (int64_t first = 0; first < depth; first += VECTORS * LANES) {
            Vector xs[VECTORS], totals[VECTORS] = {0};
            int counts[VECTORS];
            UNROLLED for (int i = 0; i < VECTORS; i++) {
                counts[i] = larger(smaller(LANES, depth - first - i * LANES), 0);
                xs[i] = load_first(arrays[2] + row * depth + first + i * LANES, counts[i]);
            }
            for (int64_t run = 0; run < columns; run += RUN) {
                Vector sums[VECTORS] = {0};
                for (int64_t column = run; column < smaller(run + RUN, columns); column++) {
                    Real grad = grads[column], size = distances[column] ?: 1, weight = grad / size;
                    bool is_usual = plan->is_squared && isnormal(weight);
                    if (grad == 0 && isfinite(size)) continue;
                    UNROLLED for (int i = 0; i < VECTORS; i++) {
                        if (!counts[i]) continue;
                        const Real *y = arrays[3] + column * depth + first + i * LANES;
                        Vector gap = xs[i] - load_first(y, counts[i]);
                        sums[i] += is_usual           ? weight * gap
                                   : plan->is_squared ? grad * (gap / size)
                                                      : grad * signs_of(gap);
                    }
                }
                UNROLLED for (int i = 0; i < VECTORS; i++) totals[i] += sums[i];
            }
            UNROLLED for (int i = 0; i < VECTORS; i++)
                store_first(arrays[0] + row * depth + first + i * LANES, totals[i], counts[i]);
        }
    }
    return DONE;
}

static Status sum_all_slopes(const void *untyped, char *const *data) {
    const DistancePlan *plan = untyped;
    return parallel_for(plan->batch.count * plan->rows, grain_for(plan->columns * plan->depth),
                        sum_slopes, &(Call){plan, data});
}

// Tensors: result, the gradient of the distances, x, y, the distances. Attributes: p.
static Status cdist_backward(const Arguments *arguments) {
    return run_on_matrices(arguments, tensor(arguments, 1), tensor(arguments, 2), sum_all_slopes);
}
EXPORT_REAL(cdist_backward)
