// The entry points of the kernels that work along lines: see lines.h. The variants are the kernels.
#include "lines.h"

#include "kernels/common/finite.h"
#include "kernels/common/slices.h"

// Returns the memory order of `leader` if `dims` are adjacent in it, and otherwise an order with
// `dims` innermost.
static Order nesting(const Array *leader, uint32_t dims) {
    Order order = memory_order(leader);
    int stretches = 0;
    bool is_inside = false;
    for (int place = 0; place < leader->ndim; place++) {
        int dim = order.dims[place];
        if (leader->shape[dim] == 1) continue;
        stretches += dims >> dim & 1 && !is_inside;
        is_inside = dims >> dim & 1;
    }
    if (stretches <= 1) return order;

    Order moved;
    int inside = 0, outside = __builtin_popcount(dims);
    for (int place = 0; place < leader->ndim; place++) {
        int dim = order.dims[place];
        moved.dims[dims >> dim & 1 ? inside++ : outside++] = dim;
    }
    return moved;
}

typedef struct {
    uint32_t dims;
    Order order;
    DType dtype;     // That of the kernel.
    LinesPlan plan;  // It is complete except for its sizes.
} Request;

// Stages the operands and the result in one order, and runs the kernel.
static Status run_slice(const Arguments *arguments, const void *context) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    Request request = *(const Request *)context;
    uint32_t dims = request.dims;
    Order order = request.order;
    LinesPlan *plan = &request.plan;
    DType computed = request.dtype;
    const Export *kernel = arguments->variants[computed];
    if (!kernel) return DECLINED;
    plan->outer = plan->length = plan->inner = 1;
    for (int place = 0; place < x->ndim; place++) {
        int dim = order.dims[place];
        int64_t *size = plan->length > 1 ? &plan->outer : &plan->inner;
        *(dims >> dim & 1 ? &plan->length : size) *= x->shape[dim];
    }
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, result, WRITTEN, widened_dtype(result->dtype), &order);
    for (int i = 1; i < arguments->tensor_count; i++) {
        const Array *operand = tensor(arguments, i);  // It may hold indices.
        stage(&staging, operand, READ, operand->dtype == INT64 ? INT64 : computed, &order);
    }
    return run_staged(&staging, (Kernel)kernel->address, plan);
}

// Runs a request, for a result that has been given the rank of the operands.
static Status run_request(const Arguments *arguments, const Array *result, const Request *request) {
    Arguments ranked = *arguments;
    ranked.tensors[0].items = result;
    return run_in_slices(&ranked, (Slicing){"xxxx", ~request->dims}, run_slice, request);
}

static Status run_lines(const Arguments *arguments, const Array *result, uint32_t dims, Order order,
                        const LinesPlan *plan) {
    DType given = tensor(arguments, 1)->dtype;
    DType computed = arguments->variants[given] ? given : widened_dtype(given);
    return run_request(arguments, result, &(Request){dims, order, computed, *plan});
}

// Tensors: the result, and operands of its shape. Attributes: dims.
static Status map_lines(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (result->dtype != tensor(arguments, 1)->dtype) return DECLINED;
    uint32_t dims = dim_set(&arguments->attributes[0]);
    return run_lines(arguments, result, dims, nesting(result, dims), &(LinesPlan){0});
}
EXPORT(map_lines)

// The same for an int64 result of narrower integers.
static Status map_lines_widened(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    uint32_t dims = dim_set(&arguments->attributes[0]);
    return run_request(arguments, result, &(Request){dims, nesting(result, dims), INT64});
}
EXPORT(map_lines_widened)

// Like `map_lines`, for a result and an operand of one shape whose last dim holds the lines.
static Status map_rows(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (accumulator(result->dtype) != result->dtype) return DECLINED;
    return run_lines(arguments, result, 1u << (result->ndim - 1), row_major(result->ndim),
                     &(LinesPlan){0});
}
EXPORT(map_rows)

// Like `map_lines` for a dense result, but it declines afterwards unless that is finite.
static Status map_lines_if_finite(const Arguments *arguments) {
    Status status = map_lines(arguments);
    return status != DONE || arguments->dry_run || is_finite(tensor(arguments, 0)) ? status
                                                                                   : DECLINED;
}
EXPORT(map_lines_if_finite)

static Status map_lines_if_real_or_finite(const Arguments *arguments) {
    return (is_complex(tensor(arguments, 0)->dtype) ? map_lines_if_finite : map_lines)(arguments);
}
EXPORT(map_lines_if_real_or_finite)

// Tensors: result, x. Attributes: dims, and for a variance the degrees of freedom.
static Status reduce_lines(const Arguments *arguments) {
    const Array *x = tensor(arguments, 1);
    if (tensor(arguments, 0)->dtype != x->dtype) return DECLINED;
    uint32_t dims = dim_set(&arguments->attributes[0]);
    Array result;
    unsqueeze_reduced(&result, tensor(arguments, 0), x, dims);
    LinesPlan plan = {.freedom =
                          arguments->attribute_count > 1 ? arguments->attributes[1].real : 0};
    return run_lines(arguments, &result, dims, nesting(x, dims), &plan);
}
EXPORT(reduce_lines)

// Tensors: indices, x. Attributes: dims. An index over several dims counts in row-major order.
static Status find_extreme(const Arguments *arguments, bool largest) {
    const Array *x = tensor(arguments, 1);
    uint32_t dims = dim_set(&arguments->attributes[0]);
    Array indices;
    unsqueeze_reduced(&indices, tensor(arguments, 0), x, dims);
    Order order = arguments->attributes[0].count == 1 ? memory_order(x) : row_major(x->ndim);
    return run_lines(arguments, &indices, dims, order, &(LinesPlan){.descending = largest});
}

static Status argmax(const Arguments *arguments) { return find_extreme(arguments, true); }
EXPORT(argmax)

static Status argmin(const Arguments *arguments) { return find_extreme(arguments, false); }
EXPORT(argmin)

// Tensors: as many indices into each line as are wanted, x, and perhaps an operand shaped like the
// indices.
static Status find_indices(const Arguments *arguments, int dim, bool descending) {
    Array indices;
    assign(&indices, tensor(arguments, 0));
    if (!indices.ndim) unsqueeze(&indices, 0);
    LinesPlan plan = {.kept = indices.shape[dim], .descending = descending};
    return run_lines(arguments, &indices, 1u << dim, memory_order(tensor(arguments, 1)), &plan);
}

// The last attributes: dim, descending.
static Status argsort(const Arguments *arguments) {
    const Attribute *last = &arguments->attributes[arguments->attribute_count - 2];
    return find_indices(arguments, last[0].integer, last[1].integer);
}
EXPORT(argsort)

// Attributes: dim.
static Status index_of_rank(const Arguments *arguments) {
    return find_indices(arguments, arguments->attributes[0].integer, false);
}
EXPORT(index_of_rank)
