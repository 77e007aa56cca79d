// The pointwise loops of function_kernels.h, for the template in pointwise.c.
//
// A loop that calls libm stays scalar, so for float32 a `Value` is a whole vector, and the
// functions are our own. For float64 it is one number.
#include "kernels/math/functions.h"

#include "shared/formulas.h"
#include "shared/name_lists.h"

// Defines and exports the loop "pointwise_NAME_T". The result may be the same array as an operand.
#define LOOP(name, signature, first, second, third, a_name, b_name, c_name, expression)         \
    INLINE Value JOIN(name##_of, T)(Value first, Value second, Value third, T a_name, T b_name, \
                                    T c_name) {                                                 \
        return (expression);                                                                    \
    }                                                                                           \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                     \
                                          const double *constants) {                            \
        enum { OPERANDS = sizeof signature - 2 };                                               \
        T *results = (T *)data[0], a = constants[0], b = constants[1], c = constants[2];        \
        const T *xs = (const T *)data[1];                                                       \
        const T *ys = (const T *)data[OPERANDS > 1 ? 2 : 1];                                    \
        const T *zs = (const T *)data[OPERANDS > 2 ? 3 : 1];                                    \
        SWEEP(JOIN(name##_of, T))                                                               \
    }                                                                                           \
    EXPORT_AS(STRING(JOIN(pointwise_##name, T)), signature, JOIN(pointwise_##name, T))

#define SIGNATURE_1 "TT"
#define SIGNATURE_2 "TTT"
#define SIGNATURE_3 "TTTT"
#define WITH_ATTRIBUTES(name, operands, attributes, expression)                                 \
    APPLY(LOOP, name, JOIN(SIGNATURE, COUNT_NAMES operands), THREE_NAMES(no_operand, operands), \
          THREE_NAMES(no_attribute, attributes), expression)
#define NAMED(name, operands, expression) \
    WITH_ATTRIBUTES(name, operands, (no_attribute), expression)
#define UNARY(name, expression) NAMED(name, (x), expression)
#define BINARY(name, expression) NAMED(name, (x, y), expression)

// With long expressions, the processor does not prefetch far enough by itself.
enum { AHEAD = 512 };

#define T float32
#define Value Vector
#define SWEEP(function)                                                                    \
    int64_t i = 0;                                                                         \
    for (; i + LANES <= count; i += LANES) {                                               \
        __builtin_prefetch(xs + i + AHEAD), __builtin_prefetch(results + i + AHEAD, 1);    \
        store(results + i, function(load(xs + i), load(ys + i), load(zs + i), a, b, c));   \
    }                                                                                      \
    if (i < count) {                                                                       \
        int left = count - i;                                                              \
        Vector x = load_first(xs + i, left), y = load_first(ys + i, left);                 \
        store_lanes(results + i, function(x, y, load_first(zs + i, left), a, b, c), left); \
    }
#include "function_kernels.h"
#undef T
#undef Value
#undef SWEEP

#define T float64
#define Value float64
#define SWEEP(function)                                        \
    _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) { \
        results[i] = function(xs[i], ys[i], zs[i], a, b, c);   \
    }
#include "function_kernels.h"
