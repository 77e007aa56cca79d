// Cutting the two innermost loops of a pointwise op or a copy into tiles.
#pragma once

#include "kernels/pointwise/pointwise.h"

enum {
    // The side of a tile with a transposed operand, which uses whole cache lines of both.
    SQUARE_TILE = 32,
    SQUARE_COPY = 64,  // The same for a copy, whose tiles need not fit in a buffer.
    WHOLE_LINES = 16,  // Elements.
    LONG_ROW = 256,    // A row this long is a tile by itself.
};

typedef struct {
    Loop columns, rows;
    int64_t tile_columns, tile_rows;
} Tiling;

typedef struct {
    int64_t rows, columns;
} TileShape;

// Tiles at the far edges are cut short.
INLINE TileShape tile_shape(const PointwisePlan *plan, const Cursor *cursor) {
    return (TileShape){
        smaller(plan->tile_rows, plan->rows - cursor->index[1] * plan->tile_rows),
        smaller(plan->tile_columns, plan->columns - cursor->index[0] * plan->tile_columns),
    };
}

// Returns a loop along which an operand has a smaller stride than along the columns, or -1.
INLINE int crosswise_loop(const Loops *loops, const Loop *columns, int count) {
    int found = -1;
    int64_t closest = INT64_MAX;
    for (int index = 0; index < loops->count; index++) {
        for (int i = 0; i < count; i++) {
            int64_t stride = loops->items[index].strides[i];
            if (0 < stride && stride < smaller(columns->strides[i], closest)) {
                found = index, closest = stride;
            }
        }
    }
    return found;
}

// Takes the columns and the rows out of the loops. Columns follow the result's memory, and rows
// that of an operand with another order. Returns false if threads would race for the result's
// elements.
static bool choose_tiling(Tiling *tiling, Loops *loops, const Array *const *arrays, int count,
                          int64_t square) {
    coalesce(loops, 0);
    if (may_overlap(loops)) {
        for (int i = 1; i < count; i++) {
            if (arrays[i]->ndim) return false;
        }
    }
    tiling->columns = take_loop(loops, 0);
    int crosswise = crosswise_loop(loops, &tiling->columns, count);
    tiling->rows = take_loop(loops, larger(crosswise, 0));
    int64_t columns = tiling->columns.size, rows = tiling->rows.size, area = square * square;
    if (crosswise >= 0) {
        tiling->tile_rows = smaller(rows, square);
        tiling->tile_columns = smaller(columns, rows < 4 ? area / rows : square);
        if (tiling->tile_columns < 8) {  // It is too thin to fill a square.
            tiling->tile_rows = smaller(rows, area / tiling->tile_columns);
        }
        return true;
    }
    // With tiles of equal size, the buffer of a broadcast operand can be reused for all of them.
    int64_t tiles = divide_up(columns, TILE_SIZE);
    int64_t even = tiles == 1 ? columns : divide_up(columns, tiles * WHOLE_LINES) * WHOLE_LINES;
    tiling->tile_columns = smaller(columns, even);
    bool is_long = tiling->tile_columns >= LONG_ROW;
    tiling->tile_rows = is_long ? 1 : smaller(rows, TILE_SIZE / tiling->tile_columns);
    return true;
}

INLINE bool has_dense_tiles(const Tiling *tiling, int array, int64_t itemsize) {
    bool across = tiling->tile_columns == 1 || tiling->columns.strides[array] == itemsize;
    bool down = tiling->rows.strides[array] == tiling->tile_columns * itemsize &&
                tiling->tile_columns == tiling->columns.size;
    return across && (tiling->tile_rows == 1 || down);
}

INLINE Access access_of(const Tiling *tiling, int array, int64_t buffer_itemsize) {
    return (Access){NULL, tiling->rows.strides[array], tiling->columns.strides[array],
                    buffer_itemsize};
}

// Returns false if there are too many outer loops.
INLINE bool apply_tiling(PointwisePlan *plan, const Tiling *tiling, const Loops *outer) {
    plan->rows = tiling->rows.size, plan->columns = tiling->columns.size;
    plan->tile_rows = tiling->tile_rows, plan->tile_columns = tiling->tile_columns;
    plan->tiles_per_task = TASK_ELEMENTS / (tiling->tile_rows * tiling->tile_columns);
    Loop tiles[] = {over_tiles(tiling->columns, tiling->tile_columns),
                    over_tiles(tiling->rows, tiling->tile_rows)};
    start_walk(&plan->tiles), extend_walk(&plan->tiles, tiles, 2);
    return extend_walk(&plan->tiles, outer->items, outer->count);
}
