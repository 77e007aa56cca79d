// The entry points of `matmul` and `linear`, which choose an algorithm for the dtype and the shape.
// Their variants are the loops of `mul`, for outer products.
#include "dot_products.h"
#include "kernels/common/staging.h"
#include "kernels/pointwise/pointwise.h"
#include "matmul.h"

// The copy of `multiply_arrays` that is compiled for float64.
#define WITH_SUFFIX(suffix) JOIN_(multiply_arrays, suffix)
#define multiply_doubles WITH_SUFFIX(JOIN(ISA, float64))
typeof(multiply_arrays) multiply_doubles;

// Views a complex array with contiguous rows as real, with twice as many columns.
static void interleave(Array *real, const Array *given) {
    assign(real, given), view_as_real(real), real->ndim--;
    real->shape[real->ndim - 1] *= 2, real->strides[real->ndim - 1] = 1;
}

typedef struct {
    const Arguments *arguments;
    const Array *c, *a, *b, *bias;
} ComplexProduct;

// Fills the second of each pair of rows with i times the first.
#define TURN_ROWS(T)                                                                            \
    static Status turn_##T(const void *context, Range rows) {                                   \
        const Array *pairs = context;                                                           \
        int64_t width = 2 * pairs->shape[pairs->ndim - 1];                                      \
        for (int64_t row = rows.begin; row < rows.end; row++) {                                 \
            T *restrict from = (T *)pairs->data + 2 * row * width, *restrict to = from + width; \
            for (int64_t i = 0; i < width; i += 2) to[i] = -from[i + 1], to[i + 1] = from[i];   \
        }                                                                                       \
        return DONE;                                                                            \
    }

TURN_ROWS(float)
TURN_ROWS(double)

// One real product does it. With the parts of A and C interleaved as they lie, row 2k of the real B
// is row k of the complex one, and row 2k + 1 is i times that.
static Status multiply_as_real(const void *untyped, char *const *data) {
    const ComplexProduct *job = untyped;
    int rows = job->b->ndim - 2;
    Array doubled, every_other, c, a, b, bias;
    assign(&doubled, job->b), doubled.shape[rows] *= 2;
    make_dense(&doubled, job->b->dtype, row_major(doubled.ndim));
    if (!(doubled.data = take_block(doubled.numel * doubled.itemsize))) return OUT_OF_MEMORY;
    assign(&every_other, &doubled);
    every_other.shape[rows] /= 2, every_other.numel /= 2, every_other.strides[rows] *= 2;
    Status status = copy_array(&every_other, job->b, false);
    bool is_single = doubled.dtype == COMPLEX64;
    int64_t columns = doubled.shape[rows + 1];
    parallel_for(every_other.numel / columns, grain_for(columns),
                 is_single ? turn_float : turn_double, &doubled);

    interleave(&c, job->c), interleave(&a, job->a), interleave(&b, &doubled);
    if (job->bias) interleave(&bias, job->bias);
    if (status == DONE) {
        status = (is_single ? multiply_arrays : multiply_doubles)(job->arguments, &c, &a, &b,
                                                                  job->bias ? &bias : NULL);
    }
    return_block(doubled.data);
    return status;
}

static Status multiply_complex(const Arguments *arguments, const Array *c, const Array *a,
                               const Array *b, const Array *bias) {
    if (c->ndim > MAX_DIMS - 2 || a->dtype != c->dtype || b->dtype != c->dtype) return DECLINED;
    Staging staging;
    start_staging(&staging, arguments);
    ComplexProduct job = {arguments, .b = b};
    job.c = stage_contiguous(&staging, c, WRITTEN, c->dtype);
    job.a = stage_contiguous(&staging, a, READ, c->dtype);
    job.bias = stage_contiguous(&staging, bias, READ, c->dtype);
    return run_staged(&staging, multiply_as_real, &job);
}

enum { LONG_DOT = 256 };

static Status multiply_any(const Arguments *arguments, const Array *c, const Array *a,
                           const Array *b, const Array *bias) {
    int64_t rows = c->shape[c->ndim - 2], columns = c->shape[c->ndim - 1];
    if (a->shape[a->ndim - 1] == 1 && !bias)
        return apply_loop(arguments, (const Array *[]){c, a, b}, 3);
    if (is_floating(c->dtype) && (rows * columns > 1 || a->shape[a->ndim - 1] < LONG_DOT)) {
        return (c->dtype == FLOAT64 ? multiply_doubles : multiply_arrays)(arguments, c, a, b, bias);
    }
    if (real_part(c->dtype) != c->dtype && smaller(rows, columns) > 1) {
        return multiply_complex(arguments, c, a, b, bias);
    }
    return multiply_by_dots(arguments, c, a, b, bias);
}

// Tensors: result, a, b, each of two or more dims.
static Status matmul(const Arguments *arguments) {
    const Array *a = tensor(arguments, 1), *b = tensor(arguments, 2);
    return multiply_any(arguments, tensor(arguments, 0), a, b, NULL);
}
EXPORT(matmul)

// Tensors: result, x, weight, an optional bias.
static Status linear(const Arguments *arguments) {
    Array result, x, weight;
    assign(&result, tensor(arguments, 0)), assign(&x, tensor(arguments, 1));
    if (x.ndim == 1) unsqueeze(&result, 0), unsqueeze(&x, 0);
    transpose_matrices(&weight, tensor(arguments, 2));
    return multiply_any(arguments, &result, &x, &weight, tensor(arguments, 3));
}
EXPORT(linear)
