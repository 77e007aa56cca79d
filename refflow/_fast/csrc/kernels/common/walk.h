// Nested loops over arrays: stepping through them like an odometer, and reaching their tiles.
#pragma once

#include "runtime/runtime.h"

enum { MAX_DIMS = 16, TILE_SIZE = 1024, LARGEST_ITEM = 16 };

// The number of arrays, results included. Every call pays for it, so only chain.c sets it higher.
#ifndef MAX_OPERANDS
#define MAX_OPERANDS 5
#endif

// Nested loops that step through several arrays at once. Dim 0 is the innermost.
typedef struct {
    int ndim;
    int64_t count;  // The product of the sizes.
    int64_t sizes[MAX_DIMS];
    int64_t strides[MAX_DIMS][MAX_OPERANDS];  // In bytes.
} Walk;

// Copies a rows x columns tile from one dtype to another. Strides are in bytes.
typedef void (*Converter)(char *to, int64_t to_row, int64_t to_column, const char *from,
                          int64_t from_row, int64_t from_column, int64_t rows, int64_t columns);

// How to reach a tile of one array.
typedef struct {
    // Converts to or from a dense buffer. NULL when the array can be used in place.
    Converter convert;
    int64_t row_stride, column_stride;  // In bytes.
    int64_t buffer_itemsize;
    int64_t plane_stride;  // Only the tiles of tiling.h have planes.
} Access;

typedef struct {
    int64_t index[MAX_DIMS];
    int64_t offset[MAX_OPERANDS];  // In bytes.
} Cursor;

INLINE void seek(Cursor *cursor, const Walk *walk, int64_t position) {
    memset(cursor->offset, 0, sizeof cursor->offset);
    for (int dim = 0; dim < walk->ndim; dim++) {
        cursor->index[dim] = 0;
        if (position == 0) continue;  // This saves small calls a division.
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

// These two copy a tile to a dense buffer and back.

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
