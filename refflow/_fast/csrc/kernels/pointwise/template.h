// The pointwise template.
//
// The innermost dims are cut into tiles, and threads share runs of tiles. A kernel is a single
// loop over dense arrays. A tile that is dense and has the loop's dtype is used where it lies; any
// other (strided, broadcast, 16-bit) passes through a buffer that stays in the L1 cache.
//
// pointwise.c compiles it for single loops, and chain.c once more for a larger MAX_OPERANDS.
#pragma once

#include "kernels/common/tiling.h"

static Status compute_tiles(const void *context, Range tiles) {
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    _Alignas(CACHE_LINE) char buffers[MAX_OPERANDS][TILE_SIZE * LARGEST_ITEM];
    const char *buffered[MAX_OPERANDS] = {NULL};  // Which tile each buffer holds.
    TileShape previous = {0};

    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        TileShape shape = tile_shape(plan, &cursor);
        bool same_shape = shape.planes == previous.planes && shape.rows == previous.rows &&
                          shape.columns == previous.columns;
        previous = shape;

        char *dense[MAX_OPERANDS];
        for (int array = 0; array < plan->arrays; array++) {
            const Access *access = &plan->access[array];
            char *start = call->data[array] + cursor.offset[array];
            dense[array] = access->convert ? buffers[array] : start;
            // A broadcast operand repeats the same tile, which is then converted only once.
            if (array > 0 && access->convert && !(same_shape && buffered[array] == start)) {
                Access buffer = buffer_for(shape, access->buffer_itemsize);
                convert_tile(access->convert, buffers[array], &buffer, start, access, shape);
                buffered[array] = start;
            }
        }
        plan->loop(dense, shape.planes * shape.rows * shape.columns, plan->constants);
        if (plan->access[0].convert) {
            char *result = call->data[0] + cursor.offset[0];
            Access buffer = buffer_for(shape, plan->access[0].buffer_itemsize);
            convert_tile(plan->access[0].convert, result, &plan->access[0], buffers[0], &buffer,
                         shape);
        }
    }
    return DONE;
}

// A tile longer than a buffer is one row, along which each buffered operand is a single number. A
// short run of that number serves the whole row.
static Status compute_long_rows(const void *context, Range tiles) {
    enum { RUN_BYTES = 2048 };
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    _Alignas(CACHE_LINE) char buffers[MAX_OPERANDS][RUN_BYTES];
    int64_t short_run = RUN_BYTES;
    for (int array = 0; array < plan->arrays; array++) {
        short_run =
            smaller(short_run, RUN_BYTES >> __builtin_ctz(plan->access[array].buffer_itemsize));
    }
    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        int64_t columns = tile_shape(plan, &cursor).columns, steps[MAX_OPERANDS] = {0};
        char *dense[MAX_OPERANDS] = {NULL};
        bool is_buffered = false;
        for (int array = 0; array < plan->arrays; array++) {
            const Access *access = &plan->access[array];
            char *start = call->data[array] + cursor.offset[array];
            dense[array] = access->convert ? buffers[array] : start;
            steps[array] = short_run * access->column_stride;
            if (access->convert)
                load_tile(access, buffers[array], start, 1, short_run), is_buffered = true;
        }
        int64_t run = is_buffered ? short_run : columns;
        for (int64_t done = 0; done < columns; done += run) {
            plan->loop(dense, smaller(run, columns - done), plan->constants);
            for (int array = 0; array < MAX_OPERANDS; array++) dense[array] += steps[array];
        }
    }
    return DONE;
}

// A strip is a few long rows. Only the operands whose rows are not dense pass through a buffer, and
// the loop takes a row at a time.
static Status compute_strips(const void *context, Range tiles) {
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    _Alignas(CACHE_LINE) char buffers[MAX_OPERANDS][TILE_SIZE * LARGEST_ITEM];
    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        TileShape shape = tile_shape(plan, &cursor);
        char *dense[MAX_OPERANDS] = {NULL};
        int64_t steps[MAX_OPERANDS] = {0};
        for (int array = 0; array < plan->arrays; array++) {
            const Access *access = &plan->access[array];
            char *start = call->data[array] + cursor.offset[array];
            dense[array] = access->convert ? buffers[array] : start;
            steps[array] =
                access->convert ? shape.columns * access->buffer_itemsize : access->row_stride;
            if (access->convert)
                load_tile(access, buffers[array], start, shape.rows, shape.columns);
        }
        for (int64_t row = 0; row < shape.rows; row++) {
            plan->loop(dense, shape.columns, plan->constants);
            for (int array = 0; array < MAX_OPERANDS; array++) dense[array] += steps[array];
        }
    }
    return DONE;
}

Status run_pointwise(const PointwisePlan *plan, char *const *data) {
    Task task = plan->has_strips                 ? compute_strips
                : plan->tile_columns > TILE_SIZE ? compute_long_rows
                                                 : compute_tiles;
    return parallel_for(plan->tiles.count, plan->tiles_per_task, task, &(Call){plan, data});
}

// Widens square tiles into strips, if the rows are long and the result can be written in place.
static bool choose_strips(Tiling *tiling, const Array *const *arrays, const DType *wide,
                          int count) {
    int64_t itemsize = sizeof(float), columns = tiling->columns.size;
    bool is_possible = tiling->tile_rows >= STRIP_ROWS && columns >= 2 * SQUARE_TILE &&
                       tiling->tile_columns == SQUARE_TILE;
    for (int i = 0; i < count; i++)
        is_possible &= arrays[i]->dtype == wide[i],
            itemsize = larger(itemsize, arrays[i]->itemsize);
    if (!is_possible || tiling->columns.strides[0] != arrays[0]->itemsize) return false;
    int64_t most = TILE_SIZE * LARGEST_ITEM / (STRIP_ROWS * itemsize);
    tiling->tile_rows = STRIP_ROWS;
    tiling->tile_columns =
        smaller(columns, divide_up(columns, divide_up(columns, most) * WHOLE_LINES) * WHOLE_LINES);
    return true;
}

bool plan_pointwise(PointwisePlan *plan, const Array *const *arrays, const DType *wide, int count,
                    int cost) {
    Loops loops;
    loops_over(&loops, arrays[0], ALL_DIMS, arrays, count);
    Tiling tiling;
    if (!choose_tiling(&tiling, &loops, arrays, count, SQUARE_TILE)) return false;

    plan->has_strips = choose_strips(&tiling, arrays, wide, count);
    bool fills_buffers = false;  // Whether any buffer holds more than a single number.
    int64_t itemsize = 1;
    for (int i = 0; i < count; i++) {
        Access *access = &plan->access[i];
        *access = access_of(&tiling, i, itemsize_of(wide[i]));
        itemsize = larger(itemsize, access->buffer_itemsize);
        bool is_dense = plan->has_strips ? access->column_stride == access->buffer_itemsize
                                         : has_dense_tiles(&tiling, i, access->buffer_itemsize);
        if (arrays[i]->dtype != wide[i] || arrays[i]->is_conjugate || !is_dense) {
            access->convert = i ? reader(arrays[i], wide[i]) : converter(wide[i], arrays[i]->dtype);
            if (!access->convert) return false;
            fills_buffers |= i == 0 || access->column_stride;
        }
    }
    int64_t task = task_elements(itemsize, cost);
    if (tiling.tile_rows * tiling.tile_planes == 1 && !fills_buffers) lengthen_tiles(&tiling, task);
    plan->arrays = count;
    return apply_tiling(plan, &tiling, &loops, task);
}
