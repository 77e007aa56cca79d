// The pointwise loops of function_kernels.h. A loop that calls libm would stay scalar, so these
// compute on whole vectors.
#include "shared/formulas.h"
#include "vector_loops.h"

#define COST 2
#define T REAL_NAME
#include "function_kernels.h"
