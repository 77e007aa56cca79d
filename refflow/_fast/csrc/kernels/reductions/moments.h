// Sums over runs of `Real`s, taken in float64 and in one pass.
#pragma once

#include "kernels/common/lanes.h"

enum { CHAINS = 4 };  // Independent chains of additions, so that none waits for the one before.

// The sums of g and of g (x - centre), while they are being added up.
typedef struct {
    Wide plain[CHAINS], weighted[CHAINS];
    double plain_rest, weighted_rest;
} Tally;

typedef struct {
    double plain, weighted;
} Sums;

// What g is: x - centre, the gradient, or the gradient times a weight.
typedef enum { OF_DEVIATION, OF_GRAD, OF_WEIGHTED_GRAD } Term;

INLINE void tally_vector(Tally *tally, int chain, Term term, const Real *x, const Real *grad,
                         const Real *weight, int64_t at, double centre) {
    Wide deviation = load_widened(x + at) - centre;
    Wide g = term == OF_DEVIATION ? deviation : load_widened(grad + at);
    if (term == OF_WEIGHTED_GRAD) g *= load_widened(weight + at);
    tally->plain[chain] += g;
    tally->weighted[chain] += g * deviation;
}

// Up to two runs to prefetch, so that memory is not idle during the arithmetic.
typedef struct {
    const Real *first, *second;
} Upcoming;

INLINE void tally_run(Tally *tally, Term term, const Real *x, const Real *grad, const Real *weight,
                      int64_t count, double centre, Upcoming upcoming) {
    int64_t at = 0;
    for (; at + CHAINS * WIDE_LANES <= count; at += CHAINS * WIDE_LANES) {
        for (int line = 0; line < CHAINS * WIDE_LANES; line += CACHE_LINE / sizeof *x) {
            if (upcoming.first) __builtin_prefetch(upcoming.first + at + line);
            if (upcoming.second) __builtin_prefetch(upcoming.second + at + line);
        }
        _Pragma("GCC unroll 4") for (int chain = 0; chain < CHAINS; chain++) {
            tally_vector(tally, chain, term, x, grad, weight, at + chain * WIDE_LANES, centre);
        }
    }
    for (; at + WIDE_LANES <= count; at += WIDE_LANES) {
        tally_vector(tally, 0, term, x, grad, weight, at, centre);
    }
    for (; at < count; at++) {
        double deviation = x[at] - centre, g = term == OF_DEVIATION ? deviation : grad[at];
        if (term == OF_WEIGHTED_GRAD) g *= weight[at];
        tally->plain_rest += g;
        tally->weighted_rest += g * deviation;
        __asm__ volatile("");  // Too short to be worth vectorising.
    }
}

INLINE Sums total_of(const Tally *tally) {
    const Wide *plain = tally->plain, *weighted = tally->weighted;
    return (Sums){
        sum_wide_lanes((plain[0] + plain[1]) + (plain[2] + plain[3])) + tally->plain_rest,
        sum_wide_lanes((weighted[0] + weighted[1]) + (weighted[2] + weighted[3])) +
            tally->weighted_rest,
    };
}

INLINE Sums sum_run(Term term, const Real *x, const Real *grad, const Real *weight, int64_t count,
                    double centre, Upcoming upcoming) {
    Tally tally = {0};
    tally_run(&tally, term, x, grad, weight, count, centre, upcoming);
    return total_of(&tally);
}

typedef struct {
    double mean, squares;  // `squares` is the sum of the squared deviations from `mean`.
} Moments;

// Deviations are taken from one of the elements. None is over sqrt(count) standard deviations from
// the mean, so at worst the variance loses a factor of `count`, from the precision of float64.
// float64 itself has no precision to spare, so there a first pass finds the mean to pivot on.
INLINE double pivot_from(double element) { return isfinite(element) ? element : 0; }

enum { PIVOTS_ON_MEAN = REAL_BYTES == 8 };

INLINE double pivot_on_mean(Sums of_deviations, double pivot, int64_t count) {
    return pivot_from(pivot + of_deviations.plain / count);
}

INLINE Moments moments_from(Sums of_deviations, double pivot, int64_t count) {
    double offset = of_deviations.plain / count;
    double squares = of_deviations.weighted - offset * of_deviations.plain;
    return (Moments){pivot + offset, squares < 0 ? 0 : squares};
}

INLINE Moments moments_of(const Real *x, int64_t count, Upcoming upcoming) {
    double pivot = pivot_from(x[0]);
    if (PIVOTS_ON_MEAN) {
        Sums sums = sum_run(OF_DEVIATION, x, NULL, NULL, count, pivot, (Upcoming){0});
        pivot = pivot_on_mean(sums, pivot, count);
    }
    return moments_from(sum_run(OF_DEVIATION, x, NULL, NULL, count, pivot, upcoming), pivot, count);
}

// Runs the statement for vectors at `i` that cover [0, count). The last may overlap the one before,
// so the statement must not read what it writes. It reads with `get` and writes with `put`.
#define FOR_VECTORS(count, ...)                       \
    do {                                              \
        if ((count) < LANES) {                        \
            const int64_t i = 0;                      \
            const int lanes = (count);                \
            const bool is_short = true;               \
            __VA_ARGS__;                              \
        } else {                                      \
            const int lanes = LANES;                  \
            const bool is_short = false;              \
            int64_t i = 0;                            \
            for (; i < (count) - LANES; i += LANES) { \
                __VA_ARGS__;                          \
            }                                         \
            i = (count) - LANES;                      \
            __VA_ARGS__;                              \
        }                                             \
    } while (0)

// The same, but the last vector is cut short instead, so the statement may update an array.
#define FOR_DISJOINT_VECTORS(count, ...)           \
    do {                                           \
        int64_t i = 0;                             \
        for (; i + LANES <= (count); i += LANES) { \
            const int lanes = LANES;               \
            const bool is_short = false;           \
            __VA_ARGS__;                           \
        }                                          \
        const int lanes = (count) - i;             \
        const bool is_short = true;                \
        if (lanes) __VA_ARGS__;                    \
    } while (0)

#define get(array) (is_short ? load_first((array) + i, lanes) : load((array) + i))
#define put(array, value) \
    (is_short ? store_lanes((array) + i, value, lanes) : store((array) + i, value))

// result = (x - centre) slope + shift, and + grad gain if there is a gradient.
typedef struct {
    Real centre, slope, shift, gain;
} Affine;

// The centre is rounded to a `Real`, and the shift makes up for that.
INLINE Affine affine(double centre, double slope, double shift, double gain) {
    Real rounded = centre;
    return (Affine){rounded, slope, shift + (rounded - centre) * slope, gain};
}

INLINE void map_run(Real *result, const Real *x, int64_t count, Affine map) {
    FOR_VECTORS(count, put(result, (get(x) - map.centre) * map.slope + map.shift));
}

INLINE void map_gradient_run(Real *result, const Real *x, const Real *grad, int64_t count,
                             Affine map) {
    FOR_VECTORS(count,
                put(result, (get(x) - map.centre) * map.slope + map.shift + get(grad) * map.gain));
}
