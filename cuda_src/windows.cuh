// Bodies for elements.cu that combine neighbours: pooling, patches and resizing.
//
// An image has three spatial dims here, of which the first may have size 1. After the arrays'
// columns come the three coordinates.
#pragma once

#include "atomics.cuh"

struct Sliding {
    struct Dim {
        int64 kernel, padding;
        Divisor stride, dilation;
        int64 size, step;  // of the array that is read; `step` is its stride
        int64 tap_step;    // its stride from tap to tap, if it has an element for each
    } dims[3];

    // Calls `visit(offset, place)` for each input inside the window of an output, in order.
    template <class Visit>
    void each_input(const int64 *output, Visit visit) const {
        int64 begin[3], end[3];
#pragma unroll
        for (int d = 0; d < 3; d++) {
            const Dim &dim = dims[d];
            int64 first = output[d] * dim.stride.size - dim.padding, gap = dim.dilation.size;
            end[d] = min(first + dim.kernel * gap, dim.size);
            begin[d] = first < 0 ? first + dim.dilation.into(gap - 1 - first) * gap : first;
        }
#pragma unroll 1
        for (int64 z = begin[0]; z < end[0]; z += dims[0].dilation.size) {
#pragma unroll 1
            for (int64 y = begin[1]; y < end[1]; y += dims[1].dilation.size) {
                int64 offset = z * dims[0].step + y * dims[1].step;
                int64 place = (z * dims[1].size + y) * dims[2].size;
#pragma unroll 1
                for (int64 x = begin[2]; x < end[2]; x += dims[2].dilation.size) {
                    visit(offset + x * dims[2].step, place + x);
                }
            }
        }
    }

    // Calls `visit(offset)` for each output whose window has an input, from dim D on.
    template <int D = 0, class Visit>
    void each_output(const int64 *input, Visit visit, int64 offset = 0) const {
        if constexpr (D == 3) {
            visit(offset);
        } else {
            const Dim &dim = dims[D];
            int64 padded = input[D] + dim.padding;
            int64 output = min(int64(dim.stride.into(padded)), dim.size - 1);
            int64 inside = padded - output * dim.stride.size;
#pragma unroll 1
            for (; output >= 0 && inside < dim.kernel * dim.dilation.size;
                 output--, inside += dim.stride.size) {
                int64 tap = dim.dilation.into(inside);
                if (tap * dim.dilation.size != inside) continue;
                each_output<D + 1>(input, visit, offset + output * dim.step + tap * dim.tap_step);
            }
        }
    }
};

// Arrays: the peaks, their places, x. The first of equal values wins, or the last NaN.
template <class T>
struct MaxPool : Sliding {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> peak = lowest<Wide<T>>();
        int64 winner = -1;
        each_input(at.columns + ARRAYS, [&](int64 offset, int64 place) {
            Wide<T> x = *at.template cell<T>(2, offset);
            if (x > peak || is_nan(x) || winner < 0) peak = x, winner = place;
        });
        at.template cell<T>(0) = peak;
        // A dilated window can miss the image altogether. Its place must still lie inside.
        at.template cell<int64>(1) =
            winner < 0 ? dims[0].size * dims[1].size * dims[2].size - 1 : winner;
    }
};

// Arrays: the result, x.
template <class T>
struct WindowSum : Sliding {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> sum = 0;
        each_input(at.columns + ARRAYS,
                   [&](int64 offset, int64) { sum += *at.template cell<T>(1, offset); });
        at.template cell<T>(0) = sum;
    }
};

// Arrays: the result, y. Each input collects from the windows that see it, so no atomics.
template <class T>
struct WindowSpread : Sliding {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> sum = 0;
        each_output(at.columns + ARRAYS,
                    [&](int64 offset) { sum += *at.template cell<T>(1, offset); });
        at.template cell<T>(0) = sum;
    }
};

// Arrays: the result, x. Then the row and the column in the padded image.
template <class T>
struct Patches {
    struct {
        int64 padding, size, step;
    } rows, columns;

    template <class Position>
    void operator()(const Position &at) const {
        int64 y = at.columns[2] - rows.padding, x = at.columns[3] - columns.padding;
        bool is_inside = uint64(y) < uint64(rows.size) && uint64(x) < uint64(columns.size);
        at.template cell<T>(0) =
            is_inside ? *at.template cell<T>(1, y * rows.step + x * columns.step) : T{};
    }
};

// Arrays: a result or an operand, then another, the sources and the weights.
template <class Index, class Weight>
struct Taps {
    int64 count, source_step, weight_step;
    int64 size, step;  // of the dim that the sources name

    template <class Position, class Visit>
    void each_tap(const Position &at, Visit visit) const {
#pragma unroll 1
        for (int64 tap = 0; tap < count; tap++) {
            int64 source = *at.template cell<Index>(2, tap * source_step);
            if (uint64(source) >= uint64(size)) continue;
            visit(source * step, *at.template cell<Weight>(3, tap * weight_step));
        }
    }
};

template <class Result, class T, class Index, class Weight>
struct Blend : Taps<Index, Weight> {
    template <class Position>
    void operator()(const Position &at) const {
        decltype(Wide<T>() * Wide<Weight>()) sum = 0;
        this->each_tap(at, [&](int64 offset, Wide<Weight> weight) {
            sum += weight * *at.template cell<T>(1, offset);
        });
        at.template cell<Result>(0) = sum;
    }
};

template <class Sum, class T, class Index, class Weight>
struct Unblend : Taps<Index, Weight> {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> y = *at.template cell<T>(1);
        this->each_tap(at, [&](int64 offset, Wide<Weight> weight) {
            Add::to(at.template cell<Sum>(0, offset).address, Sum(weight * y));
        });
    }
};
