// Lets a kernel that handles one layout serve all of them, by copying the other layouts to that
// one.
//
// An entry point stages each of its arrays in the order in which the kernel takes their data, plans
// from the staged arrays, and calls `run_staged`. Nothing is allocated or copied before that call,
// so the entry point may decline at any point.
#pragma once

#include "loops.h"
#include "real.h"

// Each instruction set links its own copy.
#define stage JOIN(stage, ISA)
#define run_staged JOIN(run_staged, ISA)

enum { MAX_STAGED = 12 };

typedef enum { READ = 1, WRITTEN = 2, UPDATED = READ | WRITTEN } Use;

typedef struct {
    int count;
    const Arguments *arguments;
    bool is_unsupported;
    struct {
        const Array *given;  // NULL for an absent array, whose data is NULL too.
        bool is_copied;
        Use use;
        Array copy;
    } arrays[MAX_STAGED];
} Staging;

INLINE void start_staging(Staging *staging, const Arguments *arguments) {
    staging->count = 0, staging->arguments = arguments, staging->is_unsupported = false;
}

// Returns the array as the kernel will see it: of this dtype, and dense in this order. Without an
// order, any strides will do. Returns NULL for an absent array. `given` must outlive the staging.
const Array *stage(Staging *staging, const Array *given, Use use, DType dtype, const Order *order);

INLINE const Array *stage_contiguous(Staging *staging, const Array *given, Use use, DType dtype) {
    Order order = row_major(given ? given->ndim : 0);
    return stage(staging, given, use, dtype, &order);
}

// Returns whether a kernel that computes in `Real` takes an array.
INLINE bool is_real_for(const Arguments *arguments, const Array *array) {
    return accumulator(array->dtype) == REAL_DTYPE ||
           (arguments->allows_integers && array->dtype <= INT64);
}

// Stages an array for a kernel that computes in `Real`. 16-bit floats are converted to float32, and
// other dtypes declined.
INLINE const Array *stage_real(Staging *staging, const Array *given, Use use, const Order *order) {
    staging->is_unsupported |= given && !is_real_for(staging->arguments, given);
    return stage(staging, given, use, REAL_DTYPE, order);
}

INLINE const Array *stage_contiguous_real(Staging *staging, const Array *given, Use use) {
    Order order = row_major(given ? given->ndim : 0);
    return stage_real(staging, given, use, &order);
}

// Copies the arrays in, runs the kernel on their data, and copies those that it wrote back out.
Status run_staged(Staging *staging, Kernel kernel, const void *plan);

// Stages all of a call's tensors as contiguous `Real`s, and runs the kernel. `results` says how
// many of them are results.
INLINE Status run_contiguous_reals(const Arguments *arguments, int results, Kernel kernel,
                                   const void *plan) {
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < arguments->tensor_count; i++) {
        stage_contiguous_real(&staging, tensor(arguments, i), i < results ? WRITTEN : READ);
    }
    return run_staged(&staging, kernel, plan);
}
