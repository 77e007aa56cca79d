// The loop over a batch of matrices. lapack.h describes the interface.
#include "lapack.h"

#include "kernels/common/finite.h"
#include "kernels/pointwise/pointwise.h"

typedef struct {
    Matrices first;
    Solver solve;
    int results, count;
    bool may_repeat, is_in_place;                    // Both are about the first operand.
    Array given[MAX_OPERANDS], dense[MAX_OPERANDS];  // One item of each tensor, with two dims.
    Walk batch;
} Batch;

void *workspace(Matrices *matrices, size_t bytes) {
    if (bytes > matrices->work_bytes) {
        return_block(matrices->work);
        matrices->work = take_block(bytes), matrices->work_bytes = matrices->work ? bytes : 0;
    }
    return matrices->work;
}

static void move_item(const Array *to, char *to_data, const Array *from, char *from_data) {
    if (to->numel <= SMALL_MATRIX * SMALL_MATRIX) {
        const int64_t *a = to->strides, *b = from->strides;
        converter(from->dtype, to->dtype)(to_data, a[1] * to->itemsize, a[0] * to->itemsize,
                                          from_data, b[1] * from->itemsize, b[0] * from->itemsize,
                                          to->shape[1], to->shape[0]);
        return;
    }
    Array target, source;
    assign(&target, to), assign(&source, from);
    target.data = to_data, source.data = from_data;
    copy_array(&target, &source, false);
}

INLINE int64_t room_for(const Array *array) {
    return divide_up(array->numel * array->itemsize, CACHE_LINE) * CACHE_LINE;
}

static Status solve_some(const void *context, Range range) {
    const Batch *batch = context;
    Matrices matrices = batch->first;
    int64_t bytes = matrices.items[batch->results].rows * sizeof(int);
    int in_place = batch->is_in_place ? batch->results : -1;
    for (int i = 0; i < batch->count; i++) bytes += i == in_place ? 0 : room_for(&batch->dense[i]);
    char *memory = scratch(SCRATCH_KERNEL, bytes);
    if (!memory) return OUT_OF_MEMORY;
    for (int i = 0; i < batch->count; i++) {
        matrices.items[i].data = memory, memory += i == in_place ? 0 : room_for(&batch->dense[i]);
    }
    matrices.pivots = (int *)memory;

    Status status = DONE;
    Cursor cursor;
    seek(&cursor, &batch->batch, range.begin);
    for (int64_t at = range.begin, previous = -1; at < range.end && status == DONE; at++) {
        matrices.is_repeated = batch->may_repeat && cursor.offset[batch->results] == previous;
        previous = cursor.offset[batch->results];
        for (int i = batch->results + matrices.is_repeated; i < batch->count; i++) {
            const Array *given = &batch->given[i], *dense = &batch->dense[i];
            if (i == in_place) {
                matrices.items[i].data = given->data + cursor.offset[i];
                continue;
            }
            move_item(dense, matrices.items[i].data, given, given->data + cursor.offset[i]);
            if (!are_finite(matrices.items[i].data, dense->dtype, dense->numel)) status = DECLINED;
        }
        if (status == DONE) status = batch->solve(&matrices);
        if (status == DONE && batch->is_in_place &&
            !are_finite(matrices.items[0].data, batch->dense[0].dtype, batch->dense[0].numel))
            status = DECLINED;
        for (int i = 0; i < batch->results && status == DONE; i++) {
            const Array *given = &batch->given[i];
            move_item(given, given->data + cursor.offset[i], &batch->dense[i],
                      matrices.items[i].data);
        }
        advance(&cursor, &batch->batch);
    }
    return_block(matrices.work);
    return status;
}

Status for_each_matrix(const Arguments *arguments, const char *ranks, Treatment treatment,
                       double threaded_order, Solver solve) {
    Batch batch = {.solve = solve,
                   .results = strchr(ranks, ' ') - ranks,
                   .count = strlen(ranks) - 1,
                   .may_repeat = treatment != DESTROYS};
    const Array *first = tensor(arguments, batch.results);
    int64_t order = larger(first->shape[first->ndim - 2], first->shape[first->ndim - 1]);
    bool is_small = order <= SMALL_MATRIX;
    if (!lapack_routines[0][0] ||
        (real_part(first->dtype) != FLOAT32 && real_part(first->dtype) != FLOAT64))
        return DECLINED;
    batch.first = (Matrices){arguments->attributes, first->dtype,
                             is_small ? double_precision(first->dtype) : first->dtype};

    Array leading[MAX_OPERANDS];  // The batch dims of each tensor.
    const Array *arrays[MAX_OPERANDS];
    int64_t elements = 0;
    for (int i = 0; i < batch.count; i++) {
        const Array *whole = tensor(arguments, i);
        int rank = ranks[i + (i >= batch.results)] - '0';
        if (whole->ndim < rank) return DECLINED;
        assign(&leading[i], whole), leading[i].ndim -= rank, arrays[i] = &leading[i];
        Array *item = &batch.given[i];
        assign(item, whole), item->ndim = 2;
        for (int dim = 0; dim < 2; dim++) {
            item->shape[dim] = dim < rank ? whole->shape[leading[i].ndim + dim] : 1;
            item->strides[dim] = dim < rank ? whole->strides[leading[i].ndim + dim] : 1;
        }
        elements += item->numel = item->shape[0] * item->shape[1];
        if (item->numel > INT32_MAX / 8) return DECLINED;  // LAPACK counts its workspace in ints.
        assign(&batch.dense[i], item);
        make_dense(&batch.dense[i], is_small ? double_precision(item->dtype) : item->dtype,
                   (Order){{0, 1}});
        batch.first.items[i].rows = item->shape[0], batch.first.items[i].columns = item->shape[1];
    }
    const int64_t *strides = batch.given[batch.results].strides;
    bool by_rows = strides[0] == order && strides[1] == 1 && !is_complex(first->dtype);
    bool by_columns = strides[0] == 1 && strides[1] == order;
    batch.is_in_place = treatment == READS && !is_small && (by_rows || by_columns);
    batch.first.is_transposed = batch.is_in_place && by_rows;
    Loops loops;
    loops_over(&loops, &leading[0], ALL_DIMS, arrays, batch.count);
    coalesce(&loops, batch.results);  // So the matrices that share an operand are neighbours.
    start_walk(&batch.batch);
    if (!extend_walk(&batch.batch, loops.items, loops.count)) return DECLINED;
    if (arguments->dry_run) return DONE;
    int64_t count = batch.batch.count, largest = 0;
    for (int i = 0; i < batch.count; i++) largest = larger(largest, batch.given[i].numel);
    if ((double)largest * order >= threaded_order * threaded_order * threaded_order) {
        return solve_some(&batch, (Range){0, count});
    }
    // A call in another thread finds a count of 1, and so leaves it for this one to restore.
    int own_threads = set_lapack_threads && !is_small ? get_lapack_threads() : 1;
    if (own_threads > 1) set_lapack_threads(1);
    int64_t grain = larger(grain_for(4 * elements * order), count / 64);
    Status status = parallel_for(count, grain, solve_some, &batch);
    if (own_threads > 1) set_lapack_threads(own_threads);
    return status;
}
