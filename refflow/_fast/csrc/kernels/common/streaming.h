// A `Converter` that moves contiguous rows past the cache. Only x86-64 has it.
//
// An ordinary store first reads the line that it overwrites. For a result too large to stay in the
// cache, that is a third of all the traffic.
#pragma once

#include "loops.h"

#ifdef __SSE2__
#include <immintrin.h>

static void stream(char *to, int64_t to_row, int64_t itemsize, const char *from, int64_t from_row,
                   int64_t from_column, int64_t rows, int64_t columns) {
    int64_t count = columns * itemsize;
    for (int64_t row = 0; row < rows; row++, to += to_row, from += from_row) {
        int64_t done = smaller(count, -(uintptr_t)to % CACHE_LINE);
        memmove(to, from, done);
        for (; done + CACHE_LINE <= count; done += CACHE_LINE) {
            for (int64_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i)) {
                _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
            }
        }
        memmove(to + done, from + done, count - done);
    }
    _mm_sfence();
}
#else
static const Converter stream = NULL;
#endif
