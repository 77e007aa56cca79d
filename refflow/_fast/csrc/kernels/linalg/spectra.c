// The QR, eigenvalue and singular value decompositions, by LAPACK. If an iteration does not
// converge the call is declined, and the reference raises.
#include <complex.h>

#include "lapack.h"

enum { THREADED_ORDER = 400 };

// Runs `call`, which names `work`, `size` and `info`, with as much workspace as it asks for when
// `size` is -1. `spare` is room for that many more doubles, which the call may name too.
#define WITH_WORKSPACE(matrices, spare_doubles, call)                                            \
    ({                                                                                           \
        complex128 answer = 0;                                                                   \
        double ignored[2] = {0};                                                                 \
        void *work = &answer;                                                                    \
        __attribute__((unused)) double *spare = ignored;                                         \
        int size = -1, info = 0;                                                                 \
        if (!matrices->work_size) {                                                              \
            call; /* float32 may round the answer down. */                                       \
            matrices->work_size = 1.001 * creal(element_at(work, matrices->dtype, 0)) + 64;      \
        }                                                                                        \
        size = matrices->work_size;                                                              \
        work =                                                                                   \
            workspace(matrices, (size_t)size * LARGEST_ITEM + (spare_doubles) * sizeof(double)); \
        spare = (double *)((complex128 *)work + size);                                           \
        if (work) call;                                                                          \
        !work ? OUT_OF_MEMORY : info ? DECLINED : DONE;                                          \
    })

#define DATA(item) matrices->items[item].data

// Leaves the reflections in the item, and their factors in `tau`.
static Status reflect(Matrices *matrices, int item, void *tau) {
    int m = matrices->items[item].rows, n = matrices->items[item].columns;
    return WITH_WORKSPACE(
        matrices, 0,
        LAPACK(GEQRF, matrices->dtype, &m, &n, DATA(item), &m, tau, work, &size, &info));
}

SOLVER(geqrf, "21 2", DESTROYS) {
    memcpy(DATA(0), DATA(2), bytes_of(matrices, 0));
    return reflect(matrices, 0, DATA(1));
}

SOLVER(qr, "22 2", DESTROYS) {
    int m = matrices->items[2].rows, n = matrices->items[2].columns, kept = matrices->items[1].rows;
    int count = smaller(m, n);
    int64_t itemsize = itemsize_of(matrices->dtype);
    void *tau = scratch(SCRATCH_PACKED_A, count * itemsize);
    matrices->work_size = 64 * larger(kept, n);  // Both routines work in blocks of fewer columns.
    Status status = tau ? reflect(matrices, 2, tau) : OUT_OF_MEMORY;
    if (status != DONE) return status;
    for (int64_t column = 0; column < n; column++) {
        memcpy((char *)DATA(1) + column * kept * itemsize, (char *)DATA(2) + column * m * itemsize,
               kept * itemsize);
    }
    clear_triangle(matrices, 1, true);
    memcpy(DATA(0), DATA(2), (int64_t)m * count * itemsize);
    return WITH_WORKSPACE(
        matrices, 0,
        LAPACK(ORGQR, matrices->dtype, &m, &kept, &count, DATA(0), &m, tau, work, &size, &info));
}

// The values go to item 0, and the vectors replace the matrix. Attributes: triangle.
static Status diagonalise(Matrices *matrices, int item, const char *job) {
    int n = matrices->items[item].rows, integers = 3 + 5 * n;
    int reals = !is_complex(matrices->dtype) ? 0 : *job == 'V' ? 1 + 5 * n + 2 * n * n : n;
    const char *triangle = is_string(&matrices->attributes[0], "U") ? "U" : "L";
    return WITH_WORKSPACE(matrices, reals + integers, ({
                              void *more = size < 0 ? spare : spare + reals;
                              reals ? LAPACK(SYEVD, matrices->dtype, job, triangle, &n, DATA(item),
                                             &n, DATA(0), work, &size, spare, &reals, more,
                                             &integers, &info)
                                    : LAPACK(SYEVD, matrices->dtype, job, triangle, &n, DATA(item),
                                             &n, DATA(0), work, &size, more, &integers, &info);
                          }));
}

SOLVER(eigh, "12 2", DESTROYS) {
    memcpy(DATA(1), DATA(2), bytes_of(matrices, 1));
    return diagonalise(matrices, 1, "V");
}

SOLVER(eigvalsh, "1 2", DESTROYS) { return diagonalise(matrices, 1, "N"); }

static Status decompose(Matrices *matrices, int item, const char *job, void *values, void *u,
                        void *vh, int vh_rows) {
    int m = matrices->items[item].rows, n = matrices->items[item].columns;
    int64_t low = smaller(m, n), high = larger(m, n);
    int64_t reals = !is_complex(matrices->dtype) ? 0
                    : *job == 'N' ? 7 * low
                                  : low * larger(5 * low + 7, 2 * high + 2 * low + 1);
    return WITH_WORKSPACE(
        matrices, reals + 4 * low, ({
            reals ? LAPACK(GESDD, matrices->dtype, job, &m, &n, DATA(item), &m, values, u, &m, vh,
                           &vh_rows, work, &size, spare + 4 * low, spare, &info)
                  : LAPACK(GESDD, matrices->dtype, job, &m, &n, DATA(item), &m, values, u, &m, vh,
                           &vh_rows, work, &size, spare, &info);
        }));
}

// Attributes: full.
SOLVER(svd, "212 2", DESTROYS) {
    const char *job = matrices->attributes[0].integer ? "A" : "S";
    return decompose(matrices, 3, job, DATA(1), DATA(0), DATA(2), matrices->items[2].rows);
}

SOLVER(svdvals, "1 2", DESTROYS) {
    return decompose(matrices, 1, "N", DATA(0), DATA(1), DATA(1), 1);
}

// For a real matrix, LAPACK gives a conjugate pair of vectors as the two parts of the first.
static void unpack_pairs(const Matrices *matrices, const void *real, const void *imaginary,
                         const void *vectors) {
    DType dtype = matrices->dtype, result = dtype == FLOAT32 ? COMPLEX64 : COMPLEX128;
    for (int64_t n = matrices->items[0].rows, j = 0; j < n; j++) {
        double height = element_at(imaginary, dtype, j);
        set_element(DATA(0), result, j, CMPLX(element_at(real, dtype, j), height));
        for (int64_t i = 0, first = (j - (height < 0)) * n; vectors && i < n; i++) {
            double part = height ? creal(element_at(vectors, dtype, first + n + i)) : 0;
            set_element(DATA(1), result, j * n + i,
                        CMPLX(element_at(vectors, dtype, first + i), height < 0 ? -part : part));
        }
    }
}

static Status find_eigenvalues(Matrices *matrices, bool with_vectors) {
    int item = 1 + with_vectors, n = matrices->items[item].rows;
    const char *job = with_vectors ? "V" : "N";
    if (is_complex(matrices->dtype)) {
        return WITH_WORKSPACE(matrices, 2 * n,
                              LAPACK(GEEV, matrices->dtype, "N", job, &n, DATA(item), &n, DATA(0),
                                     DATA(1), &n, DATA(1), &n, work, &size, spare, &info));
    }
    double *real = scratch(SCRATCH_PACKED_A, (2 + (int64_t)n * with_vectors) * n * sizeof(double));
    if (!real) return OUT_OF_MEMORY;
    double *imaginary = real + n, *vectors = imaginary + n;
    Status status = WITH_WORKSPACE(matrices, 0,
                                   LAPACK(GEEV, matrices->dtype, "N", job, &n, DATA(item), &n, real,
                                          imaginary, vectors, &n, vectors, &n, work, &size, &info));
    if (status == DONE) unpack_pairs(matrices, real, imaginary, with_vectors ? vectors : NULL);
    return status;
}

SOLVER(eig, "12 2", DESTROYS) { return find_eigenvalues(matrices, true); }
SOLVER(eigvals, "1 2", DESTROYS) { return find_eigenvalues(matrices, false); }
