// The matrix product under matmul, linear and convolution. gemm.c has the blocking scheme.
#pragma once

#include "kernels/common/simd.h"

// Each instruction set and precision links its own copy.
#define multiply JOIN(multiply, VARIANT)
#define multiply_in_parallel JOIN(multiply_in_parallel, VARIANT)
#define multiply_panel JOIN(multiply_panel, VARIANT)
#define pack_matrix JOIN(pack_matrix, VARIANT)

enum {
    TILE_ROWS = 6,
    PANEL_WIDTH = 2 * LANES,
    MAX_BLOCK_DEPTH = 2048,
    MAX_BLOCK_COLUMNS = 512,
};

typedef struct {
    Real *data;
    int64_t row_stride, column_stride;
} Matrix;

INLINE Matrix submatrix(Matrix matrix, int64_t row, int64_t column) {
    if (matrix.data) matrix.data += row * matrix.row_stride + column * matrix.column_stride;
    return matrix;
}

INLINE Matrix transposed(Matrix matrix) {
    return (Matrix){matrix.data, matrix.column_stride, matrix.row_stride};
}

// A packed block of B: element (row, column) is at
// data[column / PANEL_WIDTH * panel_stride + row * row_stride + column % PANEL_WIDTH].
typedef struct {
    Real *data;
    int64_t panel_stride, row_stride;
} Panels;

// A matrix of 16-bit floats, one of whose strides is 1.
typedef struct {
    const uint16_t *data;
    int64_t row_stride, column_stride;
    DType dtype;
} HalfMatrix;

// C = A B + addend, where A is rows x depth and B is depth x columns. All three sizes are positive.
typedef struct Product Product;
struct Product {
    int64_t rows, columns, depth;
    Matrix c, a, b;
    // Its data is NULL if there is none. It may be C itself, or be broadcast by zero strides.
    Matrix addend;
    // Packs a block of a B that is not stored as a matrix, with zeros to the end of its last panel.
    // NULL means pack_matrix.
    Status (*pack_b)(const Product *product, Panels panels, Range depth, Range columns);
    const void *context;
    HalfMatrix half_a, half_b;  // In float32, each takes the place of A or B if it has data.
};

void pack_matrix(Panels panels, Matrix block, int64_t rows, int64_t columns);

// C = A B, or with `adds` C += A B, for a B and a C that are one whole panel wide. It is for
// kernels that lay out their own small blocks, and so packs and checks nothing.
void multiply_panel(Real *c, int64_t c_stride, Matrix a, const Real *b, int64_t b_stride,
                    int64_t rows, int64_t depth, bool adds);

// Computes a part of C on the calling thread. The columns begin on a multiple of PANEL_WIDTH.
Status multiply(const Product *product, Range rows, Range columns);

// Shares `count` results of one shape among the threads. `compute` gets a part of one of them.
typedef Status (*ComputePart)(const Call *call, int64_t index, Range rows, Range columns);
Status multiply_in_parallel(int64_t count, int64_t rows, int64_t columns, int64_t depth,
                            ComputePart compute, const Call *call);
