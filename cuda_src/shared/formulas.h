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
//   sigmoid(x)                 1 / (1 + exp(-x))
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
#define LEAKY_RELU(x, slope) pick((x) > 0, x, (x) * (slope))

#define TANH_BACKWARD(grad, y) ((grad) * (1 - (y) * (y)))
#define SIGMOID_BACKWARD(grad, y) ((grad) * ((y) * (1 - (y))))
#define SILU_BACKWARD(grad, x) ((grad) * sigmoid(x) * (1 + (x) * sigmoid(-(x))))
#define LEAKY_RELU_BACKWARD(grad, x, slope) pick((x) > 0, grad, (grad) * (slope))
#define HARDSIGMOID_BACKWARD(grad, x) pick(((x) > -3) & ((x) < 3), (grad) / 6, 0)
#define HARDSWISH_BACKWARD(grad, x) \
    pick((x) <= -3, 0, pick((x) < 3, (grad) * ((x) / 3 + 0.5f), grad))
#define SOFTPLUS_BACKWARD(grad, x, beta, threshold) \
    pick((beta) * (x) > (threshold), grad, (grad) * sigmoid((beta) * (x)))
#define ELU_BACKWARD(grad, x, alpha, scale, rate) \
    ((grad) * pick((x) <= 0, (alpha) * (scale) * (rate) * exp((rate) * (x)), scale))

// The two log-sigmoids are written with the same logarithm, so that it is computed once.
#define LOGISTIC_LOSS(x, positive, target) \
    ((positive) * (at_least(-(x), 0) + log1p(decay(-fabs(x)))) + (1 - (target)) * LOG1P_EXP(x))

// These two are for scalars only.
#define SMOOTH_L1(x, y, width) \
    (fabs(x - y) >= width ? fabs(x - y) - width / 2 : (x - y) * (x - y) / (2 * width))
#define SMOOTH_L1_BACKWARD(grad, x, y, width) \
    (grad * (fabs(x - y) >= width ? copysign((T)1, x - y) : (x - y) / width))

// `gate` is tanh(softplus(x)).
#define MISH_BACKWARD(grad, x, gate) ((grad) * ((gate) + (x) * sigmoid(x) * (1 - (gate) * (gate))))

#define GELU_INNER(x) ((T)GELU_SCALE * ((x) + (T)GELU_CUBIC * (x) * (x) * (x)))
#define GELU_INNER_SLOPE(x) ((T)GELU_SCALE * (1 + (T)(3 * GELU_CUBIC) * (x) * (x)))
#define GELU_TANH_BACKWARD(grad, x) \
    ((grad) * (sigmoid(GELU_INNER(x)) * (1 + (x) * sigmoid(-GELU_INNER(x)) * GELU_INNER_SLOPE(x))))

// clang-format on
