// Stepping through a `Walk` like an odometer.
#pragma once

#include "../runtime.h"

typedef struct {
    int64_t index[MAX_DIMS];
    int64_t offset[MAX_OPERANDS];  // In bytes.
} Cursor;

INLINE void seek(Cursor *cursor, const Walk *walk, int64_t position) {
    memset(cursor->offset, 0, sizeof cursor->offset);
    for (int dim = 0; dim < walk->ndim; dim++) {
        cursor->index[dim] = 0;
        if (position == 0) continue;  // Spares small calls the division.
        cursor->index[dim] = position % walk->sizes[dim];
        position /= walk->sizes[dim];
        for (int array = 0; array < MAX_OPERANDS; array++) {
            cursor->offset[array] += cursor->index[dim] * walk->strides[dim][array];
        }
    }
}

INLINE void advance(Cursor *cursor, const Walk *walk) {
    for (int dim = 0; dim < walk->ndim; dim++) {
        bool wraps = cursor->index[dim] + 1 == walk->sizes[dim];
        int64_t steps = wraps ? -cursor->index[dim] : 1;
        cursor->index[dim] += steps;
        for (int array = 0; array < MAX_OPERANDS; array++) {
            cursor->offset[array] += steps * walk->strides[dim][array];
        }
        if (!wraps) return;
    }
}

// Fills a dense buffer from a tile, and the reverse.

INLINE void load_tile(const Access *access, void *buffer, const char *tile, int64_t rows,
                      int64_t columns) {
    int64_t itemsize = access->buffer_itemsize;
    access->convert(buffer, columns * itemsize, itemsize, tile, access->row_stride,
                    access->column_stride, rows, columns);
}

INLINE void store_tile(const Access *access, char *tile, const void *buffer, int64_t rows,
                       int64_t columns) {
    int64_t itemsize = access->buffer_itemsize;
    access->convert(tile, access->row_stride, access->column_stride, buffer, columns * itemsize,
                    itemsize, rows, columns);
}
