// Random numbers from the Mersenne Twister MT19937, as refflow/ops/random.py draws them.
//
// The stream is sequential, so one thread draws. A chunk at a time is worked out in float64 or
// int64, and then converted to the result's dtype. Data, for all kernels: the result, then the
// twister.
#include "elementary.h"

enum { WORDS = 624, SHIFT = 397, CHUNK = 512, NORMAL_BLOCK = 16 };

typedef struct {
    uint32_t words[WORDS];
    int position;
} Twister;

INLINE uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
    uint32_t joined = (word & 0x80000000) | (next & 0x7fffffff);
    return far ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
}

static void twist(uint32_t *w) {
    for (int i = 0; i < WORDS - SHIFT; i++) w[i] = twisted(w[i], w[i + 1], w[i + SHIFT]);
    for (int i = WORDS - SHIFT; i < WORDS - 1; i++) {
        w[i] = twisted(w[i], w[i + 1], w[i + SHIFT - WORDS]);
    }
    w[WORDS - 1] = twisted(w[WORDS - 1], w[0], w[SHIFT - 1]);
}

static void draw_words(Twister *twister, uint32_t *restrict to, int64_t count) {
    for (int64_t run; count > 0; count -= run, to += run, twister->position += run) {
        if ((unsigned)twister->position >= WORDS) twist(twister->words), twister->position = 0;
        run = smaller(count, WORDS - twister->position);
        const uint32_t *from = twister->words + twister->position;
        for (int64_t i = 0; i < run; i++) {
            uint32_t word = from[i];
            word ^= word >> 11;
            word ^= (word << 7) & 0x9d2c5680;
            word ^= (word << 15) & 0xefc60000;
            to[i] = word ^ (word >> 18);
        }
    }
}

// At most CHUNK numbers in [0, 1), from the low 24 bits of one word or the low 53 bits of two.
static void draw_fractions(Twister *twister, double *restrict to, int64_t count, bool wide) {
    uint32_t words[2 * CHUNK];
    draw_words(twister, words, wide ? 2 * count : count);
    for (int64_t i = 0; !wide && i < count; i++) to[i] = (int32_t)(words[i] & 0xffffff) * 0x1p-24;
    for (int64_t i = 0; wide && i < count;
         i++) {  // Only signed 32-bit integers convert in vectors.
        int32_t high = words[2 * i] & 0x1fffff, low = words[2 * i + 1] ^ 0x80000000;
        to[i] = high * 0x1p-21 + (low * 0x1p-53 + 0x1p-22);
    }
}

INLINE char *deliver(const DrawPlan *plan, char *result, int64_t at, const void *values,
                     int64_t count) {
    char *to = result + at * plan->itemsize;
    plan->store(to, 0, plan->itemsize, values, 0, 8, 1, count);
    return to;
}

#define FOR_CHUNKS(at, count, total) \
    for (int64_t at = 0, count; (count = smaller(CHUNK, (total) - at)) > 0; at += count)

// Scales and shifts with two roundings, as NumPy does: the barrier keeps them from being fused.
INLINE void rescale(double *values, int64_t count, double scale, double shift) {
    for (int64_t i = 0; i < count; i++) values[i] *= scale;
    __asm__ volatile("" : : "r"(values) : "memory");
    for (int64_t i = 0; i < count; i++) values[i] += shift;
}

// A value that rounds to the end of the range becomes its start.
static Status uniform(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    double values[CHUNK], first = plan->first, beyond = plan->beyond;
    bool is_plain = plan->scale == 1 && plan->shift == 0 && plan->itemsize >= 4 << plan->wide;
    FOR_CHUNKS(at, count, plan->count) {
        draw_fractions((Twister *)data[1], values, count, plan->wide);
        if (!is_plain) rescale(values, count, plan->scale, plan->shift);
        const char *stored = deliver(plan, data[0], at, values, count);
        if (is_plain) continue;
        plan->reload((char *)values, 0, 8, stored, 0, plan->itemsize, 1, count);
        int64_t reached = 0;
        for (int64_t i = 0; i < count; i++) reached += values[i] == beyond;
        if (!reached) continue;
        for (int64_t i = 0; i < count; i++) values[i] = values[i] == beyond ? first : values[i];
        deliver(plan, data[0], at, values, count);
    }
    return DONE;
}
EXPORT(uniform)

// Ones where a fraction is below `beyond`.
static Status below(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    double values[CHUNK], beyond = plan->beyond;
    FOR_CHUNKS(at, count, plan->count) {
        draw_fractions((Twister *)data[1], values, count, plan->wide);
        for (int64_t i = 0; i < count; i++) values[i] = values[i] < beyond ? 1 : 0;
        deliver(plan, data[0], at, values, count);
    }
    return DONE;
}
EXPORT(below)

// -2 log(x) for x in (0, 1], from x = 2^n m and the series of log m = 2 atanh((m - 1) / (m + 1)).
INLINE double squared_radius(double x) {
    uint64_t shifted = float64_bits(x) + (float64_bits(1) - float64_bits(M_SQRT1_2));
    double n = float64_from_bits(float64_bits(0x1p52) | shifted >> 52) - (0x1p52 + 1023);
    double m = float64_from_bits((shifted & (UINT64_MAX >> 12)) + float64_bits(M_SQRT1_2));
    double s = (m - 1) / (m + 1), z = s * s;
    double series = POLYNOMIAL(z, 1., 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13, 1. / 15,
                               1. / 17, 1. / 19);
    return 0 - (2 * M_LN2 * n + 4 * s * series);
}

// Box and Muller's method, to a few ulp of float64. The angle is reduced by quarter turns.
INLINE void box_muller(double *first, double *second) {
    const double quarter_high = 0x1.921fb544p0, quarter_low = 0x1.0b4611a626331p-34;
    double radius = sqrt(squared_radius(1 - *first));
    double rounded = 4 * *second + ROUNDER_64, turns = rounded - ROUNDER_64;
    double angle = float64_from_bits(float64_bits(2 * M_PI * *second) & INT64_MAX);  // Not fused.
    double r = (angle - turns * quarter_high) - turns * quarter_low, z = r * r;
    double sine = r * POLYNOMIAL(z, 1., -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                                 1. / 6227020800, -1. / 1307674368000);
    double cosine = POLYNOMIAL(z, 1., -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                               1. / 479001600, -1. / 87178291200, 1. / 20922789888000);
    uint64_t quarter = float64_bits(rounded);
    double x = quarter & 1 ? sine : cosine, y = quarter & 1 ? cosine : sine;
    *first = radius * float64_from_bits(float64_bits(x) ^ ((quarter + 1) & 2) << 62);
    *second = radius * float64_from_bits(float64_bits(y) ^ (quarter & 2) << 62);
}

static void draw_normal_blocks(const DrawPlan *plan, char *const *data, int64_t at, int64_t count) {
    enum { HALF = NORMAL_BLOCK / 2 };
    double values[CHUNK], first[CHUNK / 2], second[CHUNK / 2];
    draw_fractions((Twister *)data[1], values, count, plan->wide);
    for (int64_t i = 0; i < count / 2; i += HALF) {
        memcpy(first + i, values + 2 * i, sizeof(double[HALF]));
        memcpy(second + i, values + 2 * i + HALF, sizeof(double[HALF]));
    }
    for (int64_t i = 0; i < count / 2; i++) box_muller(&first[i], &second[i]);
    for (int64_t i = 0; i < count / 2; i += HALF) {
        memcpy(values + 2 * i, first + i, sizeof(double[HALF]));
        memcpy(values + 2 * i + HALF, second + i, sizeof(double[HALF]));
    }
    rescale(values, count, plan->scale, plan->shift);
    deliver(plan, data[0], at, values, count);
}

// Each half of a block pairs up with the other. A last, partial block is drawn again whole.
static Status normal(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    int64_t partial = plan->count % NORMAL_BLOCK;
    FOR_CHUNKS(at, count, plan->count - partial) draw_normal_blocks(plan, data, at, count);
    if (!partial) return DONE;
    double unused[NORMAL_BLOCK];
    if (plan->itemsize > 2) draw_fractions((Twister *)data[1], unused, partial, plan->wide);
    draw_normal_blocks(plan, data, plan->count - NORMAL_BLOCK, NORMAL_BLOCK);
    return DONE;
}
EXPORT(normal)

// A range of 0 is that of all 64 bits.
static Status integers(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    uint32_t words[2 * CHUNK];
    uint64_t values[CHUNK], range = plan->range, low = plan->low;
    FOR_CHUNKS(at, count, plan->count) {
        draw_words((Twister *)data[1], words, plan->wide ? 2 * count : count);
        for (int64_t i = 0; i < count; i++) {
            uint64_t word = plan->wide ? (uint64_t)words[2 * i] << 32 | words[2 * i + 1] : words[i];
            bool is_short = (word | range) >> 32 == 0;  // A shorter division is quicker.
            values[i] = low + (!range     ? word
                               : is_short ? (uint32_t)word % (uint32_t)range
                                          : word % range);
        }
        deliver(plan, data[0], at, values, count);
    }
    return DONE;
}
EXPORT(integers)

// Fisher and Yates's shuffle, into int64. The count is below 2^32.
static Status permutation(const void *untyped, char *const *data) {
    int64_t n = ((const DrawPlan *)untyped)->count, *order = (int64_t *)data[0];
    uint32_t words[CHUNK];
    for (int64_t i = 0; i < n; i++) order[i] = i;
    FOR_CHUNKS(at, count, n - 1) {
        draw_words((Twister *)data[1], words, count);
        for (int64_t i = at; i < at + count; i++) {
            int64_t j = i + words[i - at] % (uint32_t)(n - i), swapped = order[i];
            order[i] = order[j];
            order[j] = swapped;
        }
    }
    return DONE;
}
EXPORT(permutation)
