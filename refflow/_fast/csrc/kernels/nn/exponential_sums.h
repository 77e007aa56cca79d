// The two passes over a contiguous line that softmax and its relatives share.
#pragma once

#include "kernels/math/functions.h"
#include "kernels/reductions/moments.h"

typedef enum { SOFTMAX, LOG_SOFTMAX, LOGSUMEXP } Form;

enum { COST_OF_EXP = 4, BLOCK = 8 * LANES };

// NaN is ignored here, because it propagates through the sum.
INLINE Real largest_of(const Real *xs, int64_t count) {
    Vector chains[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = splat(-INFINITY);
    int64_t i = 0;
    for (; i + CHAINS * LANES <= count; i += CHAINS * LANES) {
        for (int chain = 0; chain < CHAINS; chain++) {
            chains[chain] = vector_at_least(chains[chain], load(xs + i + chain * LANES));
        }
    }
    Vector all = vector_at_least(vector_at_least(chains[0], chains[1]),
                                 vector_at_least(chains[2], chains[3]));
    for (; i + LANES <= count; i += LANES) all = vector_at_least(all, load(xs + i));
    if (i < count) all = vector_at_least(all, load_padded(xs + i, count - i, -INFINITY));
    return largest_lane(all);
}

// The sum of exp(x - shift). For softmax, the terms are also written.
INLINE double exponentiate(Form form, Real *results, const Real *xs, int64_t count, Real shift) {
    int64_t whole = count - count % LANES;
    Wide sums = {0};
    for (int64_t i = 0; i < count;) {
        Vector block = {0};
        for (int64_t end = smaller(whole, i + BLOCK); i < end; i += LANES) {
            __builtin_prefetch(xs + count + i);  // Prefetch the next line during the arithmetic.
            Vector term = vector_decay(load(xs + i) - shift);
            if (form == SOFTMAX) store(results + i, term);
            if (form == LOG_SOFTMAX) __builtin_prefetch(results + i, 1);
            block += term;
        }
        if (i == whole && i < count) {
            Vector term = vector_decay(load_padded(xs + i, count - i, -INFINITY) - shift);
            if (form == SOFTMAX) store_lanes(results + i, term, count - i);
            block += term;
            i = count;
        }
        for (int at = 0; at < LANES; at += WIDE_LANES) sums += load_widened((Real *)&block + at);
    }
    return sum_wide_lanes(sums);
}
