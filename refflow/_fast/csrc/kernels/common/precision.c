// The entry points that choose between the float32 and float64 versions of a kernel, which are
// their variants.
#include <math.h>

#include "runs.h"

// The dtype of the first tensor that is not a mask or indices chooses the version. Integers choose
// a float that holds them exactly, whose entry point may decline them.
static Status by_precision(const Arguments *arguments) {
    DType result = tensor(arguments, 0)->dtype;
    DType dtype = accumulator(tensor(arguments, result == INT64 || result == BOOL)->dtype);
    const Export *entry = arguments->variants[dtype] ?: arguments->variants[exact_float(dtype)];
    return entry ? ((Entry)entry->address)(arguments) : DECLINED;
}
EXPORT(by_precision)

static bool add_magnitudes(void *bits, const void *run, int64_t count) {
    uint64_t all = 0;
    for (const int64_t *x = run; x < (const int64_t *)run + count; x++) all |= *x ^ (*x >> 63);
    *(uint64_t *)bits |= all;
    return true;
}

// Returns a number of at least 1 that no element exceeds in magnitude. An array may be absent.
static double bound_on(const Array *integers) {
    if (!integers || integers->itemsize == 1) return integers ? 256 : 1;
    uint64_t bits = 0;
    return for_each_run(integers, INT64, add_magnitudes, &bits) ? bits + 1.0 : INFINITY;
}

// Like `by_precision`, but also computes on integers in float64, if that is exact. Each element of
// the first result must be a sum in which no element of an operand has more than one term.
static Status run_exactly(const Arguments *arguments, int results) {
    DType dtype = tensor(arguments, 0)->dtype;
    Status status = by_precision(arguments);
    if (status != DECLINED || dtype == BOOL || dtype > INT64) return status;
    const Array *first = tensor(arguments, results), *second = tensor(arguments, results + 1);
    double bound =
        1 + (results > 1 ? 0 : smaller(first->numel, second ? second->numel : INT64_MAX));
    for (int i = results; i < arguments->tensor_count && !arguments->dry_run; i++) {
        bound *= bound_on(tensor(arguments, i));
    }
    // Only a cast to uint8 wraps around from beyond 32 bits.
    if (!arguments->dry_run && bound >= (dtype == INT64 || dtype == UINT8 ? 0x1p53 : 0x1p31))
        return DECLINED;
    Arguments exact = *arguments;
    exact.allows_integers = true;
    return ((Entry)arguments->variants[FLOAT64]->address)(&exact);
}

static Status exact_sums(const Arguments *arguments) { return run_exactly(arguments, 1); }
EXPORT(exact_sums)

// The results are some of the elements, and their indices.
static Status exact_selection(const Arguments *arguments) { return run_exactly(arguments, 2); }
EXPORT(exact_selection)
