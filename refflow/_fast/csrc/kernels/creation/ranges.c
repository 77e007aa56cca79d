// Evenly spaced numbers, for `arange` and `linspace`.
#include "kernels/common/dtypes.h"
#include "kernels/common/loops.h"

static Status count_integers(const void *results, Range range) {
    for (int64_t i = range.begin; i < range.end; i++) ((int64 *)results)[i] = i;
    return DONE;
}

// Writes (first + i) step. The inner count is an int, which every instruction set can convert.
static __attribute__((noinline)) void list_multiples(float64 *results, int64_t count, double first,
                                                     double step) {
    for (int64_t done = 0; done < count; done += TASK_ELEMENTS) {
        int run = smaller(TASK_ELEMENTS, count - done);
        for (int i = 0; i < run; i++) results[done + i] = (first + done + i) * step;
    }
}

static Status count_reals(const void *results, Range range) {
    list_multiples((float64 *)results + range.begin, length(range), range.begin, 1);
    return DONE;
}

// Tensors: the result.
static Status iota(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (!is_contiguous(result) || (result->dtype != INT64 && result->dtype != FLOAT64)) {
        return DECLINED;
    }
    if (arguments->dry_run) return DONE;
    Task task = result->dtype == INT64 ? count_integers : count_reals;
    return parallel_for(result->numel, grain_for(1), task, result->data);
}
EXPORT(iota)

// The products are stored before they are added, so that they are rounded as the reference's are.
static Status space_evenly(const void *context, Range range) {
    const Attribute *attributes = ((const Arguments *)context)->attributes;
    float64 *results = (float64 *)tensor(context, 0)->data;
    int64_t steps = attributes[1].integer;
    int64_t middle = smaller(larger(larger(steps / 2, 1), range.begin), range.end);
    double first = attributes[2].real, last = attributes[3].real, step = attributes[4].real;
    list_multiples(results + range.begin, middle - range.begin, range.begin, step);
    list_multiples(results + middle, range.end - middle, middle - (steps - 1), step);
    for (int64_t i = range.begin; i < middle; i++) results[i] += first;
    for (int64_t i = middle; i < range.end; i++) results[i] = last - (0 - results[i]);
    return DONE;
}

// Tensors: the result. Attributes: its layout, steps, first, last, step.
static Status evenly_spaced(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (!is_contiguous(result) || result->dtype != FLOAT64) return DECLINED;
    if (arguments->dry_run) return DONE;
    return parallel_for(result->numel, grain_for(1), space_evenly, arguments);
}
EXPORT(evenly_spaced)
