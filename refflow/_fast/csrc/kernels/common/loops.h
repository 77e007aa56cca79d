// Arrays as nested loops, and the steps that turn those into a `Walk`.
#pragma once

#include "runtime/arguments.h"
#include "walk.h"

// Less work than this is not worth handing to another thread.
enum { TASK_ELEMENTS = 1 << 15 };

// One dim of several arrays.
typedef struct {
    int64_t size;
    int64_t strides[MAX_OPERANDS];  // In bytes.
} Loop;

typedef struct {
    int count;
    Loop items[MAX_RANK];
} Loops;

// The stride in bytes with which an array reads along a dim of a shape that it broadcasts to.
INLINE int64_t broadcast_stride(const Array *array, int dim, int ndim) {
    int own = dim - ndim + array->ndim;
    return own < 0 || array->shape[own] == 1 ? 0 : array->strides[own] * array->itemsize;
}

// The loop over one dim of `whole`, to whose shape the arrays broadcast. They may be NULL.
INLINE Loop loop_over(const Array *whole, int dim, const Array *const *arrays, int count) {
    Loop loop = {whole->shape[dim]};
    for (int i = 0; i < count; i++) {
        if (arrays[i]) loop.strides[i] = broadcast_stride(arrays[i], dim, whole->ndim);
    }
    return loop;
}

// The loops over a set of the dims of `whole`, outermost first. Those of size 1 are left out.
INLINE void loops_over(Loops *loops, const Array *whole, uint32_t dims, const Array *const *arrays,
                       int count) {
    loops->count = 0;
    for (int dim = 0; dim < whole->ndim; dim++) {
        if (dims >> dim & 1 && whole->shape[dim] != 1) {
            loops->items[loops->count++] = loop_over(whole, dim, arrays, count);
        }
    }
}

#define ALL_DIMS UINT32_MAX

// Returns whether a step of `outer` lands where `inner` would have gone next, in every array.
INLINE bool continues(const Loop *inner, const Loop *outer) {
    for (int i = 0; i < MAX_OPERANDS; i++) {
        if (outer->strides[i] != inner->size * inner->strides[i]) return false;
    }
    return true;
}

// Merges neighbouring loops, innermost first, wherever one continues the other.
INLINE void merge_loops(Loops *loops) {
    int merged = 0;
    for (int i = 0; i < loops->count; i++) {
        if (merged && continues(&loops->items[merged - 1], &loops->items[i])) {
            loops->items[merged - 1].size *= loops->items[i].size;
        } else if (loops->items[i].size != 1) {
            loops->items[merged++] = loops->items[i];
        }
    }
    loops->count = merged;
}

// Sorts the loops innermost first by the strides of array `leader`, and merges them where possible.
INLINE void coalesce(Loops *loops, int leader) {
    for (int sorted = 1; sorted < loops->count; sorted++) {
        Loop loop = loops->items[sorted];
        int place = sorted;
        for (; place && loops->items[place - 1].strides[leader] > loop.strides[leader]; place--) {
            loops->items[place] = loops->items[place - 1];
        }
        loops->items[place] = loop;
    }
    merge_loops(loops);
}

// Returns whether two elements of array 0 may share memory. The loops must be in its memory order.
INLINE bool may_overlap(const Loops *loops) {
    int64_t reach = 0;
    for (const Loop *loop = loops->items; loop < loops->items + loops->count; loop++) {
        if (loop->strides[0] <= reach) return true;
        reach += (loop->size - 1) * loop->strides[0];
    }
    return false;
}

// Removes a loop and returns it. If none is left, returns one that runs once.
INLINE Loop take_loop(Loops *loops, int index) {
    if (!loops->count) return (Loop){1};
    Loop taken = loops->items[index];
    loops->count--;
    for (int i = index; i < loops->count; i++) loops->items[i] = loops->items[i + 1];
    return taken;
}

// The loop that takes `tile` elements at a step.
INLINE Loop over_tiles(Loop loop, int64_t tile) {
    loop.size = tile >= loop.size ? 1 : divide_up(loop.size, tile);
    for (int i = 0; i < MAX_OPERANDS; i++) loop.strides[i] *= tile;
    return loop;
}

INLINE void start_walk(Walk *walk) { walk->ndim = 0, walk->count = 1; }

// Adds loops outside those that a walk has. Returns false if it has no room for them.
INLINE bool extend_walk(Walk *walk, const Loop *loops, int count) {
    if (walk->ndim + count > MAX_DIMS) return false;
    for (const Loop *loop = loops; loop < loops + count; loop++, walk->ndim++) {
        walk->count *= walk->sizes[walk->ndim] = loop->size;
        memcpy(walk->strides[walk->ndim], loop->strides, sizeof loop->strides);
    }
    return true;
}

// Each instruction set links its own copy.
#define converter JOIN(converter, ISA)
#define reader JOIN(reader, ISA)

// The converter between two dtypes, or NULL. convert.c has them.
Converter converter(DType from, DType to);

// The converter that reads an array's values as a dtype, conjugated if the array says so, or NULL.
Converter reader(const Array *from, DType to);
