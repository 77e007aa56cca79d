// Batches of matrices, for the kernels that factorise them one at a time.
//
// Each matrix is copied to a column-major buffer, solved there, and copied out. Small ones are
// widened to double precision on the way. LAPACK shares the work on a large matrix by itself. On
// any other its threads would cost more than they save, so it runs on one, and ours share the
// batch.
#pragma once

#include "kernels/common/dtypes.h"
#include "kernels/common/loops.h"

// Each instruction set links its own copy.
#define for_each_matrix JOIN(for_each_matrix, ISA)
#define workspace JOIN(workspace, ISA)

enum { SMALL_MATRIX = 32 };

// One item of each tensor. Vectors have one column, and numbers one row too.
typedef struct {
    const Attribute *attributes;
    DType given, dtype;  // That of the first operand, and the one that it is computed in.
    struct {
        void *data;
        int rows, columns;
    } items[MAX_OPERANDS];
    bool is_repeated;    // Whether the first operand is the one before, as the solver left it.
    bool is_transposed;  // Whether the first operand is row-major, which only one in place can be.
    int *pivots;         // Room for as many as the first operand has rows.
    void *work;
    size_t work_bytes;
    int work_size;  // Kept from one matrix to the next, and 0 at first.
} Matrices;

typedef Status (*Solver)(Matrices *matrices);

// How a solver treats its first operand.
typedef enum {
    DESTROYS,
    FACTORISES,  // If it is broadcast, it is loaded only once.
    READS,       // If it is large and dense, it also stays in place, and only results are checked.
} Treatment;

// `ranks` has a digit for each tensor, which counts its dims that are not batch dims, and a space
// before the operands. It
// declines an operand that is not finite, for which the reference has the rules. LAPACK's threads
// are used from about `threaded_order` on.
Status for_each_matrix(const Arguments *arguments, const char *ranks, Treatment treatment,
                       double threaded_order, Solver solve);

// Returns memory that lasts until it is asked for again, or NULL.
void *workspace(Matrices *matrices, size_t bytes);

// Calls a routine of LAPACK in a dtype. All its arguments are pointers.
#define LAPACK(routine, dtype, ...)                                   \
    call_lapack(lapack_routines[routine][(dtype) == FLOAT32     ? 0   \
                                         : (dtype) == FLOAT64   ? 1   \
                                         : (dtype) == COMPLEX64 ? 2   \
                                                                : 3], \
                (const void *[16]){__VA_ARGS__})

// A routine ignores the arguments beyond its own.
INLINE void call_lapack(void *routine, const void **p) {
    typedef const void *P;
    ((void (*)(P, P, P, P, P, P, P, P, P, P, P, P, P, P, P, P))routine)(
        p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13],
        p[14], p[15]);
}

INLINE complex128 element_at(const void *data, DType dtype, int64_t at) {
    return dtype == FLOAT64     ? ((const float64 *)data)[at]
           : dtype == FLOAT32   ? ((const float32 *)data)[at]
           : dtype == COMPLEX64 ? ((const complex64 *)data)[at]
                                : ((const complex128 *)data)[at];
}

INLINE void set_element(void *data, DType dtype, int64_t at, complex128 value) {
    if (dtype == FLOAT64) ((float64 *)data)[at] = value;
    if (dtype == FLOAT32) ((float32 *)data)[at] = value;
    if (dtype == COMPLEX64) ((complex64 *)data)[at] = value;
    if (dtype == COMPLEX128) ((complex128 *)data)[at] = value;
}

INLINE DType double_precision(DType dtype) {
    return dtype == FLOAT32 ? FLOAT64 : dtype == COMPLEX64 ? COMPLEX128 : dtype;
}

INLINE size_t bytes_of(const Matrices *matrices, int item) {
    return itemsize_of(matrices->dtype) * matrices->items[item].rows *
           matrices->items[item].columns;
}

// Sets the elements below the diagonal to 0, or else those above it.
INLINE void clear_triangle(const Matrices *matrices, int item, bool below) {
    int64_t size = itemsize_of(matrices->dtype), rows = matrices->items[item].rows;
    for (int64_t column = 0; column < matrices->items[item].columns; column++) {
        Range cleared = below ? (Range){column + 1, rows} : (Range){0, smaller(column, rows)};
        char *first = (char *)matrices->items[item].data + (column * rows + cleared.begin) * size;
        if (length(cleared) > 0) memset(first, 0, length(cleared) * size);
    }
}

// Defines an entry point, and starts the function that it calls for each matrix. The file that uses
// it defines THREADED_ORDER.
#define SOLVER(name, ranks, treatment)                                                      \
    static Status name##_of_one(Matrices *matrices);                                        \
    static Status name(const Arguments *arguments) {                                        \
        return for_each_matrix(arguments, ranks, treatment, THREADED_ORDER, name##_of_one); \
    }                                                                                       \
    EXPORT(name)                                                                            \
    static Status name##_of_one(Matrices *matrices)
