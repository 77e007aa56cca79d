// Bodies for elements.cu that read and write by index, and check each index first.
#pragma once

#include "common/atomics.cuh"

// Locates an element from N arrays of indices, which are the last arrays of a kernel.
template <class Index, int N>
struct Following {
    int64 wraps;  // whether a negative index counts from the end
    struct {
        int64 size;
        int64 stride;        // in the array that is indexed
        int64 owner_stride;  // in that of the owners: see Claim
    } dims[N];

    struct Found {
        bool is_inside;
        int64 offset, owner;
    };

    template <class Position>
    Found follow(const Position &at) const {
        Found found = {true, 0, 0};
#pragma unroll
        for (int n = 0; n < N; n++) {
            int64 given = *at.template cell<Index>(ARRAYS - N + n);
            int64 index = given < 0 && wraps ? given + dims[n].size : given;
            if (uint64(index) >= uint64(dims[n].size)) {
                at.arguments.failure.report(given);
                return {false};
            }
            found.offset += index * dims[n].stride;
            found.owner += index * dims[n].owner_stride;
        }
        return found;
    }
};

// Arrays: the result, x. A bad index reads as zero, which is safe to use as an index in turn.
template <class T, class Index, int N>
struct IndexRead : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        at.template cell<T>(0) = found.is_inside ? *at.template cell<T>(1, found.offset) : T{};
    }
};

// Arrays: x, the values.
template <class How, class T, class Value, class Index, int N>
struct Accumulate : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        if (!found.is_inside) return;
        How::to(at.template cell<T>(0, found.offset).address, T(*at.template cell<Value>(1)));
    }
};

// Without atomics, the terms of each element are combined in their order. Destinations says where
// each term goes. Those offsets are sorted, and AccumulateInOrder gives each run of them a thread.

// Arrays: the offsets, x, which is not read.
template <class Index, int N>
struct Destinations : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        at.template cell<int64>(0) = found.is_inside ? at.columns[1] + found.offset : -1;
    }
};

// Arrays: x, the terms, their offsets, and the order that sorts those. Then the place in it.
template <class How, class T, class Value>
struct AccumulateInOrder {
    int64 count;

    template <class Position>
    void operator()(const Position &at) const {
        auto term = [&](int64 place) { return *at.template cell<int64>(3, 8 * place); };
        auto offset = [&](int64 place) { return *at.template cell<int64>(2, 8 * term(place)); };
        int64 place = at.columns[4], own = offset(place);
        if (own < 0 || (place > 0 && offset(place - 1) == own)) return;
        Wide<T> total = *at.template cell<T>(0, own);
#pragma unroll 1
        for (; place < count && offset(place) == own; place++) {
            Wide<T> x = *at.template cell<Value>(1, term(place) * sizeof(Value));
            total = is_same<How, Add> ? total + x : total * x;
        }
        at.template cell<T>(0, own) = total;
    }
};

// Three launches make the last write to a position win. Vacate clears the owner of each position
// that is indexed. Claim stores there the highest turn (position among the writes) that indexes it.
// IndexWrite then lets only that turn write. The turn is the column after those of the arrays.

// Arrays: the owners.
template <class Index, int N>
struct Vacate : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        if (found.is_inside) at.template cell<int64>(0, found.owner) = 0;
    }
};

// Arrays: the owners.
template <class Index, int N>
struct Claim : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        if (!found.is_inside) return;
        atomicMax(at.template cell<int64>(0, found.owner).address, at.columns[ARRAYS]);
    }
};

// Arrays: x, the values, the owners.
template <class T, class Value, class Index, int N>
struct IndexWrite : Following<Index, N> {
    template <class Position>
    void operator()(const Position &at) const {
        auto found = this->follow(at);
        if (found.is_inside && *at.template cell<int64>(2, found.owner) == at.columns[ARRAYS]) {
            at.template cell<T>(0, found.offset) = *at.template cell<Value>(1);
        }
    }
};
