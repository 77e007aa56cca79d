// Weighted sums along one dim, and sums over windows. resample.c has the scheme.
#pragma once

#include "kernels/common/real.h"
#include "window.h"

// Each instruction set and precision links its own copy.
#define resample_by_tables JOIN(resample_by_tables, VARIANT)
#define resample_windows JOIN(resample_windows, VARIANT)

// Tensors: result, operand. The first attribute is the dim. The tables have a row for each output.
Status resample_by_tables(const Arguments *arguments, const Array *sources, const Array *weights,
                          bool transposed);

// Tensors: the sums and the image, or if it is `transposed` their gradients the other way round.
// The first attribute is the window.
Status resample_windows(const Arguments *arguments, bool transposed);
