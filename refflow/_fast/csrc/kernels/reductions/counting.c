// Counts how often each integer occurs. One that has no bin is declined.
#include "kernels/common/runs.h"

typedef struct {
    int64_t *counts;
    uint64_t bins;
} Tally;

static bool count_run(void *context, const void *run, int64_t count) {
    Tally tally = *(Tally *)context;
    for (const uint64_t *x = run; x < (const uint64_t *)run + count; x++) {
        if (*x >= tally.bins) return false;
        tally.counts[*x]++;
    }
    return true;
}

// Tensors: the int64 counts, x.
static Status occurrences(const Arguments *arguments) {
    const Array *counts = tensor(arguments, 0), *x = tensor(arguments, 1);
    if (!is_contiguous(counts) || x->dtype > INT64) return DECLINED;
    if (arguments->dry_run) return DONE;
    Tally tally = {memset(counts->data, 0, counts->numel * sizeof(int64_t)), counts->numel};
    return for_each_run(x, INT64, count_run, &tally) ? DONE : DECLINED;
}
EXPORT(occurrences)
