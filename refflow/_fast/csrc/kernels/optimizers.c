// One step of an elementwise optimizer, for all parameters at once.
//
// The parameters count as one long row, which threads share. A rule reads and writes each number
// once. 16-bit floats pass through float32 buffers, a chunk at a time.
#include <stdlib.h>
#include <tgmath.h>

#include "kernels/common/dtypes.h"
#include "kernels/pointwise/pointwise.h"

enum { BUFFERS = 3, ARRAYS = 2 + BUFFERS, GRAD = 1, CHUNK = 1024, TASK_NUMBERS = 1 << 15 };

typedef struct OptimizerPlan OptimizerPlan;

typedef void (*Rule)(const OptimizerPlan *plan, const double *numbers, char *const *arrays,
                     int64_t count);

// A parameter with its gradient and its buffers, all dense in one order.
typedef struct {
    int64_t end;           // The offset at which it would end if all parameters were concatenated.
    char *arrays[ARRAYS];  // NULL for a buffer that is switched off.
} Parameter;

struct OptimizerPlan {
    Rule rule;
    const double *numbers;
    Converter widen, narrow;  // For 16-bit floats. Otherwise NULL.
    int64_t itemsize, count;  // `count` is that of the numbers in all the parameters.
    Parameter *parameters;
    bool has_buffer[BUFFERS], nesterov;
};

#define SWEEP(buffers, a, b, c, ...)                                                        \
    _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {                              \
        T param = params[i], grad = sign * grads[i];                                        \
        __attribute__((unused)) T a = buffers > 0 ? as[i] : 0, b = buffers > 1 ? bs[i] : 0, \
                                  c = buffers > 2 ? cs[i] : 0;                              \
        grad += weight_decay * (weight_decay != 0 ? param : 0);                             \
        param *= shrink;                                                                    \
        __VA_ARGS__                                                                         \
        params[i] = param;                                                                  \
        if (buffers > 0) as[i] = a;                                                         \
        if (buffers > 1) bs[i] = b;                                                         \
        if (buffers > 2) cs[i] = c;                                                         \
    }

// A rule's last buffer is often switched off, so there is a second loop that skips it.
#define DEFINE_RULE(name, hyperparameters, constants, buffers, a, b, c, ...)                     \
    static void JOIN(name##_step, T)(const OptimizerPlan *plan, const double *numbers,           \
                                     char *const *arrays, int64_t count) {                       \
        const struct {                                                                           \
            double sign, weight_decay, shrink, UNWRAP hyperparameters;                           \
        } *h = (const void *)numbers;                                                            \
        const T sign = h->sign, weight_decay = h->weight_decay, shrink = h->shrink,              \
                UNWRAP constants;                                                                \
        const bool *has = plan->has_buffer;                                                      \
        __attribute__((unused)) const bool has_##a = has[0], has_##b = has[1], has_##c = has[2], \
                                           nesterov = plan->nesterov;                            \
        T *params = (T *)arrays[0], *grads = (T *)arrays[GRAD];                                  \
        T *as = (T *)arrays[2], *bs = (T *)arrays[3], *cs = (T *)arrays[4];                      \
        if (has[buffers - 1]) {                                                                  \
            SWEEP(buffers, a, b, c, __VA_ARGS__)                                                 \
        } else {                                                                                 \
            SWEEP(buffers - 1, a, b, c, __VA_ARGS__)                                             \
        }                                                                                        \
    }                                                                                            \
    EXPORT(JOIN(name##_step, T))

#define T float32
#include "shared/optimizer_rules.h"
#undef T
#define T float64
#include "shared/optimizer_rules.h"
#undef T

static void step_chunk(const OptimizerPlan *plan, char *const *own, double spare[][CHUNK],
                       int64_t count) {
    char *arrays[ARRAYS];
    for (int array = 0; array < ARRAYS; array++) {
        arrays[array] = own[array] && !plan->widen ? own[array] : (char *)spare[array];
        if (own[array] && plan->widen) plan->widen(arrays[array], 0, 4, own[array], 0, 2, 1, count);
    }
    plan->rule(plan, plan->numbers, arrays, count);
    for (int array = 0; plan->narrow && array < ARRAYS; array++) {
        if (!own[array] || array == GRAD) continue;
        plan->narrow(own[array], 0, 2, arrays[array], 0, 4, 1, count);
    }
}

static Status step_range(const void *context, Range chunks) {
    const OptimizerPlan *plan = context;
    Range range = {chunks.begin * CHUNK, smaller(chunks.end * CHUNK, plan->count)};
    _Alignas(CACHE_LINE) double spare[ARRAYS][CHUNK];
    size_t used = smaller(CHUNK, length(range)) * sizeof(double);
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        if (!plan->has_buffer[buffer]) memset(spare[2 + buffer], 0, used);  // Subnormals are slow.
    }
    const Parameter *parameter = plan->parameters;
    for (int64_t at = range.begin, start = 0, count; at < range.end; at += count) {
        while (parameter->end <= at) start = parameter++->end;
        count = smaller(CHUNK, smaller(parameter->end, range.end) - at);
        char *own[ARRAYS];
        for (int array = 0; array < ARRAYS; array++) {
            char *first = parameter->arrays[array];
            own[array] = first ? first + (at - start) * plan->itemsize : NULL;
        }
        step_chunk(plan, own, spare, count);
    }
    return DONE;
}

// Returns whether an array must be copied to match its parameter's layout. If so, describes the
// copy.
static bool needs_copy(Array *copy, const Array *array, const Array *parameter) {
    if (!array->numel || (is_contiguous(parameter) && is_contiguous(array))) return false;
    Order order = memory_order(parameter);
    if (is_dense_in(array, order)) return false;
    assign(copy, array), make_dense(copy, array->dtype, order);
    return true;
}

// Returns the bytes of the copies that it needs, or -1 if the kernel cannot take the lists.
static int64_t check_lists(const ArrayList *lists, int count, DType dtype) {
    int64_t bytes = 0;
    for (const ArrayList *list = lists; list < lists + count; list++) {
        if (list->count != lists->count && (list->count || list - lists <= GRAD)) return -1;
        for (int64_t i = 0; i < list->count; i++) {
            const Array *array = &list->items[i], *parameter = &lists->items[i];
            if (array->dtype != dtype || array->ndim != parameter->ndim) return -1;
            for (int dim = 0; dim < array->ndim; dim++) {
                if (array->shape[dim] != parameter->shape[dim]) return -1;
            }
            Array copy;
            if (!needs_copy(&copy, array, parameter)) continue;
            if (copy_array(&copy, array, true) != DONE || copy_array(array, &copy, true) != DONE)
                return -1;
            bytes += copy.numel * copy.itemsize;
        }
    }
    return bytes;
}

// Points the parameters at their arrays, or at copies of those in `memory`.
static void copy_in(Parameter *parameters, const ArrayList *lists, int count, char *memory) {
    for (int64_t i = 0, end = 0; i < lists->count; i++) {
        parameters[i] = (Parameter){end += lists->items[i].numel};
        for (int list = 0; list < count; list++) {
            if (!lists[list].count) continue;
            const Array *array = &lists[list].items[i];
            parameters[i].arrays[list] = array->data;
            Array copy;
            if (!memory || !needs_copy(&copy, array, &lists->items[i])) continue;
            parameters[i].arrays[list] = copy.data = memory;
            memory += copy.numel * copy.itemsize;
            copy_array(&copy, array, false);
        }
    }
}

static void copy_out(const Parameter *parameters, const ArrayList *lists, int count) {
    for (int list = 0; list < count; list++) {
        for (int64_t i = 0; list != GRAD && i < lists[list].count; i++) {
            Array copy;
            if (!needs_copy(&copy, &lists[list].items[i], &lists->items[i])) continue;
            copy.data = parameters[i].arrays[list];
            copy_array(&lists[list].items[i], &copy, false);
        }
    }
}

// Tensors: an unused result, the numbers, and lists of the parameters, of their gradients and of
// each kind of buffer. Attributes: for SGD, nesterov. The variants are the rule.
static Status optimizer_step(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *numbers = tensor(arguments, 1);
    const ArrayList *lists = &arguments->tensors[2];
    int count = arguments->tensor_count - 2;
    DType dtype = result->dtype, wide = accumulator(dtype);
    const Export *rule = arguments->variants[wide];
    if (!rule || !lists->count || numbers->dtype != FLOAT64 || !is_contiguous(numbers))
        return DECLINED;
    int64_t copied_bytes = check_lists(lists, count, dtype);
    if (copied_bytes < 0) return DECLINED;
    if (arguments->dry_run) return DONE;

    OptimizerPlan plan = {
        .rule = (Rule)rule->address,
        .numbers = (const double *)numbers->data,
        .widen = wide == dtype ? NULL : converter(dtype, wide),
        .narrow = wide == dtype ? NULL : converter(wide, dtype),
        .itemsize = result->itemsize,
        .parameters = malloc(lists->count * sizeof(Parameter)),
        .nesterov = arguments->attribute_count && arguments->attributes[0].integer,
    };
    for (int list = 2; list < count; list++) plan.has_buffer[list - 2] = lists[list].count;
    char *copies = copied_bytes ? take_block(copied_bytes) : NULL;
    bool has_memory = plan.parameters && (copies || !copied_bytes);
    if (has_memory) {
        memset(result->data, 0, result->itemsize);
        copy_in(plan.parameters, lists, count, copies);
        plan.count = plan.parameters[lists->count - 1].end;
        parallel_for(divide_up(plan.count, CHUNK), TASK_NUMBERS / CHUNK, step_range, &plan);
        if (copies) copy_out(plan.parameters, lists, count);
    }
    free(plan.parameters), return_block(copies);
    return has_memory ? DONE : OUT_OF_MEMORY;
}
EXPORT(optimizer_step)
