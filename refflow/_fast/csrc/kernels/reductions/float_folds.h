// Folds of float32 for reduce.c, in explicit vectors: the commonest reductions, which would
// otherwise be slower than the memory that they read.
#pragma once

enum { MAX_TILE_OUTPUTS = 256 };

#include "kernels/common/lanes.h"

enum { READ_AHEAD = 512, SUM_CHAINS = 8, ROWS_AT_ONCE = 8 };

INLINE Wide add_term(Wide sum, Wide x, bool squared) {
    Wide one = 1 - (Wide){0};
#ifdef __FMA__
    // Hiding the constant keeps the FMA, so that the multipliers add while the adders convert.
    __asm__("" : "+x"(one));
#endif
    return sum + x * (squared ? x : one);
}

// With `in_pairs`, the even and the odd columns have separate totals, as complex numbers need.
INLINE void add_runs(double *totals, const char *tile, int64_t row_stride, int64_t rows,
                     int64_t columns, bool squared, bool in_pairs) {
    for (int64_t row = 0; row < rows; row++, tile += row_stride) {
        const float *xs = (const float *)tile;
        Wide sums[SUM_CHAINS] = {0};
        int64_t i = 0;
        for (; i + SUM_CHAINS * WIDE_LANES <= columns; i += SUM_CHAINS * WIDE_LANES) {
            _Pragma("GCC unroll 8") for (int chain = 0; chain < SUM_CHAINS; chain++) {
                const float *from = xs + i + chain * WIDE_LANES;
                if (chain * WIDE_LANES % 16 == 0) __builtin_prefetch(from + READ_AHEAD);
                sums[chain] = add_term(sums[chain], load_widened(from), squared);
            }
        }
        Wide last = {0};
        for (; i + WIDE_LANES <= columns; i += WIDE_LANES)
            last = add_term(last, load_widened(xs + i), squared);
        last += ((sums[0] + sums[1]) + (sums[2] + sums[3])) +
                ((sums[4] + sums[5]) + (sums[6] + sums[7]));
        if (in_pairs) {
            for (int lane = 0; lane < WIDE_LANES; lane++) totals[2 * row + lane % 2] += last[lane];
            for (; i < columns; i += 2) totals[2 * row] += xs[i], totals[2 * row + 1] += xs[i + 1];
            continue;
        }
        double rest = 0;
        for (; i < columns; i++) {
            rest += (double)xs[i] * (squared ? xs[i] : 1);
            __asm__ volatile("");  // Too short to be worth vectorising.
        }
        totals[row] += sum_wide_lanes(last) + rest;
    }
}

#define add_along(...) add_runs(__VA_ARGS__, false)

// Adds `count` rows, and prefetches the next `count`.
INLINE void add_rows(double *totals, const char *tile, int64_t row_stride, int count,
                     int64_t columns, bool squared) {
    int64_t i = 0;
    for (; i + 4 * WIDE_LANES <= columns; i += 4 * WIDE_LANES) {
        Wide *into = (Wide *)(totals + i), sums[4] = {into[0], into[1], into[2], into[3]};
        for (int row = 0; row < count; row++) {
            __builtin_prefetch((const float *)(tile + (row + count) * row_stride) + i, 0, 2);
            const float *xs = (const float *)(tile + row * row_stride) + i;
            _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) sums[k] =
                add_term(sums[k], load_widened(xs + k * WIDE_LANES), squared);
        }
        _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) into[k] = sums[k];
    }
    for (int row = 0; row < count && i < columns; row++) {
        const float *xs = (const float *)(tile + row * row_stride);
        for (int64_t j = i; j < columns; j++) totals[j] += (double)xs[j] * (squared ? xs[j] : 1);
    }
}

INLINE void add_across(double *totals, const char *tile, int64_t row_stride, int64_t rows,
                       int64_t columns, bool squared) {
    for (int64_t row = 0; row < rows; row += ROWS_AT_ONCE) {
        add_rows(totals, tile + row * row_stride, row_stride, smaller(ROWS_AT_ONCE, rows - row),
                 columns, squared);
    }
}

// The comparisons ignore NaN, so it is tested for separately.
INLINE void extreme_along(float *totals, const char *tile, int64_t row_stride, int64_t rows,
                          int64_t columns, bool largest) {
#define better(a, b) (largest ? vector_at_least(a, b) : vector_at_most(a, b))
    for (int64_t row = 0; row < rows; row++, tile += row_stride) {
        const float *xs = (const float *)tile;
        Vector best = splat(totals[row]);
        IntVector is_nan = {0};
        int64_t i = 0;
        for (; i + 2 * LANES <= columns; i += 2 * LANES) {
            __builtin_prefetch(xs + i + READ_AHEAD);
            Vector a = load(xs + i), b = load(xs + i + LANES);
            is_nan |= (a != a) | (b != b);
            best = better(best, better(a, b));
        }
        for (; i < columns; i += LANES) {
            Vector last = load_padded(xs + i, smaller(LANES, columns - i), xs[i]);
            is_nan |= last != last;
            best = better(best, last);
        }
        totals[row] = in_any_lane(is_nan) ? NAN
                      : largest           ? largest_lane(best)
                                          : -largest_lane(-best);
    }
#undef better
}

#define FOLD(name, general, variant)                                                   \
    static void name(void *totals, const char *tile, int64_t row_stride, int64_t rows, \
                     int64_t columns) {                                                \
        general(totals, tile, row_stride, rows, columns, variant);                     \
    }

FOLD(floats_along, add_along, false)
FOLD(floats_across, add_across, false)
FOLD(squares_along, add_along, true)
FOLD(squares_across, add_across, true)
FOLD(largest_along, extreme_along, true)
FOLD(smallest_along, extreme_along, false)

static void pairs_along(void *totals, const char *tile, int64_t row_stride, int64_t rows,
                        int64_t columns) {
    add_runs(totals, tile, row_stride, rows, 2 * columns, false, true);
}

static void pairs_across(void *totals, const char *tile, int64_t row_stride, int64_t rows,
                         int64_t columns) {
    floats_across(totals, tile, row_stride, rows, 2 * columns);
}
