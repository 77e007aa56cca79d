// Bodies for elements.cu that combine neighbours: pooling, patches and resizing.
//
// An image has three spatial dims here, of which the first may have size 1. After the arrays'
// columns come the three coordinates.
#pragma once

#include "common/atomics.cuh"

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

// A running maximum of inputs that come in order. The first of equal values wins, or the last NaN.
template <class T>
struct Peak {
    T value = lowest<T>();
    int64 place = -1;

    void meet(T x, int64 at) {
        if (x > value || is_nan(x) || place < 0) value = x, place = at;
    }
};

// Arrays: the peaks, their places, x.
template <class T>
struct MaxPool : Sliding {
    template <class Position>
    void operator()(const Position &at) const {
        Peak<Wide<T>> peak;
        each_input(at.columns + ARRAYS, [&](int64 offset, int64 place) {
            peak.meet(*at.template cell<T>(2, offset), place);
        });
        at.template cell<T>(0) = peak.value;
        // A dilated window can miss the image altogether. Its place must still lie inside.
        at.template cell<int64>(1) =
            peak.place < 0 ? dims[0].size * dims[1].size * dims[2].size - 1 : peak.place;
    }
};

// Arrays: the result, the gradient of the peaks, and their places in the same layout. Each input
// sums over the windows in which it was the peak, so no atomics are needed.
template <class T>
struct MaxPoolBackward : Sliding {
    int64 image[3];

    template <class Position>
    void operator()(const Position &at) const {
        const int64 *input = at.columns + ARRAYS;
        int64 place = (input[0] * image[1] + input[1]) * image[2] + input[2];
        Wide<T> sum = 0;
        each_output(input, [&](int64 offset) {
            if (*at.template cell<int64>(2, offset * (8 / sizeof(T))) == place) {
                sum += *at.template cell<T>(1, offset);
            }
        });
        at.template cell<T>(0) = sum;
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

// Arrays: the result, y. Each input sums over the windows that contain it, so no atomics are
// needed.
template <class T>
struct WindowSumBackward : Sliding {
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
struct Resample : Taps<Index, Weight> {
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
struct ResampleBackward : Taps<Index, Weight> {
    template <class Position>
    void operator()(const Position &at) const {
        Wide<T> y = *at.template cell<T>(1);
        this->each_tap(at, [&](int64 offset, Wide<Weight> weight) {
            Add::to(at.template cell<Sum>(0, offset).address, Sum(weight * y));
        });
    }
};

// The same without atomics: a thread goes through all the outputs of a line.
template <class Sum, class T, class Index, class Weight>
struct ResampleBackwardInOrder : Taps<Index, Weight> {
    int64 outputs, steps[3];  // from output to output, in all arrays but the first

    template <class Position>
    void operator()(Position at) const {
#pragma unroll 1
        for (int64 output = 0; output < outputs; output++) {
            this->each_tap(at, [&](int64 offset, Wide<Weight> weight) {
                auto sum = at.template cell<Sum>(0, offset);
                sum = *sum + Sum(weight * *at.template cell<T>(1));
            });
            for (int array = 1; array < 4; array++) at.columns[array] += steps[array - 1];
        }
    }
};

// Arrays: the winners' places, x, and for each of RANK dims the inputs of each box.
template <class T, int RANK>
struct BoxArgmax {
    struct {
        int64 members, member_step;
        int64 size, step;  // of x
    } dims[RANK];

    template <int D = 0, class Position, class Visit>
    void each_input(const Position &at, Visit visit, int64 offset = 0, int64 place = 0) const {
        if constexpr (D == RANK) {
            visit(*at.template cell<T>(1, offset), place);
        } else {
#pragma unroll 1
            for (int64 n = 0; n < dims[D].members; n++) {
                int64 i = *at.template cell<int64>(2 + D, n * dims[D].member_step);
                each_input<D + 1>(at, visit, offset + i * dims[D].step, place * dims[D].size + i);
            }
        }
    }

    template <class Position>
    void operator()(const Position &at) const {
        Peak<Wide<T>> peak;
        each_input(at, [&](Wide<T> x, int64 place) { peak.meet(x, place); });
        at.template cell<int64>(0) = peak.place;
    }
};

// Arrays: where each window of a fractional pooling starts, the draws. Then the window's number.
template <class T>
struct FractionalStarts {
    int64 last, total;

    template <class Position>
    void operator()(const Position &at) const {
        auto u = *at.template cell<T>(1);
        auto stride = rounded<T>(rounded<T>(last) / rounded<T>(max(total - 1, int64(1))));
        auto reached = [&](int64 n) {
            return int64(rounded<T>(rounded<T>(n + float64(u)) * stride));
        };
        int64 own = at.columns[2], start = min(max(reached(own) - reached(0), int64(0)), last);
        at.template cell<int64>(0) = own == total - 1 ? last : start;
    }
};
