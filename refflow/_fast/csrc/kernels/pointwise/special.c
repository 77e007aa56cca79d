// The pointwise loops of the special functions and the orthogonal polynomials.
#define REAL_IS_FLOAT64
#define COST 16

#include "kernels/math/gamma.h"
#include "kernels/math/normal_tails.h"
#include "shared/bessel.h"
#include "vector_loops.h"

// These are long, so each is compiled once and not into every loop that uses it.
#define SHARED static __attribute__((noinline, noclone))

SHARED Vector bessel_i0(Vector x, bool is_scaled) { return bessel_i(x, 0, is_scaled); }
SHARED Vector bessel_i1(Vector x, bool is_scaled) { return bessel_i(x, 1, is_scaled); }
SHARED Vector bessel_k0(Vector x, bool is_scaled) { return bessel_k(x, 0, is_scaled); }
SHARED Vector bessel_k1(Vector x, bool is_scaled) { return bessel_k(x, 1, is_scaled); }
SHARED Vector bessel_j0(Vector x, bool is_float64) { return bessel_wave(x, 0, false, is_float64); }
SHARED Vector bessel_j1(Vector x, bool is_float64) { return bessel_wave(x, 1, false, is_float64); }
SHARED Vector bessel_y0(Vector x, bool is_float64) { return bessel_wave(x, 0, true, is_float64); }
SHARED Vector bessel_y1(Vector x, bool is_float64) { return bessel_wave(x, 1, true, is_float64); }

#define T float32
#include "special_kernels.h"
UNARY(airy_ai, airy_for_float32(x))
#undef T

#define T float64
#include "special_kernels.h"
#undef T

// Evaluates P(n) from P(0) = 1 and P(1) = `first`. `step` gives P(k + 1) from `k`, `p` = P(k) and
// `q` = P(k - 1). After a NaN, every later step would give NaN again.
#define RECURRENCE(n, first, step)                                                    \
    ({                                                                                \
        Vector q = splat(1), p = (first);                                             \
        IntVector degree = (n), is_open;                                              \
        for (int64_t at = 1; in_any_lane(is_open = (degree > at) & (p == p)); at++) { \
            __attribute__((unused)) double k = at;                                    \
            Vector next = pick(is_open, step, p);                                     \
            q = p, p = next;                                                          \
        }                                                                             \
        pick(degree < 0, 0, pick(degree == 0, 1, p));                                 \
    })

enum { HIGH_DEGREE = 256 };  // Above it, Chebyshev polynomials take a step for each bit of n.

// The constants: the slope and the offset of P(1), and whether x is shifted.
SHARED Vector chebyshev(Vector x, IntVector n, const double *constants) {
    if (constants[2]) x = 2 * x - 1;
    Vector first = constants[0] * x + constants[1];
    IntVector is_high = n > HIGH_DEGREE;
    Vector low = RECURRENCE(n & ~is_high, first, 2 * x * p - q);
    if (!in_any_lane(is_high)) return low;
    Vector t = splat(1), u = splat(0), square = (x - 1) * (x + 1);  // (x + sqrt square)^n.
    for (int bit = 62; bit >= 0; bit--) {
        Vector doubled = t * t + square * u * u;
        u *= 2 * t;
        IntVector is_set = (n >> bit & 1) == 1;
        t = pick(is_set, x * doubled + square * u, doubled), u = pick(is_set, doubled + x * u, u);
    }
    return pick(is_high, t + (first - x) * u, low);
}

#define POLYNOMIAL_LOOP(name, T, expression)                                \
    static void pointwise_##name##_##T(char *const *data, int64_t count,    \
                                       const double *constants) {           \
        FOR_EACH_VECTOR(count, {                                            \
            Vector x = ELEMENTS_OF((const T *)data[1]);                     \
            IntVector n = (IntVector)ELEMENTS_OF((const int64 *)data[2]);   \
            store_elements((T *)data[0] + i, sizeof(T), expression, lanes); \
        });                                                                 \
    }                                                                       \
    EXPORT_WITH_COST("pointwise_" #name "_" #T, "TTI", pointwise_##name##_##T, COST)

#define FAMILY(name, expression) \
    POLYNOMIAL_LOOP(name, float32, expression) POLYNOMIAL_LOOP(name, float64, expression)

// clang-format off
FAMILY(chebyshev, chebyshev(x, n, constants))
FAMILY(hermite, RECURRENCE(n, 2 * x, 2 * x * p - 2 * k * q))
FAMILY(hermite_e, RECURRENCE(n, x, x * p - k * q))
FAMILY(laguerre, RECURRENCE(n, 1 - x, p + (k * (p - q) - x * p) / (k + 1)))
FAMILY(legendre, RECURRENCE(n, x, ((2 * k + 1) * x * p - k * q) / (k + 1)))
// clang-format on
