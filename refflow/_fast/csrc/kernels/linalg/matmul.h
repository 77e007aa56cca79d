// Matrix products of whole arrays, for the kernels that reduce to one.
#pragma once

#include "kernels/common/real.h"
#include "runtime/arguments.h"

// Each instruction set and precision links its own copy.
#define multiply_arrays JOIN(multiply_arrays, VARIANT)

// c = a @ b + bias, for two or more dims each. Batch dims and the bias, if there is one, broadcast.
Status multiply_arrays(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                       const Array *bias);

INLINE void transpose_matrices(Array *transposed, const Array *given) {
    int row = given->ndim - 2, column = given->ndim - 1;
    assign(transposed, given);
    transposed->shape[row] = given->shape[column], transposed->shape[column] = given->shape[row];
    transposed->strides[row] = given->strides[column];
    transposed->strides[column] = given->strides[row];
}
