// The transforms of Winograd's F(4x4, 3x3), each on a vector of independent tiles or filters.
#pragma once

#include "kernels/common/simd.h"

enum {
    SIDE = 6,
    CELLS = SIDE * SIDE,
    STEP = 4,  // Outputs along each side of a tile.
    TAPS = 9,
};

// The polynomials are evaluated at 0, at +-NEAR, at +-FAR and at infinity. These points halve the
// error of the usual 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define AT_ZERO (1 / (NEAR2 * FAR2))
#define AT_NEAR (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define AT_FAR (1 / (2 * FAR2 * (FAR2 - NEAR2)))

// Each transform along one line. `x` and `y` step by `in` and `out` vectors.

INLINE void by_b_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x1 = x[in], x2 = x[2 * in], x3 = x[3 * in], x4 = x[4 * in];
    Vector near_even = x4 - FAR2 * x2, near_odd = x3 - FAR2 * x1;
    Vector far_even = x4 - NEAR2 * x2, far_odd = x3 - NEAR2 * x1;
    Vector first = x4 - (NEAR2 + FAR2) * x2 + NEAR2 * FAR2 * x[0];
    y[5 * out] = x[5 * in] - (NEAR2 + FAR2) * x3 + NEAR2 * FAR2 * x1;
    y[0] = first;
    y[out] = near_even + NEAR * near_odd;
    y[2 * out] = near_even - NEAR * near_odd;
    y[3 * out] = far_even + FAR * far_odd;
    y[4 * out] = far_even - FAR * far_odd;
}

INLINE void by_g(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x0 = x[0], x1 = x[in], x2 = x[2 * in];
    Vector near = AT_NEAR * (x0 + NEAR2 * x2), far = AT_FAR * (x0 + FAR2 * x2);
    y[0] = AT_ZERO * x0;
    y[out] = near + AT_NEAR * NEAR * x1;
    y[2 * out] = near - AT_NEAR * NEAR * x1;
    y[3 * out] = far + AT_FAR * FAR * x1;
    y[4 * out] = far - AT_FAR * FAR * x1;
    y[5 * out] = x2;
}

INLINE void by_a_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector near_sum = x[in] + x[2 * in], near_difference = x[in] - x[2 * in];
    Vector far_sum = x[3 * in] + x[4 * in], far_difference = x[3 * in] - x[4 * in];
    Vector last = x[5 * in];
    y[0] = x[0] + near_sum + far_sum;
    y[out] = NEAR * near_difference + FAR * far_difference;
    y[2 * out] = NEAR2 * near_sum + FAR2 * far_sum;
    y[3 * out] = last + NEAR * NEAR2 * near_difference + FAR * FAR2 * far_difference;
}

// The transposes of the last two, for the weight gradient.

INLINE void by_g_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector near_sum = x[in] + x[2 * in], near_difference = x[in] - x[2 * in];
    Vector far_sum = x[3 * in] + x[4 * in], far_difference = x[3 * in] - x[4 * in];
    Vector last = x[5 * in];
    y[0] = AT_ZERO * x[0] + AT_NEAR * near_sum + AT_FAR * far_sum;
    y[out] = AT_NEAR * NEAR * near_difference + AT_FAR * FAR * far_difference;
    y[2 * out] = last + AT_NEAR * NEAR2 * near_sum + AT_FAR * FAR2 * far_sum;
}

INLINE void by_a(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x0 = x[0], x1 = x[in], x2 = x[2 * in], x3 = x[3 * in];
    Vector near_even = x0 + NEAR2 * x2, near_odd = x1 + NEAR2 * x3;
    Vector far_even = x0 + FAR2 * x2, far_odd = x1 + FAR2 * x3;
    y[0] = x0;
    y[out] = near_even + NEAR * near_odd;
    y[2 * out] = near_even - NEAR * near_odd;
    y[3 * out] = far_even + FAR * far_odd;
    y[4 * out] = far_even - FAR * far_odd;
    y[5 * out] = x3;
}

// A square of vectors: element (row, column) is `data[row * down + column * across]`.
typedef struct {
    Vector *data;
    int64_t down, across;
} Square;

INLINE Square cells_at(float *first, int64_t cell_stride) {
    return (Square){(Vector *)first, SIDE * cell_stride / LANES, cell_stride / LANES};
}

typedef void (*Line)(Vector *y, int64_t out, const Vector *x, int64_t in);

// Applies a transform to the columns and then to the rows.
INLINE void transform(Line line, Square to, int to_side, Square from, int from_side) {
    Vector half[SIDE * SIDE];
    _Pragma("GCC unroll 6") for (int column = 0; column < from_side; column++) {
        line(half + column, SIDE, from.data + column * from.across, from.down);
    }
    for (int row = 0; row < to_side; row++) {
        line(to.data + row * to.down, to.across, half + row * SIDE, 1);
    }
}
