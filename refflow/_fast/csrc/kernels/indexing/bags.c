// Finds the bag that each index of `embedding_bag` belongs to.
#include "kernels/common/staging.h"

// Data: each index's bag, the indices, the offsets. Attributes: rows, padding, total. The reference
// explains what is wrong with the indices or offsets that this declines.
static Status list_bags(const void *plan, char *const *data) {
    const Attribute *attributes = ((const Arguments *)plan)->attributes;
    int64_t *bags = (int64_t *)data[0], count = tensor(plan, 1)->numel;
    const int64_t *indices = (const int64_t *)data[1], *offsets = (const int64_t *)data[2];
    for (int64_t bag = 0, last = tensor(plan, 2)->numel - 1; bag <= last; bag++) {
        int64_t end = bag < last ? offsets[bag + 1] : count;
        if (offsets[0] || end < offsets[bag] || end > count) return DECLINED;
        for (int64_t i = offsets[bag]; i < end; i++) {
            if ((uint64_t)indices[i] >= (uint64_t)attributes[0].integer) return DECLINED;
            bags[i] = indices[i] == attributes[1].integer ? attributes[2].integer : bag;
        }
    }
    return DONE;
}

static Status bag_of(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < 3; i++)
        stage_contiguous(&staging, tensor(arguments, i), i ? READ : WRITTEN, INT64);
    return run_staged(&staging, list_bags, arguments);
}
EXPORT(bag_of)
