// The entry points that read and write by index. They plan the walks that index_loops.c runs.
//
// All indices are checked first. If one is out of range the call is declined with nothing written,
// and the reference raises. Several indices are then folded into one, which counts the elements of
// memory from the first of the indexed array.
#include "index_loops.h"
#include "kernels/common/staging.h"
#include "kernels/pointwise/pointwise.h"

enum {
    SHORTEST_PART = 64,  // The shortest part of a row that is given to a thread.
    ENOUGH_TO_SHARE = 16,
};

// Threads share the outermost long loop. A loop whose writes may collide is never shared.
static bool plan_walk(IndexWalk *plan, Loops *loops, bool may_collide) {
    int real = loops->count;
    if (real >= MAX_DIMS) return false;
    do loops->items[loops->count++] = (Loop){1};
    while (loops->count < 2);
    start_walk(&plan->walk), extend_walk(&plan->walk, loops->items, loops->count);

    plan->shared = loops->count - 1;
    for (int64_t at = 0, longest = 0; at < real; at++) {
        int64_t size = smaller(loops->items[at].size, ENOUGH_TO_SHARE);
        if (size >= longest && (!may_collide || loops->items[at].strides[INDEXED])) {
            plan->shared = at, longest = size;
        }
    }
    int64_t others = plan->walk.count / loops->items[plan->shared].size;
    plan->grain = larger(grain_for(others), plan->shared ? 1 : SHORTEST_PART);
    return true;
}

static Status check(const Array *index, int64_t size, bool wraps) {
    Loops loops;
    loops_over(&loops, index, ALL_DIMS, (const Array *[]){NULL, index}, 2);
    for (int at = 0; at < loops.count; at++) {  // An index that is repeated is checked once.
        if (!loops.items[at].strides[INDICES]) loops.items[at].size = 1;
    }
    coalesce(&loops, INDICES);
    IndexWalk plan;
    plan.loop = index_loop(CHECK, INT64), plan.size = size, plan.lowest = wraps ? -size : 0;
    if (!plan_walk(&plan, &loops, false)) return DECLINED;
    return walk_by_index(&plan, index->data, index->data, index->data);
}

// What a call asks for. `indices` address consecutive dims from `first` on.
typedef struct {
    Action action;
    const ArrayList *indices;
    int first;
    bool wraps;
    bool is_along;  // One index for each element, as `gather` has, and not one for each slice.
} Request;

static Status check_all(const Arguments *arguments, const Request *request, const Array *x) {
    Status status = DONE;
    for (int i = 0; i < request->indices->count && status == DONE; i++) {
        const Array *index = &request->indices->items[i];
        if (index->dtype != INT64 || x->ndim + index->ndim > MAX_RANK - 2) return DECLINED;
        if (!arguments->dry_run)
            status = check(index, x->shape[request->first + i], request->wraps);
    }
    return request->indices->count ? status : DECLINED;
}

// Describes a contiguous array of the shape to which the indices broadcast.
static void describe_folded(Array *folded, const ArrayList *indices) {
    folded->ndim = 0;
    for (int i = 0; i < indices->count; i++) {
        folded->ndim = larger(folded->ndim, indices->items[i].ndim);
    }
    for (int back = 1; back <= folded->ndim; back++) {
        int64_t size = 1;
        for (const Array *index = indices->items; index < indices->items + indices->count;
             index++) {
            if (back <= index->ndim) size = larger(size, index->shape[index->ndim - back]);
        }
        folded->shape[folded->ndim - back] = size;
    }
    make_dense(folded, INT64, row_major(folded->ndim));
}

static Status fold(const Array *folded, const Request *request, const Array *x) {
    int64_t zero = 0;
    Status status = DONE;
    for (int i = 0; i < request->indices->count && status == DONE; i++) {
        const Array *index = &request->indices->items[i];
        Loops loops;
        loops_over(&loops, folded, ALL_DIMS, (const Array *[]){folded, index, i ? folded : NULL},
                   3);
        coalesce(&loops, INDEXED);
        IndexWalk plan;
        plan.loop = index_loop(FOLD, INT64);
        plan.size = x->shape[request->first + i], plan.stride = x->strides[request->first + i];
        if (!plan_walk(&plan, &loops, false)) return DECLINED;
        status = walk_by_index(&plan, folded->data, index->data, i ? folded->data : (char *)&zero);
    }
    return status;
}

// Builds the loops over the indexed elements, innermost first. `index` stands for all indices.
// Returns false unless the values broadcast to those elements.
static bool loops_over_places(Loops *loops, const Request *request, const Array *x,
                              const Array *index, const Array *values) {
    int first = request->first;
    int after = request->is_along ? 0 : x->ndim - first - request->indices->count;
    int before = request->is_along ? 0 : first, ndim = before + index->ndim + after;
    loops->count = 0;
    for (int dim = ndim - 1; dim >= 0; dim--) {
        Loop loop = {.strides[VALUES] = broadcast_stride(values, dim, ndim)};
        if (before <= dim && dim < ndim - after) {
            loop.size = index->shape[dim - before];
            loop.strides[INDICES] = index->strides[dim - before] * index->itemsize;
            if (request->is_along && dim != first)
                loop.strides[INDEXED] = x->strides[dim] * x->itemsize;
        } else {
            int own = dim < before ? dim : dim - ndim + x->ndim;
            loop.size = x->shape[own], loop.strides[INDEXED] = x->strides[own] * x->itemsize;
        }
        if (loop.strides[VALUES] && values->shape[dim - ndim + values->ndim] != loop.size)
            return false;
        if (loop.size > 1) loops->items[loops->count++] = loop;
    }
    return values->ndim <= ndim;
}

// Along an expanded dim of the values, the indexed array is the one whose memory matters.
INLINE int64_t spacing_of(const Loop *loop) {
    return loop->strides[VALUES] ?: loop->strides[INDEXED] ?: INT64_MAX;
}

// Sorts the loops by their spacing in memory, but keeps the order of writes that may collide.
static void sort_loops(Loops *sorted, const Loops *given, bool may_collide) {
    for (int count = 0; count < given->count; count++) {
        int place = count;
        for (; place && spacing_of(&sorted->items[place - 1]) > spacing_of(&given->items[count]);
             place--) {
            sorted->items[place] = sorted->items[place - 1];
        }
        sorted->items[place] = given->items[count];
    }
    sorted->count = given->count;
    for (int at = 0, next = 0; may_collide && at < sorted->count; at++) {
        if (sorted->items[at].strides[INDEXED]) continue;
        while (given->items[next].strides[INDEXED]) next++;
        sorted->items[at] = given->items[next++];
    }
}

// Returns the type to work in, which for a move is an integer of the same size if there is one.
static DType item_for(Action action, DType dtype) {
    int64_t bytes = itemsize_of(dtype);
    if ((action != TAKE && action != PUT) || bytes > 8) return dtype;
    return bytes == 1 ? INT8 : bytes == 2 ? INT16 : bytes == 4 ? INT32 : INT64;
}

static bool plan_move(IndexWalk *plan, const Request *request, const Array *x, const Array *index,
                      const Array *values) {
    bool may_collide = request->action != TAKE;
    Loops given, loops;
    if (!loops_over_places(&given, request, x, index, values)) return false;
    sort_loops(&loops, &given, may_collide);
    merge_loops(&loops);

    plan->loop = index_loop(request->action, item_for(request->action, x->dtype));
    plan->size = x->shape[request->first], plan->stride = x->strides[request->first] * x->itemsize;
    if (request->indices->count > 1) {
        plan->size = 1, plan->stride = x->itemsize;
        for (int dim = 0; dim < x->ndim; dim++) plan->size += (x->shape[dim] - 1) * x->strides[dim];
    }
    return plan->loop && plan_walk(plan, &loops, may_collide);
}

// Moves elements between `x` and `values`. Unless it is NULL, `start` is first copied to `x`.
static Status move(const Request *request, const Array *x, const Array *values, const Array *start,
                   bool dry_run) {
    Array folded;
    const Array *index = request->indices->items;
    if (request->indices->count > 1) describe_folded(&folded, request->indices), index = &folded;
    IndexWalk plan;
    if (!plan_move(&plan, request, x, index, values)) return DECLINED;
    if (dry_run) return start ? copy_array(x, start, true) : DONE;

    folded.data = NULL;
    Status status = DONE;
    if (index == &folded) {
        folded.data = take_block(folded.numel * folded.itemsize);
        status = folded.data ? fold(&folded, request, x) : OUT_OF_MEMORY;
    }
    if (status == DONE && start) status = copy_array(x, start, false);
    if (status == DONE) status = walk_by_index(&plan, x->data, index->data, values->data);
    return_block(folded.data);
    return status;
}

static bool overlaps_itself(const Array *array) {
    if (is_contiguous(array)) return false;
    Loops loops;
    loops_over(&loops, array, ALL_DIMS, &array, 1);
    coalesce(&loops, 0);
    return may_overlap(&loops);
}

static bool is_same_memory(const Array *a, const Array *b) {
    bool is_same = a->data == b->data && a->dtype == b->dtype;
    for (int dim = 0; dim < a->ndim && is_same; dim++) {
        is_same = a->shape[dim] == 1 || a->strides[dim] == b->strides[dim];
    }
    return is_same;
}

// Tensors: result, x, the indices. Attributes: dim, or first and wraps.
INLINE Request request_of(const Arguments *arguments, Action action) {
    bool is_along = arguments->attribute_count == 1;
    return (Request){action, &arguments->tensors[2], arguments->attributes[0].integer,
                     !is_along && arguments->attributes[1].integer, is_along};
}

static Status index_read(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    Request request = request_of(arguments, TAKE);
    if (result->dtype != x->dtype || overlaps_itself(result)) return DECLINED;
    Status status = check_all(arguments, &request, x);
    return status != DONE ? status : move(&request, x, result, NULL, arguments->dry_run);
}
EXPORT(index_read)

typedef struct {
    Request request;
    const Array *result, *x, *values;  // As they are staged.
} Writing;

static Status write_staged(const void *untyped, char *const *data) {
    const Writing *job = untyped;
    const Array *start = is_same_memory(job->result, job->x) ? NULL : job->x;
    return move(&job->request, job->result, job->values, start, false);
}

// The last tensor has the values. The result is `x` with some elements changed, and may be `x`.
static Status write_by_index(const Arguments *arguments, Action action) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1),
                *values = tensor(arguments, 3);
    if (result->dtype != x->dtype || values->dtype != x->dtype || overlaps_itself(result)) {
        return DECLINED;
    }
    Array shaped;
    if (result->ndim != x->ndim) {  // A result may be 0-d where the operand has one dim.
        if (x->numel > 1) return DECLINED;
        assign(&shaped, x), shaped.data = result->data, result = &shaped;
    }
    Writing job = {request_of(arguments, action), .x = x};
    Status status = check_all(arguments, &job.request, x);
    if (status != DONE) return status;

    DType computed = action == PUT ? x->dtype : accumulator(x->dtype);  // To round only once.
    Staging staging;
    start_staging(&staging, arguments);
    job.result = stage(&staging, result, WRITTEN, computed, NULL);
    job.values = stage(&staging, values, READ, computed, NULL);
    if (arguments->dry_run && move(&job.request, job.result, job.values, x, true) != DONE) {
        return DECLINED;
    }
    return run_staged(&staging, write_staged, &job);
}

#define ENTRY(name, action)                                                                      \
    static Status name(const Arguments *arguments) { return write_by_index(arguments, action); } \
    EXPORT(name)

ENTRY(index_write, PUT)
ENTRY(index_accumulate, PUT_ADD)
ENTRY(scatter_max, PUT_MAX)
ENTRY(scatter_min, PUT_MIN)
