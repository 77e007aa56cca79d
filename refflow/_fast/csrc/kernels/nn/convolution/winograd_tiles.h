// Cutting images into the tiles of Winograd's method, and reading those. winograd.c has the scheme.
#pragma once

#include "kernels/common/transpose.h"
#include "kernels/linalg/gemm.h"
#include "winograd.h"
#include "winograd_transforms.h"

enum {
    BLOCK = 64,        // Channels.
    CHUNK_TILES = 66,  // At most.
    STRIP_TILES = 16,  // Neighbours in one row, which are transposed together.
    WAVE_FLOATS = 1 << 19,
    // Padding between cells, which would otherwise share cache sets.
    SKEW = CACHE_LINE / sizeof(float),
};

// Floats from one cell to the next, where each has a block of channels by a panel of filters.
enum { U_CELL = BLOCK * PANEL_WIDTH + (LANES > SKEW ? LANES : SKEW) };

INLINE int64_t skewed(int64_t floats) { return (floats / SKEW | 1) * SKEW; }

INLINE Range channels_of(const WinogradPlan *plan, int64_t block) {
    return (Range){block * BLOCK, smaller((block + 1) * BLOCK, plan->inputs.channels)};
}

// The tiles of all images, counted in row-major order.
typedef struct {
    int64_t rows, columns, count, chunks;
    int64_t blocks, panels;          // Of channels, and of filters.
    int64_t block_cell, panel_cell;  // Floats from one cell to the next, for a chunk of either.
} Grid;

INLINE Grid grid_of(const WinogradPlan *plan) {
    Grid grid = {divide_up(plan->outputs.height, STEP), divide_up(plan->outputs.width, STEP)};
    grid.count = plan->images * grid.rows * grid.columns;
    grid.chunks = divide_up(grid.count, CHUNK_TILES);
    grid.blocks = divide_up(plan->inputs.channels, BLOCK);
    grid.panels = divide_up(plan->outputs.channels, PANEL_WIDTH);
    int64_t most = divide_up(grid.count, grid.chunks);
    grid.block_cell = skewed(most * BLOCK);
    grid.panel_cell = skewed(divide_up(most * PANEL_WIDTH, SKEW) * SKEW);
    return grid;
}

INLINE Range tiles_of(const Grid *grid, int64_t chunk) {
    return piece(grid->count, grid->chunks, chunk);
}

// Some tiles side by side. `top` and `left` are those of their first output.
typedef struct {
    int64_t image, top, left, tiles;
} Strip;

INLINE Strip strip_from(const Grid *grid, int64_t tile, int64_t end) {
    int64_t column = tile % grid->columns, line = tile / grid->columns;
    int64_t tiles = smaller(smaller(grid->columns - column, end - tile), STRIP_TILES);
    return (Strip){line / grid->rows, line % grid->rows * STEP, column * STEP, tiles};
}

enum { PATCH_WIDTH = STRIP_TILES * STEP + SIDE - STEP };

INLINE StridedVectors pixels_at(const Maps *maps, float *data, int64_t image, int64_t channel,
                                int64_t y, int64_t x) {
    data += image * maps->image_stride + channel * maps->channel_stride + y * maps->row_stride +
            x * maps->column_stride;
    return (StridedVectors){data, maps->channel_stride, maps->column_stride,
                            smaller(maps->channels - channel, LANES)};
}

// Reads `side` rows under a strip whose corner is given in these maps, for LANES channels. There
// are zeros around the maps.
INLINE void read_patch(Vector *patch, int64_t row_stride, const Maps *maps, float *data,
                       Strip strip, int64_t channel, int side) {
    int64_t width = strip.tiles * STEP + side - STEP;
    int64_t begin = larger(0, -strip.left), end = smaller(width, maps->width - strip.left);
    for (int64_t y = strip.top; y < strip.top + side; y++, patch += row_stride) {
        bool exists = 0 <= y && y < maps->height && begin < end && channel < maps->channels;
        for (int64_t x = 0; x < (exists ? begin : width); x++) patch[x] = splat(0);
        if (!exists) continue;
        StridedVectors from = pixels_at(maps, data, strip.image, channel, y, strip.left + begin);
        read_crosswise(patch + begin, from, end - begin);
        for (int64_t x = end; x < width; x++) patch[x] = splat(0);
    }
}

// The inputs that a strip's outputs see.
__attribute__((unused)) static void read_inputs(Vector *patch, int64_t row_stride,
                                                const WinogradPlan *plan, float *inputs,
                                                Strip strip, int64_t channel) {
    strip.top -= plan->top, strip.left -= plan->left;
    read_patch(patch, row_stride, &plan->inputs, inputs, strip, channel, SIDE);
}
