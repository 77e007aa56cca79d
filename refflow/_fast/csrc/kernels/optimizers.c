// One step of an elementwise optimizer, for all parameters at once.
//
// The parameters count as one long row, which threads share. A rule reads and writes each number
// once. 16-bit floats pass through float32 buffers, a chunk at a time.
#include <tgmath.h>

#include "dtypes.h"

enum { BUFFERS = 3, ARRAYS = 2 + BUFFERS, GRAD = 1, CHUNK = 1024, TASK_NUMBERS = 1 << 15 };

typedef void (*Rule)(const OptimizerPlan *plan, const double *numbers, char *const *arrays,
                     int64_t count);

#define UNWRAP(...) __VA_ARGS__
#define MAXIMUM(x, y) ((x) > (y) || (x) != (x) ? (x) : (y))
#define SIGN(x) ((x) > 0 ? 1 : (x) < 0 ? -1 : (x))
#define MOMENTS beta1 = n[1], rest1 = 1 - n[1], beta2 = n[2], rest2 = 1 - n[2], eps = n[3]
#define TRACK_MOMENTS a = beta1 * a + rest1 * g, b = beta2 * b + rest2 * g * g

#define SWEEP(buffers, ...)                                                                 \
    _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {                              \
        T p = ps[i], g = sign * gs[i];                                                      \
        __attribute__((unused)) T a = buffers > 0 ? as[i] : 0, b = buffers > 1 ? bs[i] : 0, \
                                  c = buffers > 2 ? cs[i] : 0;                              \
        g += decay * (decay != 0 ? p : 0);                                                  \
        p *= shrink;                                                                        \
        __VA_ARGS__                                                                         \
        ps[i] = p;                                                                          \
        if (buffers > 0) as[i] = a;                                                         \
        if (buffers > 1) bs[i] = b;                                                         \
        if (buffers > 2) cs[i] = c;                                                         \
    }

// A rule's last buffer is often switched off, and then costs nothing.
#define RULE(name, ...) RULE_(JOIN(JOIN(name, step), T), __VA_ARGS__)
#define RULE_(function, buffers, constants, ...)                                                \
    static void function(const OptimizerPlan *plan, const double *numbers, char *const *arrays, \
                         int64_t count) {                                                       \
        const double *n = numbers + 3;                                                          \
        const T sign = numbers[0], decay = numbers[1], shrink = numbers[2], UNWRAP constants;   \
        const int *has = plan->has_buffer;                                                      \
        __attribute__((unused)) const bool has_a = has[0], has_b = has[1], has_c = has[2],      \
                                           nesterov = plan->nesterov;                           \
        T *ps = (T *)arrays[0], *gs = (T *)arrays[GRAD];                                        \
        T *as = (T *)arrays[2], *bs = (T *)arrays[3], *cs = (T *)arrays[4];                     \
        if (has[buffers - 1]) {                                                                 \
            SWEEP(buffers, __VA_ARGS__)                                                         \
        } else {                                                                                \
            SWEEP(buffers - 1, __VA_ARGS__)                                                     \
        }                                                                                       \
    }                                                                                           \
    EXPORT(function)

#define T float32
#include "optimizer_rules.h"
#undef T
#define T float64
#include "optimizer_rules.h"
#undef T

static void step_chunk(const OptimizerPlan *plan, const double *numbers, char *const *own,
                       double spare[][CHUNK], int64_t count) {
    char *arrays[ARRAYS];
    for (int array = 0; array < ARRAYS; array++) {
        arrays[array] = own[array] && !plan->widen ? own[array] : (char *)spare[array];
        if (own[array] && plan->widen) plan->widen(arrays[array], 0, 4, own[array], 0, 2, 1, count);
    }
    ((Rule)plan->rule)(plan, numbers, arrays, count);
    for (int array = 0; plan->narrow && array < ARRAYS; array++) {
        if (!own[array] || array == GRAD) continue;
        plan->narrow(own[array], 0, 2, arrays[array], 0, 4, 1, count);
    }
}

static Status step_range(const void *context, Range range) {
    const Call *call = context;
    const OptimizerPlan *plan = call->plan;
    _Alignas(CACHE_LINE) double spare[ARRAYS][CHUNK];
    char *const *lists[ARRAYS], *const *next = call->data + 2;
    for (int array = 0; array < ARRAYS; array++) {
        bool is_on = array <= GRAD || plan->has_buffer[array - 2];
        lists[array] = is_on ? next : NULL;
        next += is_on ? plan->tensors : 0;
        if (!is_on) memset(spare[array], 0, sizeof spare[array]);  // Subnormals would be slow.
    }
    int64_t tensor = 0;
    for (int64_t at = range.begin, count; at < range.end; at += count) {
        while (plan->ends[tensor] <= at) tensor++;
        int64_t skipped = at - (tensor ? plan->ends[tensor - 1] : 0);
        count = smaller(CHUNK, smaller(plan->ends[tensor], range.end) - at);
        char *own[ARRAYS];
        for (int array = 0; array < ARRAYS; array++) {
            own[array] = lists[array] ? lists[array][tensor] + skipped * plan->itemsize : NULL;
        }
        step_chunk(plan, (const double *)call->data[1], own, spare, count);
    }
    return DONE;
}

// Data: an unused result, the numbers, all parameters, all gradients, then each kind of buffer.
static Status optimizer_step(const void *untyped, char *const *data) {
    const OptimizerPlan *plan = untyped;
    memset(data[0], 0, plan->itemsize);
    int64_t total = plan->ends[plan->tensors - 1];
    return parallel_for(total, TASK_NUMBERS, step_range, &(Call){plan, data});
}
EXPORT(optimizer_step)
