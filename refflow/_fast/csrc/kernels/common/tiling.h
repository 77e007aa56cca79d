// Cutting the innermost loops of a pointwise op or a copy into tiles. A tile has columns and rows,
// and if those are few it has several planes of them.
#pragma once

#include "kernels/pointwise/pointwise.h"

enum {
    // The side of a tile with a transposed operand, which uses whole cache lines of both.
    SQUARE_TILE = 32,
    SQUARE_COPY = 64,      // The same for a copy, whose tiles need not fit in a buffer.
    WHOLE_LINES = 16,      // Elements.
    SMALL_PLANE = 128,     // Elements.
    TASK_BYTES = 1 << 17,  // Adding or copying fewer is not worth handing to another thread.
    STRIP_ROWS = 16,       // The rows of a wide tile with a transposed operand.
    LONG_ROW = 256,        // A row this long is a tile by itself.
};

typedef struct {
    Loop columns, rows, planes;
    int64_t tile_columns, tile_rows, tile_planes;
} Tiling;

typedef struct {
    int64_t planes, rows, columns;
} TileShape;

// Tiles at the far edges are cut short.
INLINE TileShape tile_shape(const PointwisePlan *plan, const Cursor *cursor) {
    return (TileShape){
        smaller(plan->tile_planes, plan->planes - cursor->index[2] * plan->tile_planes),
        smaller(plan->tile_rows, plan->rows - cursor->index[1] * plan->tile_rows),
        smaller(plan->tile_columns, plan->columns - cursor->index[0] * plan->tile_columns),
    };
}

// Describes a dense buffer that holds a tile.
INLINE Access buffer_for(TileShape shape, int64_t itemsize) {
    int64_t row = shape.columns * itemsize;
    return (Access){NULL, row, itemsize, itemsize, shape.rows * row};
}

// A converter has only two loops, so it gets the columns and the longer of the other two.
INLINE void convert_tile(Converter convert, char *to, const Access *target, const char *from,
                         const Access *source, TileShape shape) {
    bool by_rows = shape.planes > shape.rows;
    for (int64_t left = by_rows ? shape.rows : shape.planes; left > 0; left--) {
        convert(to, by_rows ? target->plane_stride : target->row_stride, target->column_stride,
                from, by_rows ? source->plane_stride : source->row_stride, source->column_stride,
                by_rows ? shape.planes : shape.rows, shape.columns);
        to += by_rows ? target->row_stride : target->plane_stride;
        from += by_rows ? source->row_stride : source->plane_stride;
    }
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

static void choose_plane(Tiling *tiling, bool is_crosswise, int64_t square) {
    int64_t columns = tiling->columns.size, rows = tiling->rows.size, area = square * square;
    if (is_crosswise) {
        tiling->tile_rows = smaller(rows, square);
        tiling->tile_columns = smaller(columns, rows < 4 ? area / rows : square);
        if (tiling->tile_columns < 8) {  // It is too thin to fill a square.
            tiling->tile_rows = smaller(rows, area / tiling->tile_columns);
        }
        return;
    }
    // With tiles of equal size, the buffer of a broadcast operand can be reused for all of them.
    int64_t tiles = divide_up(columns, TILE_SIZE);
    int64_t even = tiles == 1 ? columns : divide_up(columns, tiles * WHOLE_LINES) * WHOLE_LINES;
    tiling->tile_columns = smaller(columns, even);
    bool is_long = tiling->tile_columns >= LONG_ROW;
    tiling->tile_rows = is_long ? 1 : smaller(rows, TILE_SIZE / tiling->tile_columns);
}

// Takes a tile's loops out of the loops. Columns follow the result's memory, and rows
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
    choose_plane(tiling, crosswise >= 0, square);
    int64_t area = tiling->columns.size * tiling->rows.size;
    bool is_small = area <= SMALL_PLANE && area == tiling->tile_columns * tiling->tile_rows;
    tiling->planes = is_small ? take_loop(loops, 0) : (Loop){1};
    tiling->tile_planes =
        tiling->planes.size > 1 ? smaller(tiling->planes.size, TILE_SIZE / area) : 1;
    return true;
}

INLINE bool has_dense_tiles(const Tiling *tiling, int array, int64_t itemsize) {
    bool across = tiling->tile_columns == 1 || tiling->columns.strides[array] == itemsize;
    bool down = tiling->rows.strides[array] == tiling->tile_columns * itemsize &&
                tiling->tile_columns == tiling->columns.size;
    bool beyond =
        tiling->planes.strides[array] == tiling->tile_rows * tiling->tile_columns * itemsize;
    return across && (tiling->tile_rows == 1 || down) && (tiling->tile_planes == 1 || beyond);
}

INLINE Access access_of(const Tiling *tiling, int array, int64_t buffer_itemsize) {
    return (Access){NULL, tiling->rows.strides[array], tiling->columns.strides[array],
                    buffer_itemsize, tiling->planes.strides[array]};
}

// Returns how many elements make a task, for a loop of this cost on arrays with items of this size.
INLINE int64_t task_elements(int64_t itemsize, int cost) {
    return larger(TILE_SIZE, TASK_BYTES / (itemsize * cost));
}

// Makes each tile an equal part of one row, as long as a task. It is for tiles that need no buffer.
INLINE void lengthen_tiles(Tiling *tiling, int64_t task) {
    int64_t columns = tiling->columns.size, tiles = count_ranges(columns, task);
    tiling->tile_columns = smaller(columns, divide_up(columns, tiles * CACHE_LINE) * CACHE_LINE);
}

// Returns false if there are too many outer loops. `task` is in elements.
INLINE bool apply_tiling(PointwisePlan *plan, const Tiling *tiling, const Loops *outer,
                         int64_t task) {
    plan->planes = tiling->planes.size, plan->tile_planes = tiling->tile_planes;
    plan->rows = tiling->rows.size, plan->tile_rows = tiling->tile_rows;
    plan->columns = tiling->columns.size, plan->tile_columns = tiling->tile_columns;
    plan->tiles_per_task =
        larger(1, task / (plan->tile_planes * plan->tile_rows * plan->tile_columns));
    Loop tiles[] = {over_tiles(tiling->columns, tiling->tile_columns),
                    over_tiles(tiling->rows, tiling->tile_rows),
                    over_tiles(tiling->planes, tiling->tile_planes)};
    start_walk(&plan->tiles), extend_walk(&plan->tiles, tiles, 3);
    return extend_walk(&plan->tiles, outer->items, outer->count);
}
