// Bodies for elements.cu that rearrange elements, or compute them from their coordinates.
#pragma once

#include "common/arrays.cuh"

// Arrays: the result, x. Each walk may start inside its array.
template <class T>
struct Move {
    int64 result_start, x_start;

    template <class Position>
    void operator()(const Position &at) const {
        at.template cell<T>(0, result_start) = *at.template cell<T>(1, x_start);
    }
};

// Arrays: the result, x. Then the class.
template <class T, class Index>
struct OneHot {
    int64 classes;

    template <class Position>
    void operator()(const Position &at) const {
        int64 given = *at.template cell<Index>(1), own = at.columns[2];
        if (own == 0 && uint64(given) >= uint64(classes)) at.arguments.failure.report(given);
        at.template cell<T>(0) = given == own;
    }
};

// Arrays: the result, x, and how many elements so far are not zero. Then the element's number.
template <int NDIM>
struct Nonzero {
    int64 rows, row_stride, column_stride;
    Divisor sizes[NDIM];

    template <class Position>
    void operator()(const Position &at) const {
        int64 row = *at.template cell<int64>(2) - 1, number = at.columns[3];
        if (!*at.template cell<bool>(1) || row >= rows) return;
#pragma unroll 1
        for (int dim = NDIM - 1; dim >= 0; dim--) {
            int64 outer = sizes[dim].into(number);
            at.template cell<int64>(0, row * row_stride + dim * column_stride) =
                number - outer * sizes[dim].size;
            number = outer;
        }
    }
};
