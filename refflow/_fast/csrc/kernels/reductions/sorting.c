// argsort, its first few indices, argmax and argmin. Data: the int64 indices, the input.
//
// Every element becomes an integer key with the same order, in which NaN is the largest and both
// zeros are equal. Sorting is stable: by counting in a short line, else a byte at a time from the
// lowest. Where few indices are kept, only keys that beat the worst so far are sorted at all.
#include "kernels/common/dtypes.h"
#include "kernels/common/simd.h"
#include "lines.h"

INLINE int32 key_of_int32(int32 x) { return x; }
INLINE int64 key_of_int64(int64 x) { return x; }

INLINE int32 key_of_float32(float32 x) {
    int32 bits = float32_bits(x), size = bits & INT32_MAX, sign = bits >> 31;
    int32 is_nan = -(size > FLOAT32_INFINITY);
    return (((size ^ sign) - sign) & ~is_nan) | (INT32_MAX & is_nan);
}

INLINE int64 key_of_float64(float64 x) {
    int64 bits = float64_bits(x), size = bits & INT64_MAX;
    return x != x ? INT64_MAX : bits < 0 ? -size : size;
}

typedef struct {
    int64_t key, index;
} Item;

enum { FEW_ITEMS = 40, DIGITS = 256 };

static void sort_by_insertion(Item *items, int64_t count) {
    for (int64_t next = 1; next < count; next++) {
        Item item = items[next];
        int64_t at = next;
        for (; at > 0 && items[at - 1].key > item.key; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

// Sorts the items into one of the two arrays, and returns that one.
static Item *sort_items(Item *items, Item *spare, int64_t count) {
    if (count <= FEW_ITEMS) return sort_by_insertion(items, count), items;

    int64_t least = items[0].key;
    uint64_t used = 0;  // The bits in which keys differ from the least.
    for (int64_t i = 0; i < count; i++) least = smaller(least, items[i].key);
    for (int64_t i = 0; i < count; i++) used |= items[i].key - least;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(uint8)(used >> shift)) continue;
        int64_t places[DIGITS] = {0};
        for (int64_t i = 0; i < count; i++) places[(uint8)((items[i].key - least) >> shift)]++;
        for (int64_t digit = 0, before = 0; digit < DIGITS; digit++) {
            int64_t these = places[digit];
            places[digit] = before;
            before += these;
        }
        for (int64_t i = 0; i < count; i++) {
            spare[places[(uint8)((items[i].key - least) >> shift)]++] = items[i];
        }
        Item *sorted = spare;
        spare = items, items = sorted;
    }
    return items;
}

// Returns how many items are collected before they are sorted and cut down to those to keep.
INLINE int64_t room_for(const LinesPlan *plan) {
    int64_t kept = plan->kept;
    return smaller(plan->length, kept < FEW_ITEMS / 2 ? kept + 4 : 3 * kept);
}

enum { COST_OF_SORTING = 16, STRETCH = 32, BLOCK = 256, SHORT_LINE = 96 };

#define ORDER_KERNELS(T, Key, LARGEST_KEY)                                                      \
    /* Whether a key among the next STRETCH is below the limit. */                              \
    INLINE bool any_below_##T(const T *xs, Key flip, Key limit) {                               \
        Key found = 0;                                                                          \
        _Pragma("GCC unroll 1") for (int i = 0; i < STRETCH; i++) found |=                      \
            (key_of_##T(xs[i]) ^ flip) < limit;                                                 \
        return found;                                                                           \
    }                                                                                           \
                                                                                                \
    INLINE Item *sort_line_##T(const LinesPlan *plan, const T *xs, Item *items, Item *spare) {  \
        int64_t room = room_for(plan), stride = plan->inner, next = 0;                          \
        Key flip = plan->descending ? -1 : 0;                                                   \
        for (int64_t count = 0;; count = plan->kept) {                                          \
            bool takes_all = count == 0;                                                        \
            Key worst = takes_all ? 0 : items[count - 1].key;                                   \
            while (next < plan->length && count < room) {                                       \
                if (!takes_all && stride == 1 && next % STRETCH == 0 &&                         \
                    next + STRETCH <= plan->length && !any_below_##T(xs + next, flip, worst)) { \
                    next += STRETCH;                                                            \
                    continue;                                                                   \
                }                                                                               \
                Key key = key_of_##T(xs[next * stride]) ^ flip;                                 \
                items[count] = (Item){key, next++};                                             \
                count += takes_all | (key < worst);                                             \
            }                                                                                   \
            if (sort_items(items, spare, count) == spare) {                                     \
                Item *sorted = spare;                                                           \
                spare = items, items = sorted;                                                  \
            }                                                                                   \
            if (next == plan->length) return items;                                             \
        }                                                                                       \
    }                                                                                           \
                                                                                                \
    /* An element's place is the number of those that come before it. Nothing here branches. */ \
    INLINE void sort_short_line_##T(const LinesPlan *plan, const T *xs, int64 *indices) {       \
        enum { GROUP = sizeof(Vector) / sizeof(Key) };                                          \
        Key keys[SHORT_LINE], flip = plan->descending ? -1 : 0, count = plan->length;           \
        for (Key i = 0; i < count; i++) keys[i] = key_of_##T(xs[i * plan->inner]) ^ flip;       \
        for (Key i = count; i % GROUP; i++) keys[i] = 0;                                        \
        for (Key first = 0; first < count; first += GROUP) {                                    \
            typedef Key Group __attribute__((vector_size(sizeof(Vector)), aligned(4)));         \
            Group these = *(Group *)(keys + first), places = {0}, numbers;                      \
            for (int i = 0; i < GROUP; i++) numbers[i] = first + i;                             \
            for (Key j = 0; j < count; j++)                                                     \
                places -= (these > keys[j]) | ((these == keys[j]) & (numbers > j));             \
            for (int i = 0; i < smaller(GROUP, count - first); i++) {                           \
                if (places[i] < plan->kept) indices[places[i] * plan->inner] = first + i;       \
            }                                                                                   \
        }                                                                                       \
    }                                                                                           \
                                                                                                \
    static Status sort_lines_##T(const void *context, Range lines) {                            \
        const Call *call = context;                                                             \
        const LinesPlan *plan = call->plan;                                                     \
        int64_t room = room_for(plan), inner = plan->inner;                                     \
        Item *items = scratch(SCRATCH_KERNEL, 2 * room * sizeof(Item));                         \
        if (!items) return OUT_OF_MEMORY;                                                       \
        for (int64_t line = lines.begin; line < lines.end; line++) {                            \
            int64_t first = line % inner, above = line - first;                                 \
            const T *xs = (const T *)call->data[1] + above * plan->length + first;              \
            int64 *indices = (int64 *)call->data[0] + above * plan->kept + first;               \
            if (plan->length <= SHORT_LINE) {                                                   \
                sort_short_line_##T(plan, xs, indices);                                         \
                continue;                                                                       \
            }                                                                                   \
            const Item *sorted = sort_line_##T(plan, xs, items, items + room);                  \
            for (int64_t i = 0; i < plan->kept; i++) indices[i * inner] = sorted[i].index;      \
        }                                                                                       \
        return DONE;                                                                            \
    }                                                                                           \
                                                                                                \
    static Status argsort_##T(const void *untyped, char *const *data) {                         \
        const LinesPlan *plan = untyped;                                                        \
        int64_t grain = grain_for(plan->length + COST_OF_SORTING * room_for(plan));             \
        return parallel_for(plan->outer * plan->inner, grain, sort_lines_##T,                   \
                            &(Call){plan, data});                                               \
    }                                                                                           \
    EXPORT(argsort_##T)                                                                         \
                                                                                                \
    /* The higher the better. NaN wins both ways. */                                            \
    INLINE Key rank_of_##T(T x, Key flip) { return key_of_##T(x) ^ (flip & -(Key)(x == x)); }   \
                                                                                                \
    /* Finds the first block that holds the best, and then looks into that one. */              \
    INLINE void find_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {         \
        const T *xs = (const T *)data[1] + line.start;                                          \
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

ORDER_KERNELS(int32, int32, INT32_MAX)
ORDER_KERNELS(int64, int64, INT64_MAX)
ORDER_KERNELS(float32, int32, INT32_MAX)
ORDER_KERNELS(float64, int64, INT64_MAX)
