// Bodies for elements.cu that assign the rows of an embedding to bags.
#pragma once

#include "common/atomics.cuh"
#include "reductions/sorting.cuh"

// Arrays: the offsets. Then the offset's number. They must rise from 0 to at most `length`.
template <class Offset>
struct CheckOffsets {
    int64 length, step;

    template <class Position>
    void operator()(const Position &at) const {
        int64 own = *at.template cell<Offset>(0);
        bool rises = at.columns[1] ? own >= *at.template cell<Offset>(0, -step) : own == 0;
        if (!rises || own > length) at.arguments.failure.report(own);
    }
};

// Arrays: the result, the indices, the offsets. Then the index's number.
template <class Offset>
struct BagOf {
    int64 rows, padding, total, offsets, step;

    template <class Position>
    void operator()(const Position &at) const {
        int64 index = *at.template cell<int64>(1);
        if (uint64(index) >= uint64(rows)) at.arguments.failure.report(index);
        int64 next = first_where(1, offsets, [&](int64 bag) {
            return *at.template cell<Offset>(2, bag * step) > at.columns[3];
        });
        at.template cell<int64>(0) = index == padding ? total : next - 1;
    }
};

// Arrays: the winners so far, the rows, their bags. Then the row's number.
template <class T>
struct BagArgmax {
    int64 rows, row_step, bag_step;

    template <class Position>
    void operator()(const Position &at) const {
        int64 own = at.columns[3], bag = *at.template cell<int64>(2);
        auto entry = [&](int64 row) {
            return indexed(*at.template cell<T>(1, (row - own) * row_step), row);
        };
        update(at.template cell<int64>(0, bag * bag_step).address, [&](int64 leader) {
            if (leader == rows) return own;
            auto a = entry(own), b = entry(leader);
            return winner(a, b, a.value > b.value).index;
        });
    }
};
