// One name for each function, whether it is given a `Vector` of float32 or a float64.
#pragma once

#include "functions_float64.h"
#include "gaussian.h"
#include "trigonometry.h"

#define OVERLOAD(for_vector, for_float64, x, ...) \
    _Generic((x), Vector: for_vector, double: for_float64)(x, ##__VA_ARGS__)

#define exp(x) OVERLOAD(vector_exp, exp_float64, x)
#define exp2(x) OVERLOAD(vector_exp2, exp2, x)
#define expm1(x) OVERLOAD(vector_expm1, expm1, x)
#define log(x) OVERLOAD(vector_log, log, x)
#define log2(x) OVERLOAD(vector_log2, log2, x)
#define log10(x) OVERLOAD(vector_log10, log10, x)
#define log1p(x) OVERLOAD(vector_log1p, log1p, x)
#define sin(x) OVERLOAD(vector_sin, sin, x)
#define cos(x) OVERLOAD(vector_cos, cos, x)
#define tan(x) OVERLOAD(vector_tan, tan, x)
#define asin(x) OVERLOAD(vector_asin, asin, x)
#define acos(x) OVERLOAD(vector_acos, acos, x)
#define atan(x) OVERLOAD(vector_atan, atan, x)
#define sinh(x) OVERLOAD(vector_sinh, sinh, x)
#define cosh(x) OVERLOAD(vector_cosh, cosh, x)
#define tanh(x) OVERLOAD(vector_tanh, tanh, x)
#define asinh(x) OVERLOAD(vector_asinh, asinh, x)
#define acosh(x) OVERLOAD(vector_acosh, acosh, x)
#define atanh(x) OVERLOAD(vector_atanh, atanh, x)
#define erf(x) OVERLOAD(vector_erf, erf, x)
#define erfc(x) OVERLOAD(vector_erfc, erfc, x)
#define sqrt(x) OVERLOAD(vector_sqrt, sqrt, x)
#define fabs(x) OVERLOAD(vector_fabs, fabs, x)
#define sigmoid(x) OVERLOAD(vector_sigmoid, sigmoid_float64, x)
#define gelu(x) OVERLOAD(vector_gelu, gelu_float64, x)
#define gelu_slope(x) OVERLOAD(vector_gelu_slope, gelu_slope_float64, x)
#define gelu_tanh(x) OVERLOAD(vector_gelu_tanh, gelu_tanh_float64, x)
#define erfinv(x) OVERLOAD(vector_erfinv, erfinv_float64, x)
#define ndtr(x) OVERLOAD(vector_ndtr, ndtr_float64, x)
#define decay(x) OVERLOAD(vector_decay, exp_float64, x)  // exp(x) for x <= 0.
#define pow(x, y) OVERLOAD(vector_pow, pow, x, y)
#define atan2(x, y) OVERLOAD(vector_atan2, atan2, x, y)
#define hypot(x, y) OVERLOAD(vector_hypot, hypot, x, y)

INLINE double pick_float64(bool condition, double yes, double no) { return condition ? yes : no; }
INLINE double at_least_float64(double x, double limit) { return limit > x ? limit : x; }
INLINE double at_most_float64(double x, double limit) { return limit < x ? limit : x; }

// These also accept scalars, where the type `Value` is defined. The last two propagate a NaN in
// `x`.
#define AS_VALUE(x) ((x) - (Value){0})
#define pick(condition, yes, no)                                                              \
    _Generic((Value){0}, Vector: vector_pick, double: pick_float64)(condition, AS_VALUE(yes), \
                                                                    AS_VALUE(no))
#define at_least(x, limit) OVERLOAD(vector_at_least, at_least_float64, x, AS_VALUE(limit))
#define at_most(x, limit) OVERLOAD(vector_at_most, at_most_float64, x, AS_VALUE(limit))
