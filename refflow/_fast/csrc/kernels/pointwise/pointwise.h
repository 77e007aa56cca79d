// The pointwise template and copies, for other kernels. template.h has the tiling scheme.
#pragma once

#include "kernels/common/loops.h"

// Each instruction set links its own copy.
#define plan_pointwise JOIN(JOIN(plan_pointwise, MAX_OPERANDS), ISA)
#define run_pointwise JOIN(JOIN(run_pointwise, MAX_OPERANDS), ISA)
#define apply_loop JOIN(apply_loop, ISA)
#define find_variant JOIN(find_variant, ISA)
#define copy_array JOIN(copy_array, ISA)

typedef struct {
    PointwiseLoop loop;
    int arrays;  // The result and the operands.
    bool has_strips;
    int64_t planes, rows, columns, tile_planes, tile_rows, tile_columns, tiles_per_task;
    Access access[MAX_OPERANDS];
    Walk tiles;  // Dims 0, 1 and 2 step along the columns, the rows and the planes.
    double constants[MAX_CONSTANTS];
} PointwisePlan;

// Returns the variant of a loop for a result and operands of these dtypes, or NULL.
const Export *find_variant(const Export *const *variants, const DType *dtypes, int count);

INLINE PointwiseLoop find_loop(const Export *const *variants, const DType *dtypes, int count) {
    const Export *found = find_variant(variants, dtypes, count);
    return found ? (PointwiseLoop)found->address : NULL;
}

// Fills all but `loop` and `constants`. The result is the first array, and the loop sees the arrays
// with the `wide` dtypes. `cost` is the loop's. Returns false if the template cannot run them.
bool plan_pointwise(PointwisePlan *plan, const Array *const *arrays, const DType *wide, int count,
                    int cost);

Status run_pointwise(const PointwisePlan *plan, char *const *data);

// Runs one of a call's variants on these arrays, with its attributes as the constants.
Status apply_loop(const Arguments *arguments, const Array *const *arrays, int count);

// Copies with broadcasting, casting and any strides. With `dry_run`, it only says whether it would
// decline.
Status copy_array(const Array *to, const Array *from, bool dry_run);
