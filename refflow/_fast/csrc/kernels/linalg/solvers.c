// LU and Cholesky factorisations, and the solutions, inverses and determinants that they give.
// A singular or indefinite matrix is declined, and the reference then says what is wrong with it.
#include <complex.h>
#include <math.h>

#include "kernels/common/staging.h"
#include "lapack.h"

// A triangular system for a right-hand side of `rows` x `columns`. Only one on the left may be
// `adjoint`.
typedef struct {
    int rows, columns;
    bool left, upper, unit, adjoint;
} Triangle;

#define T float64
#define SIZE(x) fabs(x)
#define TIMES(a, b) ((a) * (b))
#define CONJUGATE(x) (x)
#include "small_matrices.h"
#undef T
#undef SIZE
#undef TIMES
#undef CONJUGATE

#define T complex128
#define SIZE(x) (fabs(creal(x)) + fabs(cimag(x)))
#define TIMES(a, b) complex_product(a, b)
#define CONJUGATE(x) conj(x)
#include "small_matrices.h"

enum { THREADED_ORDER = 220, FEW_COLUMNS = 2 };
enum { UNBLOCKED = 16 };  // Up to this order, our own loops are faster than LAPACK.

INLINE bool is_unblocked(const Matrices *matrices, int order) {
    return order <= UNBLOCKED && matrices->dtype == double_precision(matrices->dtype);
}

static void eliminate(Matrices *matrices, int item) {
    int m = matrices->items[item].rows, n = matrices->items[item].columns, info = 0;
    void *a = matrices->items[item].data;
    if (!is_unblocked(matrices, larger(m, n))) {
        LAPACK(GETRF, matrices->dtype, &m, &n, a, &m, matrices->pivots, &info);
    } else if (matrices->dtype == FLOAT64) {
        eliminate_float64(a, m, n, matrices->pivots);
    } else {
        eliminate_complex128(a, m, n, matrices->pivots);
    }
}

static void substitute(const Matrices *matrices, Triangle system, const void *a, void *b) {
    int order = system.left ? system.rows : system.columns;
    if (!is_unblocked(matrices, order)) {
        system.upper ^= matrices->is_transposed, system.adjoint ^= matrices->is_transposed;
        const char *uplo = system.upper ? "U" : "L", *trans = system.adjoint ? "C" : "N";
        if (system.left && system.columns <= FEW_COLUMNS) {  // trsm would first pack the matrix.
            for (int64_t column = 0; column < system.columns; column++) {
                LAPACK(TRSV, matrices->dtype, uplo, trans, system.unit ? "U" : "N", &order, a,
                       &order, (char *)b + column * order * itemsize_of(matrices->dtype),
                       &(int){1});
            }
            return;
        }
        complex128 one;
        set_element(&one, matrices->dtype, 0, 1);
        LAPACK(TRSM, matrices->dtype, system.left ? "L" : "R", uplo, trans, system.unit ? "U" : "N",
               &system.rows, &system.columns, &one, a, &order, b, &system.rows);
    } else if (matrices->dtype == FLOAT64) {
        substitute_float64(&system, a, b);
    } else {
        substitute_complex128(&system, a, b);
    }
}

INLINE complex128 diagonal(const Matrices *matrices, int item, int64_t k) {
    return element_at(matrices->items[item].data, matrices->dtype,
                      k * (matrices->items[item].rows + 1));
}

INLINE int rank_limit(const Matrices *matrices, int item) {
    return smaller(matrices->items[item].rows, matrices->items[item].columns);
}

static bool has_zero_diagonal(const Matrices *matrices, int item) {
    for (int k = 0; k < rank_limit(matrices, item); k++) {
        if (diagonal(matrices, item, k) == 0) return true;
    }
    return false;
}

// The largest magnitude among some finite numbers, whose bits have the same order.
#define LARGEST(Float, Bits, mask)                                                  \
    INLINE double largest_##Float(const Bits *bits, int64_t first, int64_t count) { \
        Bits top = 0;                                                               \
        for (int64_t i = first; i < first + count; i++)                             \
            top = (bits[i] & mask) > top ? bits[i] & mask : top;                    \
        return Float##_from_bits(top);                                              \
    }

LARGEST(float32, int32, INT32_MAX)
LARGEST(float64, int64, INT64_MAX)

// Whether some pivot is so small that other rounding errors might have made it 0. The entries above
// a pivot are as large as the terms that were subtracted from it.
static bool has_doubtful_pivot(const Matrices *matrices, int item) {
    double margin = real_part(matrices->given) == FLOAT32 ? 0x1p-13 : 0x1p-40;
    int64_t rows = matrices->items[item].rows;
    for (int k = 0; k < rank_limit(matrices, item); k++) {
        int64_t parts = 1 + is_complex(matrices->dtype), first = k * rows * parts;
        const void *a = matrices->items[item].data;
        double terms = 0x1p-60 + (real_part(matrices->dtype) == FLOAT32
                                      ? largest_float32(a, first, k * parts)
                                      : largest_float64(a, first, k * parts));
        if (!(SIZE(diagonal(matrices, item, k)) > margin * terms)) return true;
    }
    return false;
}

// Eliminates, and declines if LAPACK meets a pivot of 0 in the given dtype or in double precision.
static Status eliminate_regular(Matrices *matrices, int item) {
    int m = matrices->items[item].rows, n = matrices->items[item].columns, info = 0;
    int64_t count = (int64_t)m * n, size = itemsize_of(matrices->dtype);
    char *original =
        workspace(matrices, count * (size + LARGEST_ITEM) + m * sizeof(int) + LARGEST_ITEM);
    if (!original) return OUT_OF_MEMORY;
    memcpy(original, matrices->items[item].data, count * size);
    eliminate(matrices, item);
    if (!has_doubtful_pivot(matrices, item)) return DONE;
    char *copy = original + divide_up(count * size, LARGEST_ITEM) * LARGEST_ITEM;
    DType dtypes[] = {matrices->given, double_precision(matrices->given)};
    for (const DType *dtype = dtypes; dtype < dtypes + 2 && !info; dtype++) {
        converter(matrices->dtype, *dtype)(copy, 0, itemsize_of(*dtype), original, 0, size, 1,
                                           count);
        LAPACK(GETRF, *dtype, &m, &n, copy, &m, copy + count * LARGEST_ITEM, &info);
    }
    return info || has_zero_diagonal(matrices, item) ? DECLINED : DONE;
}

// Fills the first result with the operand `item`, or with the identity if that is negative.
static Triangle start_solution(const Matrices *matrices, int item) {
    typeof(*matrices->items) *x = &matrices->items[0];
    if (item >= 0) {
        memcpy(x->data, matrices->items[item].data, bytes_of(matrices, 0));
    } else {
        memset(x->data, 0, bytes_of(matrices, 0));
        for (int64_t k = 0; k < x->rows; k++)
            set_element(x->data, matrices->dtype, k * (x->rows + 1), 1);
    }
    return (Triangle){x->rows, x->columns, .left = true};
}

#define EXCHANGE_ROWS(Item)                                                                 \
    for (Item *column = x; column < (Item *)x + (int64_t)m * system.columns; column += m) { \
        for (int k = 0; k < m; k++) {                                                       \
            Item upper = column[k];                                                         \
            column[k] = column[pivots[k] - 1], column[pivots[k] - 1] = upper;               \
        }                                                                                   \
    }

// The results are the solution and, if the matrix is item 2, the `info`.
static Status solve_system(Matrices *matrices, int a, int b) {
    Status status = matrices->is_repeated ? DONE : eliminate_regular(matrices, a);
    if (status != DONE) return status;
    if (a == 2) *(int32 *)matrices->items[1].data = 0;
    Triangle system = start_solution(matrices, b);
    void *x = matrices->items[0].data;
    int m = system.rows, *pivots = matrices->pivots, size = itemsize_of(matrices->dtype);
    if (size == 4) EXCHANGE_ROWS(int32)
    if (size == 8) EXCHANGE_ROWS(int64)
    if (size == 16) EXCHANGE_ROWS(complex128)
    system.unit = true, substitute(matrices, system, matrices->items[a].data, x);
    system.unit = false, system.upper = true,
    substitute(matrices, system, matrices->items[a].data, x);
    return DONE;
}

// Solves L L^H X = B, for the factor in item 1.
static Status solve_by_factor(Matrices *matrices, int b) {
    if (has_zero_diagonal(matrices, 1)) return DECLINED;
    Triangle system = start_solution(matrices, b);
    substitute(matrices, system, matrices->items[1].data, matrices->items[0].data);
    system.adjoint = true;
    substitute(matrices, system, matrices->items[1].data, matrices->items[0].data);
    return DONE;
}

SOLVER(solve, "2 22", FACTORISES) { return solve_system(matrices, 1, 2); }
SOLVER(inv, "2 2", DESTROYS) { return solve_system(matrices, 1, -1); }
SOLVER(checked_solve, "20 22", FACTORISES) { return solve_system(matrices, 2, 3); }
SOLVER(checked_inv, "20 2", DESTROYS) { return solve_system(matrices, 2, -1); }
SOLVER(cholesky_solve, "2 22", READS) { return solve_by_factor(matrices, 2); }

SOLVER(cholesky_inverse, "2 2", DESTROYS) {
    if (solve_by_factor(matrices, -1) != DONE) return DECLINED;
    void *x = matrices->items[0].data;
    for (int64_t n = matrices->items[0].rows, j = 0; j < n; j++) {  // Make it exactly Hermitian.
        set_element(x, matrices->dtype, j * n + j, creal(diagonal(matrices, 0, j)));
        for (int64_t i = 0; i < j; i++) {
            set_element(x, matrices->dtype, j * n + i,
                        conj(element_at(x, matrices->dtype, i * n + j)));
        }
    }
    return DONE;
}

// Attributes: upper, left, unit.
SOLVER(solve_triangular, "2 22", READS) {
    Triangle system = start_solution(matrices, 2);
    system.upper = matrices->attributes[0].integer, system.left = matrices->attributes[1].integer;
    system.unit = matrices->attributes[2].integer;
    if (!system.unit && has_zero_diagonal(matrices, 1)) return DECLINED;
    substitute(matrices, system, matrices->items[1].data, matrices->items[0].data);
    return DONE;
}

SOLVER(lu_factor, "21 2", DESTROYS) {
    start_solution(matrices, 2), eliminate(matrices, 0);
    memcpy(matrices->items[1].data, matrices->pivots, rank_limit(matrices, 0) * sizeof(int));
    return DONE;
}

SOLVER(checked_lu, "210 2", DESTROYS) {
    start_solution(matrices, 3);
    Status status = eliminate_regular(matrices, 0);
    memcpy(matrices->items[1].data, matrices->pivots, rank_limit(matrices, 0) * sizeof(int));
    *(int32 *)matrices->items[2].data = 0;
    return status;
}

// Data: the order of the rows, the pivots. The plan is the call. A pivot out of range is declined.
static Status follow_pivots(const void *plan, char *const *data) {
    const Array *orders = tensor(plan, 0), *pivots = tensor(plan, 1);
    int64_t rows = orders->shape[orders->ndim - 1], steps = pivots->shape[pivots->ndim - 1];
    const int32 *pivot = (const int32 *)data[1];
    for (int64 *order = (int64 *)data[0]; order < (int64 *)data[0] + orders->numel; order += rows) {
        for (int64_t row = 0; row < rows; row++) order[row] = row;
        for (int64_t step = 0; step < steps; step++, pivot++) {
            if (step >= rows || *pivot < 1 || *pivot > rows) return DECLINED;
            int64 upper = order[step];
            order[step] = order[*pivot - 1], order[*pivot - 1] = upper;
        }
    }
    return DONE;
}

static Status pivots_to_order(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, INT64);
    stage_contiguous(&staging, tensor(arguments, 1), READ, INT32);
    return run_staged(&staging, follow_pivots, arguments);
}
EXPORT(pivots_to_order)

INLINE complex128 signed_pivot(const Matrices *matrices, int item, int k) {
    return matrices->pivots[k] == k + 1 ? diagonal(matrices, item, k)
                                        : -diagonal(matrices, item, k);
}

SOLVER(det, "0 2", DESTROYS) {
    eliminate(matrices, 1);
    complex128 product = 1;
    for (int k = 0; k < matrices->items[1].rows; k++) {
        complex128 pivot = signed_pivot(matrices, 1, k);
        product = is_complex(matrices->dtype) ? complex_product(product, pivot)
                                              : creal(product) * creal(pivot);
    }
    set_element(matrices->items[0].data, matrices->dtype, 0, product);
    return DONE;
}

SOLVER(slogdet, "00 2", DESTROYS) {
    eliminate(matrices, 2);
    complex128 sign = 1;
    double logarithm = 0;
    for (int k = 0; k < matrices->items[2].rows; k++) {
        complex128 pivot = signed_pivot(matrices, 2, k);
        double size = cimag(pivot) ? cabs(pivot) : fabs(creal(pivot));
        sign = complex_product(sign, size ? pivot / size : 0), logarithm += log(size);
    }
    set_element(matrices->items[0].data, matrices->dtype, 0, sign);
    set_element(matrices->items[1].data, real_part(matrices->dtype), 0, logarithm);
    return DONE;
}

// Attributes: upper.
SOLVER(cholesky, "20 2", DESTROYS) {
    bool upper = matrices->attributes[0].integer;
    int n = start_solution(matrices, 2).rows, info = 0;
    void *a = matrices->items[0].data;
    if (upper || !is_unblocked(matrices, n)) {
        LAPACK(POTRF, matrices->dtype, upper ? "U" : "L", &n, a, &n, &info);
    } else {
        info = !(matrices->dtype == FLOAT64 ? factor_lower_float64(a, n)
                                            : factor_lower_complex128(a, n));
    }
    clear_triangle(matrices, 0, upper);
    *(int32 *)matrices->items[1].data = 0;
    return info ? DECLINED : DONE;
}
