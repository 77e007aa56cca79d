// Pointwise formulas that the C and the CUDA kernels share. The NumPy reference does not use them,
// so that it remains an independent check.
//
// In C an operand may be a whole vector, for which the language has no `?:`. So the formulas are
// macros over the type T and these functions, which each backend defines:
//
//   pick(condition, yes, no)   `condition ? yes : no`
//   at_least(x, limit)         the larger of the two, or NaN if `x` is NaN
//   at_most(x, limit)          the smaller of the two, or NaN if `x` is NaN
//   decay(x)                   exp(x), for an `x` that is at most 0
#pragma once

#include "shared/constants.h"

// clang-format off

// Near 1/2 the quotient is almost 1, and its logarithm would have few correct digits.
#define LOGIT(p) pick((p) < 0.25f, log((p) / (1 - (p))), log1p((2 * (p) - 1) / (1 - (p))))

#define LOGADDEXP(x, y) \
    (at_least(x, y) + pick((x) == (y), (T)LN_2, log1p(decay(-fabs((x) - (y))))))

// These are 0 where x is 0, unless y is NaN.
#define XLOGY(x, y) pick(((x) == 0) & ((y) == (y)), 0, (x) * log(y))
#define XLOG1PY(x, y) pick(((x) == 0) & ((y) == (y)), 0, (x) * log1p(y))

#define BINARY_CROSS_ENTROPY(p, y) \
    (-(y) * at_least(log(p), LOWEST_LOG) - (1 - (y)) * at_least(log1p(-(p)), LOWEST_LOG))

// log(1 + exp(x)), in a form that cannot overflow.
#define LOG1P_EXP(x) (at_least(x, 0) + log1p(decay(-fabs(x))))

#define SOFTPLUS(x, beta, threshold) \
    pick((beta) * (x) > (threshold), x, LOG1P_EXP((beta) * (x)) / (beta))
#define LOGSIGMOID(x) (-LOG1P_EXP(-(x)))
#define ELU(x, alpha, scale, rate) ((scale) * pick((x) > 0, x, (alpha) * expm1((rate) * (x))))
#define HARDSIGMOID(x) at_most(at_least(((x) + 3) / 6, 0), 1)
#define HARDSWISH(x) ((x) * HARDSIGMOID(x))

// clang-format on
