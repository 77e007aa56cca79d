// The entry points and the loops of pointwise primitives. template.h has the tiling scheme.
#include "pointwise.h"

#include "kernels/common/finite.h"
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

static bool has_zero(const Array *integers) {
    Loops loops;
    loops_over(&loops, integers, ALL_DIMS, &integers, 1);
    coalesce(&loops, 0);
    Loop row = take_loop(&loops, 0);
    Walk rows;
    start_walk(&rows);
    if (!extend_walk(&rows, loops.items, loops.count)) return true;
    Converter to_bools = converter(integers->dtype, BOOL);
    if (!to_bools) return true;
    Cursor cursor;
    seek(&cursor, &rows, 0);
    for (int64_t i = 0; i < rows.count; i++, advance(&cursor, &rows)) {
        for (int64_t done = 0; done < row.size; done += TILE_SIZE) {
            char flags[TILE_SIZE];
            int64_t count = smaller(TILE_SIZE, row.size - done);
            const char *start = integers->data + cursor.offset[0] + done * row.strides[0];
            to_bools(flags, 0, 1, start, 0, row.strides[0], 1, count);
            if (memchr(flags, 0, count)) return true;
        }
    }
    return false;
}

// Like `pointwise`, but only for dtypes that have a loop of their own, and not for 16-bit floats.
static Status pointwise_unwidened(const Arguments *arguments) {
    DType dtype = tensor(arguments, 0)->dtype;
    return accumulator(dtype) == dtype ? pointwise(arguments) : DECLINED;
}
EXPORT(pointwise_unwidened)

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

// Like `pointwise`, but declines an integer divisor of 0, for which the reference raises.
static Status division(const Arguments *arguments) {
    const Array *divisor = tensor(arguments, 2);
    bool is_checked = !arguments->dry_run && !is_floating(divisor->dtype);
    return is_checked && has_zero(divisor) ? DECLINED : pointwise(arguments);
}
EXPORT(division)

// Defines and exports the loop "pointwise_NAME_T". Its signature has a letter for the result and
// for each operand: T for the loop's type, B for bool, I for int64, and R for a part of a complex
// T. The result may alias an operand.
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
#define SELECTION(name, expression) LOOP(name, "TBTT", T, boolean, x, y, z, w, expression)
#define SIGNATURE_2 "TTT"
#define SIGNATURE_3 "TTTT"
#define SIGNATURE_4 "TTTTT"
#define NAMED(name, operands, expression)                                                        \
    APPLY(LOOP, name, JOIN(SIGNATURE, COUNT_NAMES operands), T, T, FOUR_NAMES(unused, operands), \
          expression)

#define KERNELS "kernels/pointwise/pointwise_kernels.h"
#include "kernels/common/each_type.h"
