// Bodies for elements.cu that sort and search.
//
// The sort is a stable merge sort in which each element finds its own place. Rank sorts runs of
// RUN elements by counting, and each launch of Merge doubles the runs by a binary search.
#pragma once

#include "common/arrays.cuh"

// Returns the first position below `end` where `holds` is true. It must be true at all later ones.
template <class Test>
int64 first_where(int64 begin, int64 end, Test holds) {
    while (begin < end) {
        int64 middle = (begin + end) / 2;
        if (holds(middle)) {
            end = middle;
        } else {
            begin = middle + 1;
        }
    }
    return begin;
}

// Arrays: the new order, the new keys, the keys, and for Merge their order. Then the position in
// the row.
struct Runs {
    int64 length, run, is_descending;
    int64 steps[4];  // along the row, in each array

    // NaN is the largest of all.
    template <class Key>
    bool precedes(Key a, Key b, bool wins_ties) const {
        bool is_tie = a == b || (is_nan(a) && is_nan(b));
        return is_tie ? wins_ties : (a < b || is_nan(b)) != bool(is_descending);
    }
};

template <class T>
struct Rank : Runs {
    template <class Position>
    void operator()(const Position &at) const {
        auto key = [&](int64 i) { return *at.template cell<T>(2, i * steps[2]); };
        int64 own = at.columns[ARRAYS], begin = own & -run, end = min(begin + run, length);
        int64 place = begin;
        Wide<T> x = key(own);
#pragma unroll 1
        for (int64 i = begin; i < end; i++) place += precedes(key(i), x, i < own);
        at.template cell<int64>(0, place * steps[0]) = own;
        at.template cell<T>(1, place * steps[1]) = x;
    }
};

template <class T>
struct Merge : Runs {
    template <class Position>
    void operator()(const Position &at) const {
        auto key = [&](int64 i) { return *at.template cell<T>(2, i * steps[2]); };
        int64 own = at.columns[ARRAYS], other = (own & -run) ^ run;
        Wide<T> x = key(own);
        int64 beaten = first_where(other, min(other + run, length),
                                   [&](int64 i) { return !precedes(key(i), x, other < own); });
        int64 place = (own & ~run) + beaten - other;
        at.template cell<int64>(0, place * steps[0]) = *at.template cell<int64>(3, own * steps[3]);
        at.template cell<T>(1, place * steps[1]) = x;
    }
};

// Arrays: the result, the sorted rows, the values. NaN, on either side, sends it to the right.
template <class Result, class Key, class Value>
struct Bisect {
    int64 length, step, is_right;

    template <class Position>
    void operator()(const Position &at) const {
        auto value = *at.template cell<Value>(2);
        at.template cell<Result>(0) = first_where(0, length, [&](int64 i) {
            auto met = *at.template cell<Key>(1, i * step);
            return is_right ? met > value : met >= value;
        });
    }
};

// Arrays: the result, x, the tests, and their ascending order.
template <class T, class Test>
struct IsIn {
    int64 length, inverts;

    template <class Position>
    void operator()(const Position &at) const {
        auto x = *at.template cell<T>(1);
        auto test = [&](int64 i) {
            int64 chosen = *at.template cell<int64>(3, i * sizeof(int64));
            return *at.template cell<Test>(2, chosen * sizeof(Test));
        };
        int64 found = first_where(0, length, [&](int64 i) { return !(test(i) < x); });
        at.template cell<bool>(0) = (found < length && test(found) == x) != bool(inverts);
    }
};

// Arrays: the result, x. One thread sums a whole row in order, because the result will be searched,
// and a tree of sums might not be monotonic.
template <class T>
struct RunningSum {
    int64 length, result_step, x_step;

    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> sum = 0;
        for (int64 i = 0; i < length; i++) {
            at.template cell<T>(0, i * result_step) = sum += *at.template cell<T>(1, i * x_step);
        }
    }
};

// Arrays: the new order of some rows, the rows, their order. Then the position in that order.
// With a `run` of 1 no order is read, since it is still the rows' own.
template <class T>
struct MergeRows {
    int64 length, run, width, row_step, column_step;

    template <class Position>
    void operator()(const Position &at) const {
        auto row = [&](int64 i) { return run > 1 ? *at.template cell<int64>(2, 8 * i) : i; };
        int64 own = at.columns[ARRAYS], other = (own & -run) ^ run, own_row = row(own);
        int64 beaten = first_where(other, min(other + run, length), [&](int64 i) {
            for (int64 column = 0, rival = row(i); column < width; column++) {
                auto a = *at.template cell<T>(1, own_row * row_step + column * column_step);
                auto b = *at.template cell<T>(1, rival * row_step + column * column_step);
                if (a != b && !(is_nan(a) && is_nan(b))) return a < b || is_nan(b);
            }
            return own < other;
        });
        at.template cell<int64>(0, 8 * ((own & ~run) + beaten - other)) = own_row;
    }
};
