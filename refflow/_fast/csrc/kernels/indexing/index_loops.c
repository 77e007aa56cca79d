// Reading and writing the elements that indices name, in any dtype and layout.
//
// A walk steps through three arrays: the indexed one, the indices, and the values that are read out
// or written in. Where the index stands still in the innermost loop, whole slices move at once.
// Threads share one dim of the walk. For writes it is a dim that is not indexed, so that all writes
// to one place come from one thread, in order.
#include "index_loops.h"

#include "kernels/common/dtypes.h"

enum { SHORTEST_RAMP = 8, AHEAD = 4, PREFETCHED_BYTES = 256 };

static Status walk_part(const void *context, Range part) {
    const Call *call = context;
    const IndexWalk *plan = call->plan;
    Walk walk = plan->walk;
    walk.count = walk.count / walk.sizes[plan->shared] * length(part);
    walk.sizes[plan->shared] = length(part);
    Walk outer = walk;
    outer.sizes[0] = outer.sizes[1] = 1;

    Cursor cursor;
    seek(&cursor, &outer, 0);
    for (int64_t left = walk.count; left > 0; left -= walk.sizes[0] * walk.sizes[1]) {
        char *at[3];
        for (int array = 0; array < 3; array++) {
            int64_t start = part.begin * walk.strides[plan->shared][array];
            at[array] = call->data[array] + start + cursor.offset[array];
        }
        Status status = plan->loop(plan, &walk, at);
        if (status != DONE) return status;
        advance(&cursor, &outer);
    }
    return DONE;
}

Status walk_by_index(const IndexWalk *plan, char *indexed, char *indices, char *values) {
    int64_t size = plan->walk.sizes[plan->shared], threads = get_num_threads();
    int64_t parts = threads > 1 && plan->shared > 0 ? 4 * threads : threads;
    int64_t grain = larger(plan->grain, divide_up(size, parts));
    return parallel_for(size, grain, walk_part,
                        &(Call){plan, (char *[]){indexed, indices, values}});
}

INLINE int64_t index_at(const char *indices, int64_t offset) {
    return *(const int64_t *)(indices + offset);
}

INLINE int64_t wrapped(int64_t index, int64_t size) { return index + (index < 0 ? size : 0); }

INLINE bool any_outside(const char *indices, int64_t step, int64_t count, int64_t lowest,
                        int64_t size) {
    int64_t outside = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t index = index_at(indices, i * step);
        outside |= (index - lowest) | (size - 1 - index);  // Negative, even if one overflows.
    }
    return outside < 0;
}

static Status check_indices(const IndexWalk *plan, const Walk *walk, char *const *at) {
    int64_t step = walk->strides[0][INDICES], count = walk->sizes[0];
    for (int64_t row = 0; row < walk->sizes[1]; row++) {
        const char *indices = at[INDICES] + row * walk->strides[1][INDICES];
        if (step == 8 ? any_outside(indices, 8, count, plan->lowest, plan->size)
                      : any_outside(indices, step, count, plan->lowest, plan->size)) {
            return DECLINED;
        }
    }
    return DONE;
}

static Status fold_indices(const IndexWalk *plan, const Walk *walk, char *const *at) {
    const int64_t *across = walk->strides[0], *down = walk->strides[1];
    int64_t size = plan->size, stride = plan->stride, count = walk->sizes[0];
    int64_t to_step = across[INDEXED], index_step = across[INDICES], from_step = across[VALUES];
    for (int64_t row = 0; row < walk->sizes[1]; row++) {
        char *to = at[INDEXED] + row * down[INDEXED];
        const char *indices = at[INDICES] + row * down[INDICES];
        const char *from = at[VALUES] + row * down[VALUES];
        for (int64_t i = 0; i < count; i++) {
            int64_t place = wrapped(index_at(indices, i * index_step), size) * stride;
            *(int64_t *)(to + i * to_step) = index_at(from, i * from_step) + place;
        }
    }
    return DONE;
}

// The processor cannot predict where the next slice starts, but prefetches the rest by itself.
INLINE void prefetch(const char *slice, int64_t bytes) {
    for (int64_t at = 0; at < smaller(bytes, PREFETCHED_BYTES); at += CACHE_LINE)
        __builtin_prefetch(slice + at);
}

// Returns the longest run of consecutive indices, such as padding has, or an empty range if it is
// short.
static Range longest_ramp(const char *indices, int64_t step, int64_t count, int64_t size) {
    Range longest = {0, 0};
    for (int64_t begin = 0, end; begin < count; begin = end) {
        int64_t first = index_at(indices, begin * step);
        for (end = begin + 1; end < count && index_at(indices, end * step) == first + end - begin;)
            end++;
        bool is_inside = 0 <= first && first <= size - (end - begin);
        if (is_inside && end - begin > length(longest)) longest = (Range){begin, end};
    }
    return length(longest) >= SHORTEST_RAMP ? longest : (Range){0, 0};
}

// `action` is a statement on the element `x` of the indexed array and its `value`. The indices have
// been checked, but another thread of the program could have changed them since, so one out of
// range is skipped.
#define INDEX_LOOP(name, T, action)                                                                \
    INLINE void name##_slice(T *x, T *value, int64_t count) {                                      \
        _Pragma("GCC ivdep")                                                                       \
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++, x++, value++) action;      \
    }                                                                                              \
    INLINE void name##_fill(T *x, T only, int64_t count) {                                         \
        for (T *value = &only, *end = x + count; x < end; x++) action;                             \
    }                                                                                              \
    INLINE void name##_each(char *xs, const char *indices, char *values, Range range,              \
                            uint64_t size, int64_t stride, int64_t x_step, int64_t index_step,     \
                            int64_t value_step) {                                                  \
        for (int64_t i = range.begin; i < range.end; i++) {                                        \
            uint64_t index = index_at(indices, i * index_step);                                    \
            if (__builtin_expect(index >= size, 0) && (index += size) >= size) continue;           \
            T *x = (T *)(xs + i * x_step + index * stride),                                        \
              *value = (T *)(values + i * value_step);                                             \
            action;                                                                                \
        }                                                                                          \
    }                                                                                              \
    static Status name(const IndexWalk *plan, const Walk *walk, char *const *at) {                 \
        const int64_t *across = walk->strides[0], *down = walk->strides[1], item = sizeof(T);      \
        int64_t size = plan->size, stride = plan->stride, count = walk->sizes[0];                  \
        bool is_slice = !across[INDICES] && across[INDEXED] == item && across[VALUES] == item;     \
        bool is_fill = !across[INDICES] && across[INDEXED] == item && !across[VALUES];             \
        bool is_row =                                                                              \
            across[INDICES] == 8 && !across[INDEXED] && stride == item && across[VALUES] == item;  \
        bool repeats = is_row && !down[INDICES] && walk->sizes[1] >= SHORTEST_RAMP;                \
        Range ramp = repeats ? longest_ramp(at[INDICES], 8, count, size) : (Range){0, 0};          \
        for (int64_t row = 0; row < walk->sizes[1]; row++) {                                       \
            char *xs = at[INDEXED] + row * down[INDEXED],                                          \
                 *values = at[VALUES] + row * down[VALUES];                                        \
            const char *indices = at[INDICES] + row * down[INDICES];                               \
            if (is_slice) {                                                                        \
                if (down[INDICES] && row + AHEAD < walk->sizes[1]) {                               \
                    int64_t later = wrapped(index_at(indices, AHEAD * down[INDICES]), size);       \
                    prefetch(xs + later * stride, count * item);                                   \
                }                                                                                  \
                uint64_t index = wrapped(index_at(indices, 0), size);                              \
                if (index < (uint64_t)size)                                                        \
                    name##_slice((T *)(xs + index * stride), (T *)values, count);                  \
            } else if (is_fill) {                                                                  \
                uint64_t index = wrapped(index_at(indices, 0), size);                              \
                if (index < (uint64_t)size)                                                        \
                    name##_fill((T *)(xs + index * stride), *(T *)values, count);                  \
            } else if (is_row) {                                                                   \
                name##_each(xs, indices, values, (Range){0, ramp.begin}, size, item, 0, 8, item);  \
                int64_t first = index_at(indices, ramp.begin * 8);                                 \
                if (0 <= first && first <= size - length(ramp)) {                                  \
                    name##_slice((T *)xs + first, (T *)values + ramp.begin, length(ramp));         \
                }                                                                                  \
                name##_each(xs, indices, values, (Range){ramp.end, count}, size, item, 0, 8,       \
                            item);                                                                 \
            } else {                                                                               \
                name##_each(xs, indices, values, (Range){0, count}, size, stride, across[INDEXED], \
                            across[INDICES], across[VALUES]);                                      \
            }                                                                                      \
        }                                                                                          \
        return DONE;                                                                               \
    }

// Any dtype of up to 8 bytes is moved as integers of its size.
#define MOVES(T)                         \
    INDEX_LOOP(take_##T, T, *value = *x) \
    INDEX_LOOP(put_##T, T, *x = *value)

MOVES(int8)
MOVES(int16)
MOVES(int32)
MOVES(int64)
MOVES(complex128)

#define SUMS(T) INDEX_LOOP(put_add_##T, T, *x += *value)

INDEX_LOOP(put_add_boolean, boolean, *x = *x || *value)
SUMS(uint8)
SUMS(int8)
SUMS(int16)
SUMS(int32)
SUMS(int64)
SUMS(float32)
SUMS(float64)
SUMS(complex64)
SUMS(complex128)

// Both propagate NaN.
#define EXTREMES(T)                                                                \
    INDEX_LOOP(put_max_##T, T, *x = *value > *x || *value != *value ? *value : *x) \
    INDEX_LOOP(put_min_##T, T, *x = *value < *x || *value != *value ? *value : *x)

EXTREMES(uint8)
EXTREMES(int32)
EXTREMES(int64)
EXTREMES(float32)
EXTREMES(float64)

IndexLoop index_loop(Action action, DType dtype) {
#define INTEGERS(name) \
    [INT8] = name##_int8, [INT16] = name##_int16, [INT32] = name##_int32, [INT64] = name##_int64
#define WIDE(name)                                                              \
    [INT32] = name##_int32, [INT64] = name##_int64, [FLOAT32] = name##_float32, \
    [FLOAT64] = name##_float64
    static const IndexLoop loops[ACTION_COUNT][DTYPE_COUNT] = {
        [CHECK] = {[INT64] = check_indices},
        [FOLD] = {[INT64] = fold_indices},
        [TAKE] = {INTEGERS(take), [COMPLEX128] = take_complex128},
        [PUT] = {INTEGERS(put), [COMPLEX128] = put_complex128},
        [PUT_ADD] = {[BOOL] = put_add_boolean,
                     [UINT8] = put_add_uint8,
                     [INT8] = put_add_int8,
                     [INT16] = put_add_int16,
                     [COMPLEX64] = put_add_complex64,
                     [COMPLEX128] = put_add_complex128,
                     WIDE(put_add)},
        [PUT_MAX] = {[UINT8] = put_max_uint8, WIDE(put_max)},
        [PUT_MIN] = {[UINT8] = put_min_uint8, WIDE(put_min)},
    };
    return loops[action][dtype];
}
