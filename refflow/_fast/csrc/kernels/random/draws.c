// Random numbers from the Mersenne Twister MT19937, as refflow/ops/random/uniform_and_normal.py
// draws them.
//
// The stream is sequential, so one thread draws. A chunk at a time is worked out in float64 or
// int64, and then converted to the result's dtype. The result is a kernel's only data.
#include "kernels/common/staging.h"
#include "kernels/math/series.h"
#include "kernels/pointwise/pointwise.h"

enum { WORDS = 624, SHIFT = 397, CHUNK = 512, NORMAL_BLOCK = 16 };

typedef struct {
    uint32_t words[WORDS];
    int position;
} Twister;

typedef struct {
    Twister *twister;
    Converter store, reload;  // From the type that is drawn to the result's, and back.
    int64_t count, itemsize;
    bool wide;  // Whether a draw takes two words.
    double scale, shift, first, beyond;
    int64_t low;
    uint64_t range;
} DrawPlan;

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
static Status draw_uniform(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    double values[CHUNK], first = plan->first, beyond = plan->beyond;
    bool is_plain = plan->scale == 1 && plan->shift == 0 && plan->itemsize >= 4 << plan->wide;
    FOR_CHUNKS(at, count, plan->count) {
        draw_fractions(plan->twister, values, count, plan->wide);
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

// Writes 1 where a uniform draw is below `beyond`, and 0 elsewhere.
static Status draw_below(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    double values[CHUNK], beyond = plan->beyond;
    FOR_CHUNKS(at, count, plan->count) {
        draw_fractions(plan->twister, values, count, plan->wide);
        for (int64_t i = 0; i < count; i++) values[i] = values[i] < beyond ? 1 : 0;
        deliver(plan, data[0], at, values, count);
    }
    return DONE;
}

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

// The Box-Muller transform, to a few ulp of float64. The angle is reduced by quarter turns.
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
    draw_fractions(plan->twister, values, count, plan->wide);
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

// The two halves of a block pair up. A partial last block is drawn again whole.
static Status draw_normal(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    int64_t partial = plan->count % NORMAL_BLOCK;
    FOR_CHUNKS(at, count, plan->count - partial) draw_normal_blocks(plan, data, at, count);
    if (!partial) return DONE;
    double unused[NORMAL_BLOCK];
    if (plan->itemsize > 2) draw_fractions(plan->twister, unused, partial, plan->wide);
    draw_normal_blocks(plan, data, plan->count - NORMAL_BLOCK, NORMAL_BLOCK);
    return DONE;
}

// A range of 0 stands for 2^64.
static Status draw_integers(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    uint32_t words[2 * CHUNK];
    uint64_t values[CHUNK], range = plan->range, low = plan->low;
    FOR_CHUNKS(at, count, plan->count) {
        draw_words(plan->twister, words, plan->wide ? 2 * count : count);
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

// The Fisher-Yates shuffle, into int64. The count is below 2^32.
static Status draw_permutation(const void *untyped, char *const *data) {
    const DrawPlan *plan = untyped;
    int64_t n = plan->count, *order = (int64_t *)data[0];
    uint32_t words[CHUNK];
    for (int64_t i = 0; i < n; i++) order[i] = i;
    FOR_CHUNKS(at, count, n - 1) {
        draw_words(plan->twister, words, count);
        for (int64_t i = at; i < at + count; i++) {
            int64_t j = i + words[i - at] % (uint32_t)(n - i), swapped = order[i];
            order[i] = order[j];
            order[j] = swapped;
        }
    }
    return DONE;
}

// The entry points. Their first attribute is the layout in whose memory order the numbers are
// drawn, which the result need not have. The last is the twister's address.

static Status draw(const Arguments *arguments, DType drawn, Kernel kernel, DrawPlan *plan) {
    const Array *result = tensor(arguments, 0);
    const Attribute *strides = &arguments->attributes[0];
    if (strides->count != result->ndim) return DECLINED;
    Array wanted;
    assign(&wanted, result);
    memcpy(wanted.strides, strides->items, result->ndim * sizeof *wanted.strides);
    Order order = memory_order(&wanted);

    plan->twister = (Twister *)arguments->attributes[arguments->attribute_count - 1].integer;
    plan->count = result->numel, plan->itemsize = result->itemsize;
    plan->store = converter(drawn, result->dtype), plan->reload = converter(result->dtype, drawn);
    if (!plan->store || !plan->reload) return DECLINED;
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, result, WRITTEN, result->dtype, &order);
    return run_staged(&staging, kernel, plan);
}

static double rounded_to(DType dtype, double value) {
    char stored[sizeof value];
    converter(FLOAT64, dtype)(stored, 0, itemsize_of(dtype), (char *)&value, 0, sizeof value, 1, 1);
    converter(dtype, FLOAT64)((char *)&value, 0, sizeof value, stored, 0, itemsize_of(dtype), 1, 1);
    return value;
}

// Attributes: low, high.
static Status uniform(const Arguments *arguments) {
    DType dtype = tensor(arguments, 0)->dtype, wide = accumulator(dtype);
    if (!is_floating(dtype)) return DECLINED;
    double low = arguments->attributes[1].real, high = arguments->attributes[2].real;
    DrawPlan plan = {.wide = dtype == FLOAT64, .shift = rounded_to(wide, low)};
    plan.scale = rounded_to(wide, rounded_to(wide, high) - plan.shift);
    plan.first = rounded_to(dtype, low), plan.beyond = rounded_to(dtype, high);
    return draw(arguments, FLOAT64, draw_uniform, &plan);
}
EXPORT(uniform)

// Attributes: double.
static Status unit_draws(const Arguments *arguments) {
    DrawPlan plan = {.wide = arguments->attributes[1].integer, .scale = 1, .beyond = 1};
    return draw(arguments, FLOAT64, draw_uniform, &plan);
}
EXPORT(unit_draws)

// Attributes: p.
static Status dropout_mask(const Arguments *arguments) {
    DrawPlan plan = {.wide = true, .beyond = 1 - arguments->attributes[1].real};
    return draw(arguments, FLOAT64, draw_below, &plan);
}
EXPORT(dropout_mask)

// Attributes: low, the size of the range, bits.
static Status integers(const Arguments *arguments) {
    const Attribute *attributes = arguments->attributes;
    DrawPlan plan = {.wide = attributes[3].integer == 64, .low = attributes[1].integer};
    plan.range = attributes[2].integer;
    return draw(arguments, INT64, draw_integers, &plan);
}
EXPORT(integers)

// Attributes: only n and the twister's address.
static Status permutation(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (result->numel > UINT32_MAX) return DECLINED;
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, result, WRITTEN, INT64);
    DrawPlan plan = {(Twister *)arguments->attributes[1].integer, .count = result->numel};
    return run_staged(&staging, draw_permutation, &plan);
}
EXPORT(permutation)

// Samplers that reject some of their draws, or keep a spare one, take one number at a time.

typedef struct {
    Twister *twister;
    double *spare_normal;  // It is NaN if there is none.
    int64_t count;
    bool is_float32;
} RejectionPlan;

static double next_uniform(const RejectionPlan *plan) {
    double fraction;
    draw_fractions(plan->twister, &fraction, 1, true);
    return fraction;
}

static double next_normal(const RejectionPlan *plan) {
    double spare = *plan->spare_normal;
    *plan->spare_normal = NAN;
    if (spare == spare) return spare;
    double angle = 2 * M_PI * next_uniform(plan), radius = sqrt(-2 * log1p(-next_uniform(plan)));
    *plan->spare_normal = radius * sin(angle);
    return radius * cos(angle);
}

typedef struct {
    DrawPlan draws;
    double *spare_normal;
} PairPlan;

static Status draw_normal_pairs(const void *untyped, char *const *data) {
    const PairPlan *plan = untyped;
    RejectionPlan stream = {plan->draws.twister, plan->spare_normal};
    double values[CHUNK];
    FOR_CHUNKS(at, count, plan->draws.count) {
        for (int64_t i = 0; i < count; i++) values[i] = next_normal(&stream);
        rescale(values, count, plan->draws.scale, plan->draws.shift);
        deliver(&plan->draws, data[0], at, values, count);
    }
    return DONE;
}

// Attributes: mean, std, in_blocks, the address of the spare normal. It declines float64, where its
// logarithm and sine might differ from the reference's in the last bits, because a seed must give
// the same result on both.
static Status normal(const Arguments *arguments) {
    const Attribute *attributes = arguments->attributes;
    if (tensor(arguments, 0)->dtype == FLOAT64) return DECLINED;
    PairPlan plan = {{.scale = attributes[2].real, .shift = attributes[1].real},
                     (double *)attributes[4].integer};
    return draw(arguments, FLOAT64, attributes[3].integer ? draw_normal : draw_normal_pairs,
                &plan.draws);
}
EXPORT(normal)

static double marsaglia_tsang(const RejectionPlan *plan, double d) {
    for (;;) {
        double x = next_normal(plan), root = 1 + x / sqrt(9 * d);
        if (!(root > 0)) continue;
        double v = root * root * root, u = 1 - next_uniform(plan), square = x * x;
        if (u < 1 - 0.0331 * square * square || log(u) < square / 2 + d * (1 - v + log(v)))
            return d * v;
    }
}

// Data: the logarithms of the draws, and the shapes, both in float64.
static Status draw_log_gammas(const void *untyped, char *const *data) {
    const RejectionPlan *plan = untyped;
    double *logs = (double *)data[0];
    for (int64_t i = 0; i < plan->count; i++) {
        double a = ((const double *)data[1])[i];
        logs[i] = a == a ? -INFINITY : NAN;
        if (!(a > 0)) continue;
        double excess = plan->is_float32 ? (float)a + (a < 1) - 1.0f / 3 : a + (a < 1) - 1.0f / 3;
        double shrink = a < 1 ? log(1 - next_uniform(plan)) / a : 0;
        logs[i] = log(marsaglia_tsang(plan, excess)) + shrink;
    }
    return DONE;
}

// Attributes: the addresses of the twister and of its spare normal.
static Status log_gamma_draws(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *shapes = tensor(arguments, 1);
    RejectionPlan plan = {(Twister *)arguments->attributes[0].integer,
                          (double *)arguments->attributes[1].integer, result->numel,
                          shapes->dtype == FLOAT32};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, result, WRITTEN, FLOAT64);
    stage_contiguous(&staging, shapes, READ, FLOAT64);
    return run_staged(&staging, draw_log_gammas, &plan);
}
EXPORT(log_gamma_draws)

// Tensors: result, fraction, p. It stores `fraction < p` in any dtype. The variants are that
// comparison's loop.
static Status bernoulli(const Arguments *arguments) {
    const Array *arrays[] = {tensor(arguments, 0), tensor(arguments, 1), tensor(arguments, 2)};
    const DType wide[] = {BOOL, arrays[1]->dtype, arrays[1]->dtype};
    PointwisePlan plan;
    plan.loop = find_loop(arguments->variants, wide, 3);
    if (!plan.loop || !plan_pointwise(&plan, arrays, wide, 3, 1)) return DECLINED;
    char *data[MAX_OPERANDS] = {arrays[0]->data, arrays[1]->data, arrays[2]->data};
    return arguments->dry_run ? DONE : run_pointwise(&plan, data);
}
EXPORT(bernoulli)
