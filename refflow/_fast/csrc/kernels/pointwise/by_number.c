// Arithmetic on dense rows of floats, each with a single number, as in `x - mean` or `2 * x`. The
// pointwise template would first fill a buffer with that number, which costs as much as the sum.
#include "kernels/common/dtypes.h"
#include "kernels/common/tiling.h"

enum { SHORTEST_ROW = 32 };
enum { RESULT, ROWS, NUMBERS };

// `is_first` says whether the number is the first operand.
typedef void (*NumberLoop)(char *const *data, int64_t count, bool is_first);

#define LOOP(name, T, operator)                                                              \
    static void by_number_##name##_##T(char *const *data, int64_t count, bool is_first) {    \
        T *results = (T *)data[RESULT], *xs = (T *)data[ROWS], number = *(T *)data[NUMBERS]; \
        if (is_first) {                                                                      \
            _Pragma("GCC ivdep") _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i++) \
                results[i] = number operator xs[i];                                          \
        } else {                                                                             \
            _Pragma("GCC ivdep") _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i++) \
                results[i] = xs[i] operator number;                                          \
        }                                                                                    \
    }                                                                                        \
    EXPORT_AS("by_number_" #name "_" #T, "", by_number_##name##_##T)
#define LOOPS(name, operator) LOOP(name, float32, operator) LOOP(name, float64, operator)

LOOPS(add, +)
LOOPS(sub, -)
LOOPS(mul, *)
LOOPS(div, /)

typedef struct {
    NumberLoop loop;
    bool is_first;
    Loop columns;
    Walk rows;
    char *data[3];
} Job;

// The range counts elements, and may begin and end within a row.
static Status compute_range(const void *context, Range range) {
    const Job *job = context;
    int64_t columns = job->columns.size, column = range.begin ? range.begin % columns : 0;
    Cursor cursor;
    seek(&cursor, &job->rows, range.begin ? range.begin / columns : 0);
    for (int64_t left = length(range); left > 0; advance(&cursor, &job->rows), column = 0) {
        char *at[3];
        for (int i = 0; i < 3; i++)
            at[i] = job->data[i] + cursor.offset[i] + column * job->columns.strides[i];
        int64_t count = smaller(left, columns - column);
        job->loop(at, count, job->is_first), left -= count;
    }
    return DONE;
}

static bool plan_rows(Job *job, const Array *result, const Array *x, const Array *y) {
    job->is_first = x->numel < y->numel;
    const Array *arrays[] = {result, job->is_first ? y : x, job->is_first ? x : y};
    Loops loops;
    loops_over(&loops, result, ALL_DIMS, arrays, 3);
    coalesce(&loops, RESULT);
    if (may_overlap(&loops)) return false;
    Loop columns = job->columns = take_loop(&loops, 0);
    for (int i = 0; i < 3; i++) job->data[i] = arrays[i]->data;
    start_walk(&job->rows);
    return (columns.size >= SHORTEST_ROW || !loops.count) && !columns.strides[NUMBERS] &&
           columns.strides[RESULT] == x->itemsize && columns.strides[ROWS] == x->itemsize &&
           extend_walk(&job->rows, loops.items, loops.count);
}

// Tensors: result, x, y. The variants are the pointwise loops, and then those of this file.
static Status arithmetic(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1),
                *y = tensor(arguments, 2);
    const Export *loop = arguments->variants[DTYPE_COUNT + result->dtype];
    Job job;
    if (!loop || x->dtype != result->dtype || y->dtype != result->dtype || x->numel == y->numel ||
        !plan_rows(&job, result, x, y))
        return apply_loop(arguments, (const Array *[]){result, x, y}, 3);
    if (arguments->dry_run) return DONE;
    job.loop = (NumberLoop)loop->address;
    return parallel_for(result->numel, task_elements(x->itemsize, 1), compute_range, &job);
}
EXPORT(arithmetic)
