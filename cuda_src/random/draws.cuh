// Bodies for elements.cu that draw random numbers.
//
// A position's column 1 is its counter. The 128 bits that this gives make several elements of a
// dense result, which lie `counters` apart so that a warp's writes are neighbours.
#pragma once

#include "common/arrays.cuh"
#include "random/philox.cuh"

template <class T>
struct Draw {
    static constexpr int PER_COUNTER = 16 / sizeof(Wide<T>);

    int64 count, counters;
    float64 first, second;  // the distribution's parameters
    uint64 key;

    template <class Position, class Value>
    void fill(const Position &at, Value value) const {
        Words words = Words::philox(at.columns[1], key);
#pragma unroll
        for (int n = 0; n < PER_COUNTER; n++) {
            if (at.columns[1] + n * counters >= count) return;
            at.template cell<T>(0, n * counters * sizeof(T)) = value(words, n);
        }
    }
};

// Draws 0 with probability `first`, and otherwise 1.
template <class T>
struct Kept : Draw<T> {
    template <class Position>
    void operator()(const Position &at) const {
        uint64 threshold = this->first * 0x1p32;
        this->fill(at, [&](const Words &words, int n) { return words.each[n] >= threshold; });
    }
};

// Draws uniformly from `first` up to `second`. A value that would round to `second` becomes
// `first`.
template <class T>
struct Uniform : Draw<T> {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> low = this->first, high = this->second;
        this->fill(at, [&](const Words &words, int n) {
            Wide<T> x = words.fraction<Wide<T>>(n) * (high - low) + low;
            return rounded<T>(x) == rounded<T>(high) ? low : x;
        });
    }
};

// Draws normals with the mean `first` and the deviation `second`, by the Box-Muller transform.
template <class T>
struct Normal : Draw<T> {
    template <class Position>
    void operator()(const Position &at) const {
        using W = Wide<T>;
        this->fill(at, [&](const Words &words, int n) {
            W radius = sqrt(-2 * log(1 - words.fraction<W>(n & ~1)));
            W turn = 2 * words.fraction<W>(n | 1);
            return radius * (n & 1 ? sinpi(turn) : cospi(turn)) * W(this->second) + W(this->first);
        });
    }
};
