// Whether Winograd's outputs for one tile and one filter are about as accurate as direct sums.
//
// A direct sum of K terms errs by a multiple of u S, where u is the unit roundoff and S is the sum
// of the magnitudes of that output's own terms. Winograd's transforms multiply every pixel of the
// tile by every tap and rely on cancellation, so its error follows all of those products. Two sums
// over the channels compare the two:
//
//   ENERGY = sum of (the tile's weighted squares) * (the taps' squares)
//   FLOOR  = sum of (the least sum of |x| in any window of the tile) * (the least |tap|)
//
// Winograd's error is at most a few u sqrt(ENERGY), and FLOOR <= S for each of the 16 outputs. Both
// are matrix products, so they are computed as two more cells beside the 36.
//
// Where maps have patches of zeros, most channels have an empty window somewhere in a tile, and
// FLOOR is far too low. So a tile that fails is tried again with a floor for each quarter of its
// outputs.
#pragma once

#include "kernels/common/lanes.h"
#include "winograd_transforms.h"

// The inputs have four more cells: their factors of the quarters' floors.
enum { ENERGY = CELLS, FLOOR, CHECKED_CELLS, QUARTERS = 4, INPUT_CELLS = CHECKED_CELLS + QUARTERS };

// The most by which the transforms magnify the square of a pixel in each row or column of a tile:
// the largest sum over cells of (A B G)^2, for any output and tap.
static const float GROWTH[SIDE] = {1, 1.9f, 13.8f, 10.7f, 2.3f, 1};

// More than a sum of squares can lose to underflow.
#define UNDERFLOW_LOSS 0x1p-110f

// How much more the squares of the 36 sums count than ENERGY does.
#define PILING 3.0f

// The sum of the squares of `side` x `side` elements, each times its row's and its column's weight.
INLINE Vector weigh_squares(Square elements, const float *weights, int side) {
    Vector total = splat(0);
    _Pragma("GCC unroll 6") for (int row = 0; row < side; row++) {
        Vector squares = splat(0);
        _Pragma("GCC unroll 6") for (int column = 0; column < side; column++) {
            Vector element = elements.data[row * elements.down + column * elements.across];
            squares += weights[column] * element * element;
        }
        total += weights[row] * squares;
    }
    return total;
}

// `total` is the sum of the magnitudes that were squared. Zeros have lost nothing.
INLINE Vector with_underflow(Vector squares, Vector total) {
    return squares + vector_at_most(total, splat(UNDERFLOW_LOSS));
}

INLINE void add_up_threes(Vector *sums, int64_t step, const Vector x[SIDE]) {
    Vector left = x[1] + x[2], right = x[3] + x[4];
    sums[0] = x[0] + left;
    sums[step] = left + x[3];
    sums[2 * step] = x[2] + right;
    sums[3 * step] = right + x[5];
}

// The inputs' factors of ENERGY and FLOOR. Only `rows` x `columns` of the tile's outputs exist.
INLINE void measure_tile(Square cells, Square pixels, int64_t rows, int64_t columns) {
    Vector energy = splat(0), threes[STEP][SIDE], windows[STEP][STEP], least[QUARTERS];
    _Pragma("GCC unroll 6") for (int column = 0; column < SIDE; column++) {
        Vector sizes[SIDE], squares = splat(0);
        _Pragma("GCC unroll 6") for (int row = 0; row < SIDE; row++) {
            sizes[row] = vector_fabs(pixels.data[row * pixels.down + column * pixels.across]);
            squares += GROWTH[row] * sizes[row] * sizes[row];
        }
        energy += GROWTH[column] * squares;
        add_up_threes(&threes[0][column], SIDE, sizes);
    }
    _Pragma("GCC unroll 4") for (int row = 0; row < STEP; row++) {
        add_up_threes(windows[row], 1, threes[row]);
        _Pragma("GCC unroll 4") for (int column = 0; column < STEP; column++) {
            Vector *own = &least[row / 2 * 2 + column / 2];
            bool exists = row < rows && column < columns;
            if (row % 2 == 0 && column % 2 == 0) {  // A quarter without outputs repeats the first.
                *own = exists ? windows[row][column] : windows[0][0];
            } else if (exists) {
                *own = vector_at_most(*own, windows[row][column]);
            }
        }
    }
    Vector total = windows[0][0] + windows[0][3] + windows[3][0] + windows[3][3];
    cells.data[ENERGY * cells.across] = with_underflow(energy, total);
    cells.data[FLOOR * cells.across] =
        vector_at_most(vector_at_most(least[0], least[1]), vector_at_most(least[2], least[3]));
    for (int i = 0; i < QUARTERS; i++) cells.data[(CHECKED_CELLS + i) * cells.across] = least[i];
}

// The weights' factors. `allowed_error` counts on the least tap being a fraction of the
// mean one, as it is in random and trained filters, so a flat filter gets no more credit than that.
INLINE void measure_taps(Square cells, Square taps) {
    Vector energy = splat(0), total = splat(0), least = splat(INFINITY);
    _Pragma("GCC unroll 9") for (int tap = 0; tap < TAPS; tap++) {
        Vector size = vector_fabs(taps.data[tap / 3 * taps.down + tap % 3 * taps.across]);
        energy += size * size;
        total += size;
        least = vector_at_most(least, size);
    }
    cells.data[ENERGY * cells.across] = with_underflow(energy, total);
    cells.data[FLOOR * cells.across] = vector_at_most(least, total * (1.0f / (3 * TAPS)));
}

// In units of u. ENERGY takes the channels' errors to be independent. Where their terms pile up
// instead, as in smooth images, the 36 sums grow and show it. Where they grow well beyond what
// independent channels give, the channels are alike, so their roundings share a sign and add up
// faster still. The estimate is finite only if all the sums are.
INLINE Vector estimate_error(Square sums) {
    static const float OUTPUT_GROWTH[SIDE] = {1, 1, 1, 11.4f, 11.4f, 1};  // The largest A^2.
    const float independent_share = 0.5f, likeness = 16;
    Vector energy = sums.data[ENERGY * sums.across] + UNDERFLOW_LOSS;
    Vector piled = weigh_squares(sums, OUTPUT_GROWTH, SIDE);
    Vector share = piled / energy;
    Vector excess = share - vector_at_most(share, splat(independent_share));
    return vector_sqrt(energy * (1 + likeness * excess * excess) + PILING * piled);
}

// Twice the likely error of a direct sum of K terms, 2 sqrt(K) u S, in units of u. Outputs that
// pass stay within the direct sum's worst case, K u S, and usually within its likely error.
INLINE Vector allowed_error(Vector floor, int64_t terms) { return 4 * sqrtf(terms) * floor; }
