// `copy`, `cat` and `flip`. They are tiled as pointwise ops are, but have
// no loop and no buffer: a converter goes straight from the operand to the result.
#include <unistd.h>

#include "kernels/common/streaming.h"
#include "kernels/common/tiling.h"

// Returns whether a copy and its source would not both fit in the cache.
static bool is_beyond_cache(int64_t bytes) {
    enum { USUAL_CACHE = 16 << 20 };
    static _Atomic int64_t cache;
    if (!cache) cache = larger(LAST_CACHE_BYTES(), USUAL_CACHE);
    return 2 * bytes > cache;
}

static Status copy_tiles(const void *context, Range tiles) {
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    const Access *to = &plan->access[0], *from = &plan->access[1];
    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        convert_tile(to->convert, call->data[0] + cursor.offset[0], to,
                     call->data[1] + cursor.offset[1], from, tile_shape(plan, &cursor));
    }
    return DONE;
}

// `total_bytes` is the size of the whole result, of which `to` may be a part.
static Status copy_part(const Array *to, const Array *from, int64_t total_bytes, bool dry_run) {
    const Array *arrays[] = {to, from};
    Converter convert = reader(from, to->dtype);
    Loops loops;
    loops_over(&loops, to, ALL_DIMS, arrays, 2);
    Tiling tiling;
    if (!convert || !choose_tiling(&tiling, &loops, arrays, 2, SQUARE_COPY)) return DECLINED;
    int64_t task = task_elements(larger(to->itemsize, from->itemsize), 1);
    if (tiling.tile_rows * tiling.tile_planes == 1) {
        lengthen_tiles(&tiling, task);
        int64_t rows = tiling.rows.size, most = larger(1, task / tiling.tile_columns);
        tiling.tile_rows = divide_up(rows, count_ranges(rows, most));
    }
    const int64_t *strides = tiling.columns.strides;
    bool is_move = from->dtype == to->dtype && !from->is_conjugate && strides[0] == to->itemsize &&
                   strides[1] == strides[0];
    bool is_large = is_beyond_cache(total_bytes) && tiling.tile_columns >= TILE_SIZE;
    Converter streaming = stream;

    PointwisePlan plan;
    plan.access[0] = access_of(&tiling, 0, to->itemsize);
    plan.access[1] = access_of(&tiling, 1, from->itemsize);
    plan.access[0].convert = is_move && is_large && streaming ? streaming : convert;
    if (!apply_tiling(&plan, &tiling, &loops, task)) return DECLINED;
    if (dry_run) return DONE;
    Call call = {&plan, (char *[]){to->data, from->data}};
    return parallel_for(plan.tiles.count, plan.tiles_per_task, copy_tiles, &call);
}

Status copy_array(const Array *to, const Array *from, bool dry_run) {
    return copy_part(to, from, to->numel * to->itemsize, dry_run);
}

// Views a complex array as real, with the parts in a last dim.
static void split_parts(Array *parts, const Array *array) {
    assign(parts, array), view_as_real(parts);
    if (array->dtype == COMPLEX32) parts->dtype = FLOAT16;
}

// Views the real or the imaginary parts of a complex array, or a real array as it is.
static const Array *parts_of(Array *parts, const Array *array, bool imaginary) {
    if (!is_complex(array->dtype)) return array;
    split_parts(parts, array), parts->ndim--, parts->numel /= 2;
    parts->data += imaginary * parts->itemsize;
    return parts;
}

// Gives each float16 an imaginary part of 0.
static void to_complex32(char *const *data, int64_t count, const double *unused) {
    for (int64_t i = 0; i < count; i++) ((uint32_t *)data[0])[i] = ((const uint16_t *)data[1])[i];
}

INLINE bool is_same_view(const Array *a, const Array *b) {
    bool is_same =
        a->data == b->data && a->dtype == b->dtype && a->ndim == b->ndim && !b->is_conjugate;
    for (int dim = 0; is_same && dim < a->ndim; dim++) {
        is_same = a->shape[dim] == b->shape[dim] && a->strides[dim] == b->strides[dim];
    }
    return is_same;
}

// Tensors: result, x. A cast with complex numbers that has no converter goes part by part.
static Status copy(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    bool dry_run = arguments->dry_run;
    if (!dry_run && is_same_view(result, x)) return DONE;  // As at the end of `x[key] += y`.
    if (converter(x->dtype, result->dtype) || result->dtype == BOOL || x->is_conjugate)
        return copy_array(result, x, dry_run);
    Array to, from, zero = {(char *)&(float){0}, FLOAT32, .itemsize = sizeof(float), .numel = 1};
    if (is_complex(x->dtype) && is_complex(result->dtype)) {
        split_parts(&to, result), split_parts(&from, x);
        return copy_array(&to, &from, dry_run);
    }
    if (result->dtype == COMPLEX32) {
        PointwisePlan plan = {to_complex32};
        const Array *arrays[] = {result, x};
        if (!plan_pointwise(&plan, arrays, (DType[]){COMPLEX32, FLOAT16}, 2, 1)) return DECLINED;
        return dry_run ? DONE : run_pointwise(&plan, (char *[MAX_OPERANDS]){result->data, x->data});
    }
    Status status = copy_array(parts_of(&to, result, false), parts_of(&from, x, false), dry_run);
    if (status != DONE || !is_complex(result->dtype)) return status;
    return copy_array(parts_of(&to, result, true), &zero, dry_run);
}
EXPORT(copy)

// Tensors: result, x. Attributes: dims. It reads backwards from the far end.
static Status flip(const Arguments *arguments) {
    const Attribute *dims = &arguments->attributes[0];
    Array reversed;
    assign(&reversed, tensor(arguments, 1));
    for (const int64_t *dim = dims->items; dim < dims->items + dims->count; dim++) {
        reversed.data += (reversed.shape[*dim] - 1) * reversed.strides[*dim] * reversed.itemsize;
        reversed.strides[*dim] = -reversed.strides[*dim];
    }
    return copy_array(tensor(arguments, 0), &reversed, arguments->dry_run);
}
EXPORT(flip)

typedef struct {
    const Array *result, *parts;
    int dim;
} Concatenation;

static Status copy_parts(const void *context, Range parts) {
    const Concatenation *job = context;
    Array place;
    assign(&place, job->result);
    int64_t step = place.strides[job->dim] * place.itemsize, bytes = place.numel * place.itemsize;
    for (int64_t i = 0; i < parts.end; i++) {
        const Array *part = &job->parts[i];
        place.shape[job->dim] = part->shape[job->dim];
        if (i >= parts.begin && part->numel) copy_part(&place, part, bytes, false);
        place.data += part->shape[job->dim] * step;
    }
    return DONE;
}

// Tensors: result, a list of parts of its dtype, which may be empty. Attributes: dim. Threads share
// the parts if those are small, and else the tiles of each in turn.
static Status cat(const Arguments *arguments) {
    const ArrayList *parts = &arguments->tensors[1];
    Concatenation job = {tensor(arguments, 0), parts->items, arguments->attributes[0].integer};
    if (job.result->ndim > MAX_DIMS - 1 || !converter(job.result->dtype, job.result->dtype)) {
        return DECLINED;
    }
    if (arguments->dry_run) return DONE;
    int64_t per_task = TASK_BYTES * parts->count / (job.result->numel * job.result->itemsize);
    return parallel_for(parts->count, per_task ? per_task : parts->count, copy_parts, &job);
}
EXPORT(cat)
