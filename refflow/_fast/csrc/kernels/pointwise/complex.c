// The pointwise loops of complex_kernels.h. Both complex dtypes compute with float64 parts.
#define REAL_IS_FLOAT64

#include <complex.h>

#include "kernels/math/complex_functions.h"
#include "vector_loops.h"

#define ODD_LANE(lane) (2 * (lane) + 1)
#define LOW_PAIRS(lane) ((lane) / 2 + (lane) % 2 * LANES)
#define HIGH_PAIRS(lane) (LOW_PAIRS(lane) + LANES / 2)

// These take the parts from two vectors in turn. That is far cheaper than keeping the elements in
// order, which matters only if a loop also has a real array.
#define FIRST_PARTS(lane) ((lane) / 2 * 2 + (lane) % 2 * LANES)
#define SECOND_PARTS(lane) (FIRST_PARTS(lane) + 1)
#define MIXED(a, b, order) SHUFFLE(IntVector, a, b, LIST_LANES(order))

// Loads LANES elements of the array at position `at` of a signature. `size` is that of a part.
INLINE Complex load_complex(const char *array, const char *signature, int at, int size,
                            int64_t first) {
    if (signature[at] == 'R') return (Complex){load_elements(array + first * size, size, LANES)};
    array += 2 * first * size;
    Vector low = load_elements(array, size, LANES);
    Vector high = load_elements(array + LANES * size, size, LANES);
    return strchr(signature, 'R')
               ? (Complex){MIXED(low, high, EVEN_LANE), MIXED(low, high, ODD_LANE)}
               : (Complex){MIXED(low, high, FIRST_PARTS), MIXED(low, high, SECOND_PARTS)};
}

INLINE void store_complex(char *array, const char *signature, int size, int64_t first, Complex z) {
    if (signature[0] == 'R') return store_elements(array + first * size, size, z.re, LANES);
    array += 2 * first * size;
    bool in_order = strchr(signature, 'R');
    Vector low = in_order ? MIXED(z.re, z.im, LOW_PAIRS) : MIXED(z.re, z.im, FIRST_PARTS);
    Vector high = in_order ? MIXED(z.re, z.im, HIGH_PAIRS) : MIXED(z.re, z.im, SECOND_PARTS);
    store_elements(array, size, low, LANES),
        store_elements(array + LANES * size, size, high, LANES);
}

// Runs a loop on the last few elements, by way of buffers that hold a whole vector.
static void finish_loop(PointwiseLoop loop, const char *signature, int size, char *const *data,
                        int64_t first, int64_t count) {
    char buffers[5][2 * sizeof(Vector)] = {0}, *padded[5];
    for (int i = strlen(signature) - 1; i >= 0; i--) {
        int itemsize = signature[i] == 'R' ? size : 2 * size;
        padded[i] = memcpy(buffers[i], data[i] + first * itemsize, i ? count * itemsize : 0);
        if (i) continue;
        loop(padded, LANES, NULL);
        memcpy(data[0] + first * itemsize, buffers[0], count * itemsize);
    }
}

INLINE IntVector is_extreme(Complex z) {
    Vector size = fabs(z.re) + fabs(z.im);
    return ~(size < 0x1p200) | ((size < 0x1p-200) & (size != 0));
}

INLINE IntVector is_not_finite(Complex z) { return ~(fabs(z.re) + fabs(z.im) < INFINITY); }

#define LANE_OF(z) CMPLX(z.re[lane], z.im[lane])

// Replaces the `rare` lanes of `usual` with `call`.
#define COMPLEX_EXCEPT(rare, usual, call)                                  \
    if (__builtin_expect(in_any_lane(rare), 0)) {                          \
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) { \
            if (!rare[lane]) continue;                                     \
            complex128 exact = (call);                                     \
            usual.re[lane] = creal(exact), usual.im[lane] = cimag(exact);  \
        }                                                                  \
    }

static Complex checked_power(Complex x, Complex y) {
    Complex power = complex_pow(x, y);
    IntVector is_whole = (y.im == 0) & (rint(y.re) == y.re) & (fabs(y.re) < 100);
    IntVector is_zero = (x.re == 0) & (x.im == 0);
    IntVector rare = (is_extreme(x) | is_not_finite(power)) & ~is_whole & ~is_zero;
    COMPLEX_EXCEPT(rare, power, cpow(LANE_OF(x), LANE_OF(y)))
    return power;
}

INLINE Complex direction(Complex z) {
    Vector size = hypot(z.re, z.im);
    return complex_pick(size == 0, (Complex){0}, (Complex){z.re / size, z.im / size});
}

INLINE Complex times_conjugate(Complex a, Complex b) {
    return complex_mul(a, (Complex){b.re, -b.im});
}

#define EXPORT_LOOP(name, signature) \
    EXPORT_WITH_COST(STRING(JOIN(pointwise_##name, T)), signature, JOIN(pointwise_##name, T), COST)

#define OPERAND(signature, at)                                                         \
    (at < sizeof signature - 1                                                         \
         ? load_complex(arrays[at], signature, at % sizeof signature, sizeof(PART), i) \
         : (Complex){0})

#define KERNEL(name, signature, expression)                                                       \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                       \
                                          const double *unused) {                                 \
        char *arrays[5];                                                                          \
        memcpy(arrays, data, (sizeof signature - 1) * sizeof *data);                              \
        int64_t i = 0;                                                                            \
        for (; i + LANES <= count; i += LANES) {                                                  \
            __attribute__((unused)) Complex x = OPERAND(signature, 1), y = OPERAND(signature, 2), \
                                            z = OPERAND(signature, 3),                            \
                                            factor = OPERAND(signature, 4);                       \
            store_complex(arrays[0], signature, sizeof(PART), i, expression);                     \
        }                                                                                         \
        if (i < count)                                                                            \
            finish_loop(JOIN(pointwise_##name, T), signature, sizeof(PART), data, i, count - i);  \
    }                                                                                             \
    EXPORT_LOOP(name, signature)

#define FUNCTION_OF(name, expression, call)                     \
    INLINE Complex JOIN(name##_of, T)(Complex x) {              \
        Complex result = (expression);                          \
        IntVector rare = is_extreme(x) | is_not_finite(result); \
        COMPLEX_EXCEPT(rare, result, ({                         \
                           complex128 w = LANE_OF(x);           \
                           (call);                              \
                       }))                                      \
        return result;                                          \
    }
#define FUNCTION(name, expression, call) \
    FUNCTION_OF(name, expression, call) KERNEL(name, "TT", JOIN(name##_of, T)(x))

#define PARTWISE(name, signature, expression)                                                   \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                     \
                                          const double *unused) {                               \
        __attribute__((unused)) const PART *xs = (PART *)data[1],                               \
                                           *ys = (PART *)data[sizeof signature - 2];            \
        PART *results = (PART *)data[0];                                                        \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < 2 * count; i++) results[i] = (expression); \
    }                                                                                           \
    EXPORT_LOOP(name, signature)

#define COMPARISON(name, if_equal)                                                         \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                \
                                          const double *unused) {                          \
        const PART *xs = (PART *)data[1], *ys = (PART *)data[2];                           \
        boolean *results = (boolean *)data[0];                                             \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {                         \
            results[i] =                                                                   \
                ((xs[2 * i] == ys[2 * i]) & (xs[2 * i + 1] == ys[2 * i + 1])) == if_equal; \
        }                                                                                  \
    }                                                                                      \
    EXPORT_LOOP(name, "BTT")

#define T complex64
#define PART float32
#include "complex_kernels.h"
#undef T
#undef PART

#define T complex128
#define PART float64
#include "complex_kernels.h"
