// Visiting all the elements of an array on the calling thread, in no particular order.
#pragma once

#include "loops.h"

// Takes a dense run of at most TILE_SIZE elements, and returns whether to go on.
typedef bool (*Visitor)(void *context, const void *run, int64_t count);

// Shows the elements to the visitor as `dtype`, which has at most 8 bytes. Returns false if the
// visitor stops, or if the array cannot be read so.
static inline bool for_each_run(const Array *array, DType dtype, Visitor visit, void *context) {
    Loops loops;
    loops_over(&loops, array, ALL_DIMS, &array, 1);
    coalesce(&loops, 0);
    Loop row = take_loop(&loops, 0);
    Walk rows;
    start_walk(&rows);
    Converter convert = converter(array->dtype, dtype);
    if (!convert || !extend_walk(&rows, loops.items, loops.count)) return false;
    bool is_ready = array->dtype == dtype && row.strides[0] == array->itemsize;
    Cursor cursor;
    seek(&cursor, &rows, 0);
    for (int64_t i = 0; i < rows.count; i++, advance(&cursor, &rows)) {
        for (int64_t done = 0; done < row.size; done += TILE_SIZE) {
            int64_t buffer[TILE_SIZE], count = smaller(TILE_SIZE, row.size - done);
            const char *start = array->data + cursor.offset[0] + done * row.strides[0];
            if (!is_ready)
                convert((char *)buffer, 0, itemsize_of(dtype), start, 0, row.strides[0], 1, count);
            if (!visit(context, is_ready ? start : (char *)buffer, count)) return false;
        }
    }
    return true;
}
