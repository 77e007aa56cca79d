// Matrix products made of plain dot products. dot_products.c says when they are used.
#pragma once

#include "runtime/arguments.h"

// Each instruction set links its own copy.
#define multiply_by_dots JOIN(multiply_by_dots, ISA)

// c = a @ b + bias, as `multiply_arrays` in matmul.h computes it, for arrays of any one dtype.
Status multiply_by_dots(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                        const Array *bias);
