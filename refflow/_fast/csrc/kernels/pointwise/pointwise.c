// The entry points and the loops of pointwise primitives. template.h has the tiling scheme.
#include "pointwise.h"

#include "kernels/common/finite.h"
#include "kernels/common/runs.h"
#include "kernels/math/arithmetic.h"
#include "shared/formulas.h"
#include "shared/name_lists.h"
#include "template.h"

const Export *find_variant(const Export *const *variants, const DType *dtypes, int count) {
    DType computed = BOOL;  // The highest dtype. The signature says which the others must be.
    for (int i = 0; i < count; i++) computed = larger(computed, dtypes[i]);
    const Export *loop = variants[computed];
    if (!loop) return NULL;
    for (int i = 0; i < count; i++) {
        char letter = loop->signature[i];
        DType wanted = letter == 'B'   ? BOOL
                       : letter == 'I' ? INT64
                       : letter == 'i' ? INT32
                       : letter == 'R' ? real_part(computed)
                                       : computed;
        if (!letter || dtypes[i] != wanted) return NULL;
    }
    return loop->signature[count] ? NULL : loop;
}

Status apply_loop(const Arguments *arguments, const Array *const *arrays, int count) {
    char *data[MAX_OPERANDS] = {NULL};
    DType wide[MAX_OPERANDS];
    for (int i = 0; i < count; i++) data[i] = arrays[i]->data, wide[i] = arrays[i]->dtype;
    PointwisePlan plan;
    for (int i = 0; i < MAX_CONSTANTS; i++) {
        plan.constants[i] = i < arguments->attribute_count ? arguments->attributes[i].real : 0;
    }
    const Export *loop = find_variant(arguments->variants, wide, count);
    bool is_one_run = loop;
    for (int i = 0; i < count && is_one_run; i++) {
        is_one_run = arrays[i]->numel == arrays[0]->numel && is_contiguous(arrays[i]) &&
                     !arrays[i]->is_conjugate &&
                     arrays[i]->numel * arrays[i]->itemsize * loop->cost <= TASK_BYTES;
    }
    if (!loop) {  // Only halves.c has loops for 16-bit floats.
        for (int i = 0; i < count; i++) wide[i] = accumulator(wide[i]);
        if (!(loop = find_variant(arguments->variants, wide, count))) return DECLINED;
    }
    plan.loop = (PointwiseLoop)loop->address;
    if (is_one_run) {
        if (!arguments->dry_run) plan.loop(data, arrays[0]->numel, plan.constants);
        return DONE;
    }
    if (!plan_pointwise(&plan, arrays, wide, count, loop->cost)) return DECLINED;
    return arguments->dry_run ? DONE : run_pointwise(&plan, data);
}

static Status pointwise(const Arguments *arguments) {
    const Array *arrays[MAX_OPERANDS];
    for (int i = 0; i < arguments->tensor_count; i++) arrays[i] = tensor(arguments, i);
    return apply_loop(arguments, arrays, arguments->tensor_count);
}
EXPORT(pointwise)

// For a loop that gives NaN outside the domain that it covers. The call is then declined
// afterwards, so the result must not be an operand.
static Status pointwise_if_finite(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (!is_dense_in(result, memory_order(result))) return DECLINED;
    if (arguments->dry_run) return pointwise(arguments);
    for (int i = 1; i < arguments->tensor_count; i++) {
        if (tensor(arguments, i)->data == result->data) return DECLINED;
    }
    Status status = pointwise(arguments);
    return status != DONE || is_finite(result) ? status : DECLINED;
}
EXPORT(pointwise_if_finite)

static bool are_all_true(void *unused, const void *flags, int64_t count) {
    return !memchr(flags, 0, count);
}

// Like `pointwise`, but declines an integer divisor of 0, for which the reference raises.
static Status division(const Arguments *arguments) {
    const Array *divisor = tensor(arguments, 2);
    bool is_checked = !arguments->dry_run && !is_floating(divisor->dtype);
    return is_checked && !for_each_run(divisor, BOOL, are_all_true, NULL) ? DECLINED
                                                                          : pointwise(arguments);
}
EXPORT(division)

typedef struct {
    PointwiseLoop differ;
    const Array *x, *y;
} Comparison;

// Declines at the first difference, which also stops the other threads from taking more ranges.
static Status compare_runs(const void *context, Range range) {
    const Comparison *job = context;
    for (int64_t at = range.begin; at < range.end; at += TILE_SIZE) {
        char flags[TILE_SIZE];
        int64_t count = smaller(TILE_SIZE, range.end - at), offset = at * job->x->itemsize;
        job->differ((char *[]){flags, job->x->data + offset, job->y->data + offset}, count, NULL);
        if (memchr(flags, 1, count)) return DECLINED;
    }
    return DONE;
}

// Tensors: a bool, and two arrays of one shape. The variants are the loops of `ne`.
static Status all_equal(const Arguments *arguments) {
    const Array *x = tensor(arguments, 1), *y = tensor(arguments, 2);
    Comparison job = {find_loop(arguments->variants, (DType[]){BOOL, x->dtype, y->dtype}, 3), x, y};
    Order order = memory_order(x);
    if (!job.differ || !is_dense_in(x, order) || !is_dense_in(y, order)) return DECLINED;
    if (arguments->dry_run) return DONE;
    *tensor(arguments, 0)->data =
        compare_runs(&job, (Range){0, smaller(x->numel, TILE_SIZE)}) == DONE &&
        parallel_for(x->numel, task_elements(x->itemsize, 1), compare_runs, &job) == DONE;
    return DONE;
}
EXPORT(all_equal)

// Defines and exports the loop "pointwise_NAME_T". Its signature has a letter for the result and
// for each operand: T for the loop's type, B for bool, I for int64, i for int32, and R for a part
// of a complex T. The result may alias an operand.
#define LOOP(name, signature, Result, First, x, y, z, w, expression)                        \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                 \
                                          const double *constants) {                        \
        enum { OPERANDS = sizeof signature - 2 };                                           \
        Result *results = (Result *)data[0];                                                \
        const First *xs = (const First *)data[1];                                           \
        const T *ys = (const T *)data[OPERANDS > 1 ? 2 : 1];                                \
        const T *zs = (const T *)data[OPERANDS > 2 ? 3 : 1];                                \
        const T *ws = (const T *)data[OPERANDS > 3 ? 4 : 1];                                \
        _Pragma("GCC ivdep") _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i++) {  \
            First x = VALUE(xs[i]);                                                         \
            __attribute__((unused)) T y = VALUE(ys[i]), z = VALUE(zs[i]), w = VALUE(ws[i]); \
            results[i] = VALUE(expression);                                                 \
        }                                                                                   \
    }                                                                                       \
    EXPORT_AS(STRING(JOIN(pointwise_##name, T)), signature, JOIN(pointwise_##name, T))

#define UNARY(name, expression) LOOP(name, "TT", T, T, x, y, z, w, expression)
#define BINARY(name, expression) LOOP(name, "TTT", T, T, x, y, z, w, expression)
#define PREDICATE(name, expression) LOOP(name, "BT", boolean, T, x, y, z, w, expression)
#define COMPARISON(name, expression) LOOP(name, "BTT", boolean, T, x, y, z, w, expression)
#define EXPONENT(name, expression) LOOP(name, "iT", int32, T, x, y, z, w, expression)
#define SELECTION(name, expression) LOOP(name, "TBTT", T, boolean, x, y, z, w, expression)
#define SIGNATURE_2 "TTT"
#define SIGNATURE_3 "TTTT"
#define SIGNATURE_4 "TTTTT"
#define NAMED(name, operands, expression)                                                        \
    APPLY(LOOP, name, JOIN(SIGNATURE, COUNT_NAMES operands), T, T, FOUR_NAMES(unused, operands), \
          expression)

#define KERNELS "kernels/pointwise/pointwise_kernels.h"
#include "kernels/common/each_type.h"
