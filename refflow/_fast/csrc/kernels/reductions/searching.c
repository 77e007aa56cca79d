// Binary search, and membership in a few values.
#include "kernels/common/dtypes.h"
#include "kernels/common/slices.h"

enum { TOGETHER = 64, FEW_TESTS = 256 };

// Data: the results, the rows to search, the values. Each row has `each` values.
typedef struct {
    int64_t length, each, count;
    bool flag;  // `right` or `invert`.
} SearchPlan;

// Several searches take their steps together, so that none waits for its own loads.
#define SEARCH(T)                                                                               \
    static Status bisect_some_##T(const void *context, Range range) {                           \
        const Call *call = context;                                                             \
        const SearchPlan *plan = call->plan;                                                    \
        for (int64_t first = range.begin, count; first < range.end; first += count) {           \
            count =                                                                             \
                smaller(smaller(TOGETHER, range.end - first), plan->each - first % plan->each); \
            const T *row = (const T *)call->data[1] + first / plan->each * plan->length;        \
            const T *values = (const T *)call->data[2] + first;                                 \
            int64_t lows[TOGETHER], sizes[TOGETHER], right = plan->flag;                        \
            for (int64_t i = 0; i < count; i++) lows[i] = 0, sizes[i] = plan->length;           \
            for (int64_t left = plan->length; left; left /= 2) {                                \
                for (int64_t i = 0; i < count; i++) {                                           \
                    int64_t half = sizes[i] >> 1;                                               \
                    T met = row[smaller(lows[i] + half, plan->length - 1)];                     \
                    int64_t goes_left =                                                         \
                        (met > values[i]) | ((met == values[i]) & !right) | !sizes[i];          \
                    lows[i] += (half + 1) & (goes_left - 1);                                    \
                    sizes[i] = (sizes[i] - 1 + goes_left) >> 1;                                 \
                }                                                                               \
            }                                                                                   \
            memcpy((int64 *)call->data[0] + first, lows, count * sizeof *lows);                 \
        }                                                                                       \
        return DONE;                                                                            \
    }                                                                                           \
    EXPORT_AS("bisect_" #T, "", bisect_some_##T)                                                \
                                                                                                \
    static Status isin_some_##T(const void *context, Range range) {                             \
        const Call *call = context;                                                             \
        const SearchPlan *plan = call->plan;                                                    \
        const T *tests = (const T *)call->data[1];                                              \
        for (int64_t first = range.begin; first < range.end; first += TILE_SIZE) {              \
            const T *values = (const T *)call->data[2] + first;                                 \
            int64_t count = smaller(TILE_SIZE, range.end - first);                              \
            T found[TILE_SIZE] = {0};                                                           \
            for (int64_t test = 0; test < plan->length; test++) {                               \
                for (int64_t i = 0; i < count; i++)                                             \
                    found[i] = values[i] == tests[test] ? 1 : found[i];                         \
            }                                                                                   \
            boolean *results = (boolean *)call->data[0] + first, invert = plan->flag;           \
            for (int64_t i = 0; i < count; i++) results[i] = (found[i] != 0) ^ invert;          \
        }                                                                                       \
        return DONE;                                                                            \
    }                                                                                           \
    EXPORT_AS("isin_" #T, "", isin_some_##T)

SEARCH(int32)
SEARCH(int64)
SEARCH(float32)
SEARCH(float64)

typedef struct {
    SearchPlan plan;
    Task task;
} Search;

static Status run_search(const void *untyped, char *const *data) {
    const Search *search = untyped;
    return parallel_for(search->plan.count, grain_for(8), search->task,
                        &(Call){&search->plan, data});
}

static Status search(const Arguments *arguments, DType result, const Array *rows,
                     const Array *values, int64_t length) {
    DType dtype = widened_dtype(values->dtype);
    if (!arguments->variants[dtype] || rows->dtype != values->dtype) return DECLINED;
    Search search = {{length, values->numel / (rows->numel / length), values->numel,
                      arguments->attributes[0].integer},
                     arguments->variants[dtype]->address};
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, result);
    stage_contiguous(&staging, rows, READ, dtype), stage_contiguous(&staging, values, READ, dtype);
    return run_staged(&staging, run_search, &search);
}

static Status bisect_slice(const Arguments *arguments, const void *unused) {
    const Array *rows = tensor(arguments, 1);
    return search(arguments, INT64, rows, tensor(arguments, 2), rows->shape[rows->ndim - 1]);
}

// Tensors: result, rows, values. Attributes: right.
static Status bisect(const Arguments *arguments) {
    int ndim = tensor(arguments, 1)->ndim;
    Slicing slicing =
        ndim == 1 ? (Slicing){"x-x", ALL_DIMS} : (Slicing){"xxx", dims_before(ndim - 1)};
    return run_in_slices(arguments, slicing, bisect_slice, NULL);
}
EXPORT(bisect)

static Status isin_slice(const Arguments *arguments, const void *unused) {
    const Array *tests = tensor(arguments, 2);
    return search(arguments, BOOL, tests, tensor(arguments, 1), tests->numel);
}

// Tensors: result, values, tests. Attributes: invert.
static Status isin(const Arguments *arguments) {
    if (tensor(arguments, 2)->numel > FEW_TESTS) return DECLINED;
    return run_in_slices(arguments, (Slicing){"xx-", ALL_DIMS}, isin_slice, NULL);
}
EXPORT(isin)
