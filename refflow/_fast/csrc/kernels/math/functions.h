// The elementary functions of a `Vector`, named `vector_exp` and so on in either precision.
#pragma once

#include "kernels/common/real.h"

#if REAL_BYTES == 4
#include "gaussian.h"
#include "trigonometry.h"
#else
#include "functions_float64.h"
#endif
