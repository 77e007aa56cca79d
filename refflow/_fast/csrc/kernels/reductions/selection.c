// The index of the largest or smallest element of a line, of those so far, or of a given rank.
// Data: the int64 indices, the input, and for the last the ranks.
#include "kernels/common/lanes.h"
#include "lines.h"
#include "order_keys.h"

enum { BLOCK = 256, FEW = 8 };

// Returns the index of the first extreme of a short line, or -1 if it has a NaN.
INLINE int64_t find_in_short_line(const float *xs, int64_t count, bool largest) {
#define load_at(i) \
    (sign * (count < LANES ? load_padded(xs, count, xs[0]) : load(xs + smaller(i, last))))
    float sign = largest ? 1 : -1;
    int64_t last = larger(count - LANES, 0);  // The last vector overlaps the one before it.
    Vector best = load_at(0), places = splat(BLOCK);
    IntVector is_nan = best != best;
    for (int64_t i = LANES; i < count; i += LANES) {
        Vector next = load_at(i);
        is_nan |= next != next, best = vector_at_least(best, next);
    }
    if (in_any_lane(is_nan)) return -1;
    best = splat(largest_lane(best));
    for (int64_t i = 0; i < count; i += LANES) {
        Vector own = __builtin_convertvector(LANE_NUMBERS, Vector) + (float)smaller(i, last);
        places = vector_at_most(places, vector_pick(load_at(i) == best, own, splat(BLOCK)));
    }
    return -largest_lane(-places);
#undef load_at
}

// `NAN_KEY` is the key of NaN, or 0 for integers.
#define EXTREME_KERNEL(T, Key, LARGEST_KEY, NAN_KEY)                                            \
    /* The higher the better. NaN wins both ways. */                                            \
    INLINE Key rank_of_##T(T x, Key flip) {                                                     \
        Key key = key_of_##T(x);                                                                \
        return NAN_KEY && key == NAN_KEY ? key : key ^ flip;                                    \
    }                                                                                           \
                                                                                                \
    /* Finds the first block that holds the best, and then looks into that one. */              \
    INLINE void find_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {         \
        const T *xs = (const T *)data[1] + line.start;                                          \
        if (line.length < FEW) {                                                                \
            Key flip = plan->descending ? 0 : -1, best = rank_of_##T(xs[0], flip);              \
            int64 found = 0;                                                                    \
            for (int64_t i = 1; i < line.length; i++) {                                         \
                Key rank = rank_of_##T(xs[i], flip);                                            \
                found += (i - found) & -(int64)(rank > best), best = rank > best ? rank : best; \
            }                                                                                   \
            ((int64 *)data[0])[line.number] = found;                                            \
            return;                                                                             \
        }                                                                                       \
        if (_Generic(*xs, float: true, default: false) && line.length <= BLOCK) {               \
            int64_t at = find_in_short_line((void *)xs, line.length, plan->descending);         \
            if ((((int64 *)data[0])[line.number] = at) >= 0) return;                            \
        }                                                                                       \
        Key flip = plan->descending ? 0 : -1, best = rank_of_##T(xs[0], flip);                  \
        int64_t found = 0;                                                                      \
        for (int64_t start = 0; start < line.length; start += BLOCK) {                          \
            Key top = best;                                                                     \
            for (int64_t i = start; i < smaller(start + BLOCK, line.length); i++) {             \
                Key rank = rank_of_##T(xs[i], flip);                                            \
                top = rank > top ? rank : top;                                                  \
            }                                                                                   \
            if (top > best) best = top, found = start;                                          \
        }                                                                                       \
        int32 count = smaller(BLOCK, line.length - found), first = count - 1;                   \
        for (int32 i = 0; i < count; i++) {                                                     \
            int32 place = i | (rank_of_##T(xs[found + i], flip) == best ? 0 : BLOCK);           \
            first = place < first ? place : first;                                              \
        }                                                                                       \
        ((int64 *)data[0])[line.number] = found + first;                                        \
    }                                                                                           \
                                                                                                \
    INLINE void find_across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) {      \
        const T *xs = (const T *)data[1] + bundle.start;                                        \
        Key flip = plan->descending ? 0 : -1, best[BUNDLE];                                     \
        int64 found[BUNDLE];                                                                    \
        for (int64_t i = 0; i < bundle.width; i++) best[i] = ~LARGEST_KEY, found[i] = 0;        \
        FOR_ROWS(bundle) for (int64_t i = 0; i < bundle.width; i++) {                           \
            Key rank = rank_of_##T(xs[at + i], flip);                                           \
            found[i] += (row - found[i]) & -(int64)(rank > best[i]);                            \
            best[i] = rank > best[i] ? rank : best[i];                                          \
        }                                                                                       \
        memcpy((int64 *)data[0] + bundle.number, found, bundle.width * sizeof *found);          \
    }                                                                                           \
    LINES(find_extreme_##T, 2, find_along_##T, find_across_##T)

EXTREME_KERNEL(uint8, int32, INT32_MAX, 0)
EXTREME_KERNEL(int8, int32, INT32_MAX, 0)
EXTREME_KERNEL(int16, int32, INT32_MAX, 0)
EXTREME_KERNEL(int32, int32, INT32_MAX, 0)
EXTREME_KERNEL(int64, int64, INT64_MAX, 0)
EXTREME_KERNEL(bfloat16, int32, INT32_MAX, INT32_MAX)
EXTREME_KERNEL(float32, int32, INT32_MAX, INT32_MAX)
EXTREME_KERNEL(float64, int64, INT64_MAX, INT64_MAX)

// The last of equal elements wins.
#define RUNNING_KERNEL(T, Key, LARGEST_KEY)                                                  \
    INLINE void track_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {     \
        const T *xs = (const T *)data[1] + line.start;                                       \
        int64 *indices = (int64 *)data[0] + line.start, found = 0;                           \
        Key flip = plan->descending ? 0 : -1, best = ~LARGEST_KEY, ranks[BLOCK];             \
        for (int64_t first = 0; first < line.length; first += BLOCK) {                       \
            int64_t count = smaller(BLOCK, line.length - first);                             \
            for (int64_t i = 0; i < count; i++) ranks[i] = rank_of_##T(xs[first + i], flip); \
            for (int64_t i = 0; i < count; i++) {                                            \
                found += (first + i - found) & -(int64)(ranks[i] >= best);                   \
                best = ranks[i] > best ? ranks[i] : best;                                    \
                indices[first + i] = found;                                                  \
            }                                                                                \
        }                                                                                    \
    }                                                                                        \
                                                                                             \
    INLINE void track_across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) {  \
        const T *xs = (const T *)data[1] + bundle.start;                                     \
        int64 *indices = (int64 *)data[0] + bundle.start, found[BUNDLE];                     \
        Key flip = plan->descending ? 0 : -1, best[BUNDLE];                                  \
        for (int64_t i = 0; i < bundle.width; i++) best[i] = ~LARGEST_KEY, found[i] = 0;     \
        FOR_ROWS(bundle) _Pragma("GCC ivdep") for (int64_t i = 0; i < bundle.width; i++) {   \
            Key rank = rank_of_##T(xs[at + i], flip);                                        \
            indices[at + i] = found[i] += (row - found[i]) & -(int64)(rank >= best[i]);      \
            best[i] = rank > best[i] ? rank : best[i];                                       \
        }                                                                                    \
    }                                                                                        \
    LINES(argcummax_##T, 4, track_along_##T, track_across_##T)

// Quickselect. Each round counts the keys on either side of a pivot, and keeps the side that has
// the rank. No branch depends on a key. It leaves in `rank` how many equal keys come before the one
// found.
#define SELECT(Key)                                                                              \
    static Key select_##Key(Key *kept, const Key *keys, int64_t count, int64_t *rank) {          \
        for (uint64_t random = 1;; keys = kept) {                                                \
            Key three[3];                                                                        \
            for (int i = 0; i < 3; i++) {                                                        \
                random = random * 6364136223846793005u + 1442695040888963407u;                   \
                three[i] = keys[(unsigned __int128)random * count >> 64];                        \
            }                                                                                    \
            Key low = smaller(three[0], three[1]), high = larger(three[0], three[1]);            \
            Key pivot = larger(low, smaller(high, three[2]));                                    \
            int64_t below = 0, above = 0, next = 0;                                              \
            for (int64_t i = 0; i < count; i++) below += keys[i]<pivot, above += keys[i]> pivot; \
            if (below <= *rank && *rank < count - above) return *rank -= below, pivot;           \
            Key flip = *rank < below ? 0 : -1;                                                   \
            if (flip) *rank -= count - above;                                                    \
            for (int64_t i = 0; i < count; i++) {                                                \
                Key key = keys[i];                                                               \
                kept[next] = key, next += (key ^ flip) < (pivot ^ flip);                         \
            }                                                                                    \
            count = next;                                                                        \
        }                                                                                        \
    }

SELECT(int32)
SELECT(int64)

#define RANK_KERNEL(T, Key)                                                                      \
    static Status select_lines_##T(const void *context, Range lines) {                           \
        const Call *call = context;                                                              \
        const LinesPlan *plan = call->plan;                                                      \
        int64_t count = plan->length, inner = plan->inner;                                       \
        Key *keys = scratch(SCRATCH_KERNEL, 2 * count * sizeof(Key));                            \
        if (!keys) return OUT_OF_MEMORY;                                                         \
        for (int64_t line = lines.begin; line < lines.end; line++) {                             \
            int64_t first = line % inner, above = line - first;                                  \
            const T *xs = (const T *)call->data[1] + above * count + first;                      \
            for (int64_t i = 0; i < count; i++) keys[i] = key_of_##T(xs[i * inner]);             \
            for (int64_t at = above * plan->kept + first, n = 0; n < plan->kept;                 \
                 n++, at += inner) {                                                             \
                int64_t rank = ((const int64 *)call->data[2])[at], index = 0;                    \
                if (rank < 0 || rank >= count) return DECLINED;                                  \
                Key key = select_##Key(keys + count, keys, count, &rank);                        \
                while ((rank -= keys[index] == key) >= 0) index++;                               \
                ((int64 *)call->data[0])[at] = index;                                            \
            }                                                                                    \
        }                                                                                        \
        return DONE;                                                                             \
    }                                                                                            \
                                                                                                 \
    static Status index_of_rank_##T(const void *untyped, char *const *data) {                    \
        const LinesPlan *plan = untyped;                                                         \
        if (plan->kept > FEW_RANKS) return DECLINED;                                             \
        return parallel_for(plan->outer * plan->inner, grain_for(8 * plan->length * plan->kept), \
                            select_lines_##T, &(Call){plan, data});                              \
    }                                                                                            \
    EXPORT(index_of_rank_##T)

enum { FEW_RANKS = 6 };  // For more, it is faster to sort.

#define KERNELS(T, Key, LARGEST_KEY) RUNNING_KERNEL(T, Key, LARGEST_KEY) RANK_KERNEL(T, Key)

KERNELS(int32, int32, INT32_MAX)
KERNELS(int64, int64, INT64_MAX)
KERNELS(float32, int32, INT32_MAX)
KERNELS(float64, int64, INT64_MAX)
