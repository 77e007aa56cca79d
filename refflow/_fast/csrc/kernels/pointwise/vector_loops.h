// Turns an expression on `Vector`s into a pointwise loop, for the template in pointwise.c.
//
// The arrays have the type T. Where that is float32 and `Real` is float64, they are converted as
// they are loaded and stored. COST is the loops' cost, as `Export` defines it.
#pragma once

#include "kernels/math/short_names.h"
#include "shared/name_lists.h"

// Loads `count` elements, at most LANES, and pads them with zeros.
INLINE Vector load_elements(const void *from, int size, int count) {
    if (size == REAL_BYTES) return count == LANES ? load(from) : load_first(from, count);
    if (count == LANES) return (Vector)widen_floats(from);
    float some[LANES] = {0};
    return (Vector)widen_floats(memcpy(some, from, count * sizeof(float)));
}

INLINE void store_elements(void *to, int size, Vector value, int count) {
    if (size == REAL_BYTES)
        return count == LANES ? store(to, value) : store_lanes(to, value, count);
    if (count == LANES) return store_as_floats(to, (Wide)value);
    float some[LANES];
    store_as_floats(some, (Wide)value), memcpy(to, some, count * sizeof(float));
}

// With long expressions, the processor does not prefetch far enough by itself.
enum { AHEAD = 512 };

// Runs the statement for each `i` at which a vector of `lanes` elements starts.
#define FOR_EACH_VECTOR(count, ...)                \
    do {                                           \
        int64_t i = 0;                             \
        for (; i + LANES <= (count); i += LANES) { \
            const int lanes = LANES;               \
            __VA_ARGS__;                           \
        }                                          \
        const int lanes = (count) - i;             \
        if (lanes) __VA_ARGS__;                    \
    } while (0)

#define ELEMENTS_OF(array) load_elements((array) + i, sizeof *(array), lanes)

// Defines and exports the loop "pointwise_NAME_T". The result may be the same array as an operand.
#define LOOP(name, signature, first, second, third, a_name, b_name, c_name, expression)         \
    INLINE Vector JOIN(name##_of, T)(Vector first, Vector second, Vector third, Real a_name,    \
                                     Real b_name, Real c_name) {                                \
        return (expression);                                                                    \
    }                                                                                           \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                     \
                                          const double *constants) {                            \
        enum { OPERANDS = sizeof signature - 2 };                                               \
        Real a = constants[0], b = constants[1], c = constants[2];                              \
        T *results = (T *)data[0];                                                              \
        const T *xs = (const T *)data[1];                                                       \
        const T *ys = (const T *)data[OPERANDS > 1 ? 2 : 1];                                    \
        const T *zs = (const T *)data[OPERANDS > 2 ? 3 : 1];                                    \
        FOR_EACH_VECTOR(count, {                                                                \
            __builtin_prefetch(xs + i + AHEAD), __builtin_prefetch(results + i + AHEAD, 1);     \
            Vector result =                                                                     \
                JOIN(name##_of, T)(ELEMENTS_OF(xs), ELEMENTS_OF(ys), ELEMENTS_OF(zs), a, b, c); \
            store_elements(results + i, sizeof(T), result, lanes);                              \
        });                                                                                     \
    }                                                                                           \
    EXPORT_WITH_COST(STRING(JOIN(pointwise_##name, T)), signature, JOIN(pointwise_##name, T), COST)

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
