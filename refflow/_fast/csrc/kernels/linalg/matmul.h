// Matrix products of whole arrays, for the kernels that reduce to one.
#pragma once

#include "kernels/common/loops.h"
#include "kernels/common/real.h"

// Each instruction set and precision links its own copy.
#define multiply_arrays JOIN(multiply_arrays, VARIANT)
#define multiply_complex JOIN(multiply_complex, VARIANT)

// c = a @ b + bias, for two or more dims each. Batch dims and the bias, if there is one, broadcast.
Status multiply_arrays(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                       const Array *bias);

// The same for complex numbers whose parts are `Real`s.
typeof(multiply_arrays) multiply_complex;

INLINE void transpose_matrices(Array *transposed, const Array *given) {
    int row = given->ndim - 2, column = given->ndim - 1;
    assign(transposed, given);
    transposed->shape[row] = given->shape[column], transposed->shape[column] = given->shape[row];
    transposed->strides[row] = given->strides[column];
    transposed->strides[column] = given->strides[row];
}

// Finds the loops over the batch dims of a result, two operands and a bias. A batch that shares its
// second operand is just more rows, if the strides allow it.
INLINE void batch_loops(Loops *batch, Loop *rows, const Array *const *arrays, int count) {
    loops_over(batch, arrays[0], (1u << (arrays[0]->ndim - 2)) - 1, arrays, count);
    coalesce(batch, 0);
    if (!batch->count || batch->items[0].strides[2]) return;
    if (rows->size == 1) {
        *rows = take_loop(batch, 0);
    } else if (continues(rows, &batch->items[0])) {
        rows->size *= take_loop(batch, 0).size;
    }
}
