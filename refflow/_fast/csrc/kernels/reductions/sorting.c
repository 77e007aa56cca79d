// argsort, and its first few indices. Data: the int64 indices, the input.
//
// Every element becomes a key of order_keys.h. Sorting is stable: by counting in a short line, else
// a byte at a time from the lowest. Where few indices are kept, only keys that beat the worst so
// far are sorted at all.
#include "kernels/common/simd.h"
#include "lines.h"
#include "order_keys.h"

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

enum { COST_OF_SORTING = 16, STRETCH = 16, SHORT_LINE = 96, MAX_GROUPS = 512 };

#define SORT_KERNEL(T, Key, LARGEST_KEY)                                                         \
    /* Whether a key among the next STRETCH is at most the limit. */                             \
    INLINE bool any_within_##T(const T *xs, Key flip, Key limit) {                               \
        Key found = 0;                                                                           \
        _Pragma("GCC unroll 1") for (int i = 0; i < STRETCH; i++) found |=                       \
            (key_of_##T(xs[i]) ^ flip) <= limit;                                                 \
        return found;                                                                            \
    }                                                                                            \
                                                                                                 \
    /* Returns a key that enough elements reach, and few more. It deals the line into groups, */ \
    /* and ranks the least key of each. */                                                       \
    INLINE Key first_limit_##T(const LinesPlan *plan, const T *xs, Key flip) {                   \
        int64_t groups = divide_up(3 * plan->kept, 2 * STRETCH) * STRETCH;                       \
        if (plan->inner != 1 || groups > MAX_GROUPS || plan->length < 16 * groups)               \
            return LARGEST_KEY;                                                                  \
        Key least[MAX_GROUPS], limit = LARGEST_KEY;                                              \
        for (int64_t i = 0; i < groups; i++) least[i] = LARGEST_KEY;                             \
        for (int64_t first = 0; first + groups <= plan->length; first += groups) {               \
            for (int64_t i = 0; i < groups; i++) {                                               \
                Key key = key_of_##T(xs[first + i]) ^ flip;                                      \
                least[i] = key < least[i] ? key : least[i];                                      \
            }                                                                                    \
        }                                                                                        \
        for (int64_t i = 0; i < groups; i++) {                                                   \
            if (least[i] >= limit) continue;                                                     \
            Key rank = 0;                                                                        \
            for (int64_t j = 0; j < groups; j++) rank += least[j] <= least[i];                   \
            if (rank >= plan->kept) limit = least[i];                                            \
        }                                                                                        \
        return limit;                                                                            \
    }                                                                                            \
                                                                                                 \
    INLINE Item *sort_line_##T(const LinesPlan *plan, const T *xs, Item *items, Item *spare) {   \
        int64_t room = room_for(plan), stride = plan->inner, next = 0;                           \
        Key flip = plan->descending ? -1 : 0, limit = first_limit_##T(plan, xs, flip);           \
        for (int64_t count = 0;; count = plan->kept, limit = items[count - 1].key - 1) {         \
            while (next < plan->length && count < room) {                                        \
                if (limit < LARGEST_KEY && stride == 1 && next % STRETCH == 0 &&                 \
                    next + STRETCH <= plan->length && !any_within_##T(xs + next, flip, limit)) { \
                    next += STRETCH;                                                             \
                    continue;                                                                    \
                }                                                                                \
                Key key = key_of_##T(xs[next * stride]) ^ flip;                                  \
                items[count] = (Item){key, next++};                                              \
                count += key <= limit;                                                           \
            }                                                                                    \
            if (sort_items(items, spare, count) == spare) {                                      \
                Item *sorted = spare;                                                            \
                spare = items, items = sorted;                                                   \
            }                                                                                    \
            if (next == plan->length || items[plan->kept - 1].key == ~LARGEST_KEY) return items; \
        }                                                                                        \
    }                                                                                            \
                                                                                                 \
    /* An element's place is the number of those that come before it. Nothing here branches. */  \
    INLINE void sort_short_line_##T(const LinesPlan *plan, const T *xs, int64 *indices) {        \
        enum { GROUP = sizeof(Vector) / sizeof(Key) };                                           \
        Key keys[SHORT_LINE], flip = plan->descending ? -1 : 0, count = plan->length;            \
        for (Key i = 0; i < count; i++) keys[i] = key_of_##T(xs[i * plan->inner]) ^ flip;        \
        for (Key i = count; i % GROUP; i++) keys[i] = 0;                                         \
        for (Key first = 0; first < count; first += GROUP) {                                     \
            typedef Key Group __attribute__((vector_size(sizeof(Vector)), aligned(4)));          \
            Group these = *(Group *)(keys + first), places = {0}, numbers;                       \
            for (int i = 0; i < GROUP; i++) numbers[i] = first + i;                              \
            for (Key j = 0; j < count; j++)                                                      \
                places -= (these > keys[j]) | ((these == keys[j]) & (numbers > j));              \
            for (int i = 0; i < smaller(GROUP, count - first); i++) {                            \
                if (places[i] < plan->kept) indices[places[i] * plan->inner] = first + i;        \
            }                                                                                    \
        }                                                                                        \
    }                                                                                            \
                                                                                                 \
    static Status sort_lines_##T(const void *context, Range lines) {                             \
        const Call *call = context;                                                              \
        const LinesPlan *plan = call->plan;                                                      \
        int64_t room = room_for(plan), inner = plan->inner;                                      \
        Item *items = scratch(SCRATCH_KERNEL, 2 * room * sizeof(Item));                          \
        if (!items) return OUT_OF_MEMORY;                                                        \
        for (int64_t line = lines.begin; line < lines.end; line++) {                             \
            int64_t first = line % inner, above = line - first;                                  \
            const T *xs = (const T *)call->data[1] + above * plan->length + first;               \
            int64 *indices = (int64 *)call->data[0] + above * plan->kept + first;                \
            if (plan->length <= SHORT_LINE) {                                                    \
                sort_short_line_##T(plan, xs, indices);                                          \
                continue;                                                                        \
            }                                                                                    \
            const Item *sorted = sort_line_##T(plan, xs, items, items + room);                   \
            for (int64_t i = 0; i < plan->kept; i++) indices[i * inner] = sorted[i].index;       \
        }                                                                                        \
        return DONE;                                                                             \
    }                                                                                            \
                                                                                                 \
    static Status argsort_##T(const void *untyped, char *const *data) {                          \
        const LinesPlan *plan = untyped;                                                         \
        int64_t grain = grain_for(plan->length + COST_OF_SORTING * room_for(plan));              \
        return parallel_for(plan->outer * plan->inner, grain, sort_lines_##T,                    \
                            &(Call){plan, data});                                                \
    }                                                                                            \
    EXPORT(argsort_##T)

SORT_KERNEL(int32, int32, INT32_MAX)
SORT_KERNEL(int64, int64, INT64_MAX)
SORT_KERNEL(float32, int32, INT32_MAX)
SORT_KERNEL(float64, int64, INT64_MAX)
