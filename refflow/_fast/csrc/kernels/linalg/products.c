// The entry points of `matmul` and `linear`, which choose an algorithm for the dtype and the shape.
// Their variants are the loops of `mul`, for outer products.
#include "dot_products.h"
#include "kernels/pointwise/pointwise.h"
#include "matmul.h"

// The copies of matmul.h's functions that are compiled for float64.
#define REALS_WITH(suffix) JOIN_(multiply_arrays, suffix)
#define COMPLEX_WITH(suffix) JOIN_(multiply_complex, suffix)
#define multiply_doubles REALS_WITH(JOIN(ISA, float64))
#define multiply_complex_doubles COMPLEX_WITH(JOIN(ISA, float64))
typeof(multiply_arrays) multiply_doubles, multiply_complex_doubles;

enum { LONG_DOT = 256, FEW_DOTS = 16 };

static Status multiply_any_complex(const Arguments *arguments, const Array *c, const Array *a,
                                   const Array *b, const Array *bias) {
    int64_t rows = c->shape[c->ndim - 2], columns = c->shape[c->ndim - 1];
    bool has_runs = a->strides[a->ndim - 1] == 1 && b->strides[b->ndim - 2] == 1;
    if (rows * columns == 1 ||
        (has_runs && (smaller(rows, columns) == 1 || rows * columns <= FEW_DOTS))) {
        return multiply_by_dots(arguments, c, a, b, bias);
    }
    Array transposed[3];
    if (columns == 1 && !bias) {  // As the second operand, the matrix may have any strides.
        transpose_matrices(&transposed[0], c), c = &transposed[0];
        transpose_matrices(&transposed[1], b), transpose_matrices(&transposed[2], a);
        a = &transposed[1], b = &transposed[2];
    }
    return (c->dtype == COMPLEX64 ? multiply_complex : multiply_complex_doubles)(arguments, c, a, b,
                                                                                 bias);
}

static Status multiply_any(const Arguments *arguments, const Array *c, const Array *a,
                           const Array *b, const Array *bias) {
    int64_t rows = c->shape[c->ndim - 2], columns = c->shape[c->ndim - 1];
    if (a->shape[a->ndim - 1] == 1 && !bias)
        return apply_loop(arguments, (const Array *[]){c, a, b}, 3);
    if (is_floating(c->dtype) && (rows * columns > 1 || a->shape[a->ndim - 1] < LONG_DOT)) {
        return (c->dtype == FLOAT64 ? multiply_doubles : multiply_arrays)(arguments, c, a, b, bias);
    }
    if (real_part(c->dtype) != c->dtype) return multiply_any_complex(arguments, c, a, b, bias);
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

// Tensors: result, a, b. At least one operand is a vector, and neither has more than two dims.
static Status vector_product(const Arguments *arguments) {
    Array result, a, b;
    assign(&result, tensor(arguments, 0)), assign(&a, tensor(arguments, 1)),
        assign(&b, tensor(arguments, 2));
    if (a.ndim == 1) unsqueeze(&a, 0), unsqueeze(&result, 0);
    if (b.ndim == 1) unsqueeze(&b, 1), unsqueeze(&result, 1);
    return multiply_any(arguments, &result, &a, &b, NULL);
}
EXPORT(vector_product)
