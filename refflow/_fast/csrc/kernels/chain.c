// Several pointwise loops as one, for the template in pointwise.c.
//
// It takes CHAIN_RUN elements at a time through all the links, so that what passes from one link to
// the next never leaves the L1 cache.
#include "../runtime.h"

// The template hands a loop its plan's constants, and those lie inside the chain.
static void chain(char *const *data, int64_t count, const double *constants) {
    const ChainPlan *plan =
        (const ChainPlan *)((const char *)constants - offsetof(ChainPlan, tiling.constants));
    _Alignas(CACHE_LINE) char between[MAX_LINKS][CHAIN_RUN * sizeof(double)];
    char *slots[MAX_OPERANDS + MAX_NUMBERS + MAX_LINKS];
    int arrays = plan->tiling.arrays, used = arrays;
    for (int i = 0; i < plan->number_count; i++) slots[used++] = plan->numbers[i];
    for (int i = 0; i < plan->link_count; i++) slots[used++] = between[i];

    for (int64_t done = 0; done < count; done += CHAIN_RUN) {
        for (int array = 0; array < arrays; array++) {
            slots[array] = data[array] + done * plan->tiling.access[array].buffer_itemsize;
        }
        for (const Link *link = plan->links; link < plan->links + plan->link_count; link++) {
            char *own[MAX_OPERANDS];
            for (int i = 0; i < MAX_OPERANDS; i++) own[i] = slots[link->slots[i]];
            link->loop(own, smaller(CHAIN_RUN, count - done), link->constants);
        }
    }
}
EXPORT(chain)
