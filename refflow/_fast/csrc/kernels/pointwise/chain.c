// Fuses several pointwise loops into one, for the template in template.h.
//
// It takes CHAIN_RUN elements at a time through all the links, so that the intermediate values
// never leave the L1 cache. Each value is kept in its own dtype, so a chain rounds exactly as its
// links do by themselves.
#define MAX_OPERANDS 9
#include "template.h"

enum { MAX_LINKS = 16, LINK_SLOTS = 5, MAX_NUMBERS = 16, CHAIN_RUN = 256 };

typedef struct {
    Converter convert;  // NULL if there is nothing to convert.
    int to_size, from_size;
} Cast;

// A chain's slots are its result, its arrays, its numbers, and then what each link computes.
typedef struct {
    PointwiseLoop loop;  // NULL for a cast, which only converts its result.
    int slots[LINK_SLOTS];
    Cast casts[LINK_SLOTS];  // From the loop's result to its slot, and from slots to operands.
    double constants[MAX_CONSTANTS];
} Link;

typedef struct {
    PointwisePlan tiling;
    int link_count, number_count;
    Link links[MAX_LINKS];
    _Alignas(CACHE_LINE) char numbers[MAX_NUMBERS][CHAIN_RUN * sizeof(double)];  // Each repeated.
} ChainPlan;

static bool find_cast(Cast *cast, DType from, DType to) {
    *cast = (Cast){converter(from, to), itemsize_of(to), itemsize_of(from)};
    return cast->convert;
}

INLINE void run_cast(const Cast *cast, char *to, const char *from, int64_t count) {
    cast->convert(to, 0, cast->to_size, from, 0, cast->from_size, 1, count);
}

// Chooses a link's loop. If there is none for its 16-bit floats, it computes in float32.
static bool plan_link(Link *link, const Export *const *variants, const DType *own, int count) {
    for (int i = 0; i < count; i++) {
        if (is_complex(own[i])) return false;  // The buffers hold 8 bytes for each element.
    }
    if (!variants) return find_cast(&link->casts[0], own[1], own[0]);
    if ((link->loop = find_loop(variants, own, count))) return true;
    DType wide[LINK_SLOTS];
    for (int i = 0; i < count; i++) {
        if ((wide[i] = accumulator(own[i])) == own[i]) continue;
        find_cast(&link->casts[i], i ? own[i] : wide[i], i ? wide[i] : own[i]);
    }
    return (link->loop = find_loop(variants, wide, count));
}

INLINE void run_link(const Link *link, char *const *slots, int64_t count) {
    _Alignas(CACHE_LINE) char widened[LINK_SLOTS][CHAIN_RUN * sizeof(float)];
    char *own[LINK_SLOTS];
    for (int i = 0; i < LINK_SLOTS; i++) {
        const Cast *cast = &link->casts[i];
        own[i] = cast->convert ? widened[i] : slots[link->slots[i]];
        if (i && cast->convert) run_cast(cast, own[i], slots[link->slots[i]], count);
    }
    if (link->loop) link->loop(own, count, link->constants);
    if (link->casts[0].convert) {
        run_cast(&link->casts[0], slots[link->slots[0]], own[link->loop ? 0 : 1], count);
    }
}

// The template passes a loop only its plan's constants, which lie inside the chain and so locate
// it.
static void run_links(char *const *data, int64_t count, const double *constants) {
    const ChainPlan *plan =
        (const ChainPlan *)((const char *)constants - offsetof(ChainPlan, tiling.constants));
    _Alignas(CACHE_LINE) char between[MAX_LINKS][CHAIN_RUN * sizeof(double)];
    char *slots[MAX_OPERANDS + MAX_NUMBERS + MAX_LINKS];
    int arrays = plan->tiling.arrays, used = arrays;
    for (int i = 0; i < plan->number_count; i++) slots[used++] = (char *)plan->numbers[i];
    for (int i = 0; i < plan->link_count; i++) slots[used++] = between[i];

    for (int64_t done = 0; done < count; done += CHAIN_RUN) {
        for (int array = 0; array < arrays; array++) {
            slots[array] = data[array] + done * plan->tiling.access[array].buffer_itemsize;
        }
        for (const Link *link = plan->links; link < plan->links + plan->link_count; link++) {
            run_link(link, slots, smaller(CHAIN_RUN, count - done));
        }
    }
}

// Tensors: result, a list of arrays. Attributes: for each number its dtype and its value's bits as
// a double; and for each link its variants or 0 for a cast, its dtype, MAX_CONSTANTS doubles' bits,
// its number of operands and their slots.
static Status chain(const Arguments *arguments) {
    const ArrayList *operands = &arguments->tensors[1];
    const Attribute *numbers = &arguments->attributes[0], *links = &arguments->attributes[1];
    int count = 1 + operands->count;
    if (count > MAX_OPERANDS || numbers->count > 2 * MAX_NUMBERS) return DECLINED;

    ChainPlan plan;
    const Array *arrays[MAX_OPERANDS];
    char *data[MAX_OPERANDS] = {NULL};
    DType dtypes[MAX_OPERANDS + MAX_NUMBERS + MAX_LINKS];  // Of each slot.
    int used = 0;
    for (; used < count; used++) {
        arrays[used] = used ? &operands->items[used - 1] : tensor(arguments, 0);
        data[used] = arrays[used]->data, dtypes[used] = arrays[used]->dtype;
    }
    plan.number_count = numbers->count / 2;
    for (int i = 0; i < plan.number_count; i++) {
        DType dtype = dtypes[used++] = numbers->items[2 * i];
        Converter repeat = converter(FLOAT64, dtype);
        if (!repeat) return DECLINED;
        const char *value = (const char *)&numbers->items[2 * i + 1];
        int64_t run = smaller(CHAIN_RUN, arrays[0]->numel);
        repeat(plan.numbers[i], 0, itemsize_of(dtype), value, 0, 0, 1, run);
    }
    plan.link_count = 0;
    for (const int64_t *word = links->items, *end = word + links->count; word < end;) {
        if (plan.link_count == MAX_LINKS) return DECLINED;
        Link *link = &plan.links[plan.link_count++];
        *link = (Link){NULL};
        const Export *const *variants = (const Export *const *)*word++;
        DType own[LINK_SLOTS] = {dtypes[used] = *word++};
        memcpy(link->constants, word, sizeof link->constants);
        word += MAX_CONSTANTS;
        int64_t operand_count = *word++;
        for (int i = 1; i <= operand_count; i++) own[i] = dtypes[link->slots[i] = 1 + *word++];
        link->slots[0] = word == end ? 0 : used;  // The last link computes the result.
        used++;
        if (!plan_link(link, variants, own, 1 + operand_count)) return DECLINED;
    }
    plan.tiling.loop = run_links;
    if (!plan_pointwise(&plan.tiling, arrays, dtypes, count, divide_up(plan.link_count, 2)))
        return DECLINED;
    return arguments->dry_run ? DONE : run_pointwise(&plan.tiling, data);
}
EXPORT(chain)
