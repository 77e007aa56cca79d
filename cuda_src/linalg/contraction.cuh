// A contraction is what matrix products and convolutions have in common:
//
//   result[batch, row, column] = bias + the sum over `term` of a[batch, row, term] b[batch, term,
//   column]
//
// Each of the four indices counts through up to four dims of the tensors. `a` may be seen through
// windows: a row and a term then add up to a point of an image, and outside the image `a` is 0.
// contraction.py defines ELEMENT and INDEX, and packs `Arguments`.
//
// A long sum with few results is cut into parts. The first launch then leaves a partial sum for
// each, and a second adds these in order. There are no atomics, so results can be reproduced.
#pragma once

#include "common/arrays.cuh"

template <bool CONDITION, class Yes, class No>
struct Either {
    using Type = Yes;
};
template <class Yes, class No>
struct Either<false, Yes, No> {
    using Type = No;
};

using T = ELEMENT;
using Word = Either<sizeof(T) == 8, uint64, uint32>::Type;
using Sum = Either<is_floating<Wide<T>>, Wide<T>, Word>::Type;  // unsigned integers may wrap
using Index = INDEX;  // unsigned too, so that a point before the image lies far beyond it

constexpr int THREADS = 256, WARP = 32, AXIS_DIMS = 4, IMAGE_DIMS = 3;
constexpr Index OUTSIDE = Index(1) << (8 * sizeof(Index) - 2);
enum Role { RESULT, A, B, BIAS, ROLES };

// What one index contributes to an operand's address: an offset, and a point of the image.
struct alignas(16) Place {
    Index offset, point[IMAGE_DIMS];
};

struct Position {
    Index offsets[ROLES], point[IMAGE_DIMS];

    Place in(Role role) const { return {offsets[role], {point[0], point[1], point[2]}}; }
};

struct Axis {
    Index count;
    struct {
        Index size, multiplier, shift;  // `multiplier` and `shift` divide by `size`.
        Position step;
    } dims[AXIS_DIMS];  // innermost first

    Position locate(Index index, Position position = {}) const {
#pragma unroll
        for (const auto &dim : dims) {
            Index outer = sizeof(Index) == 4
                              ? (__umulhi(index, dim.multiplier) + index) >> dim.shift
                              : index / dim.size;
            Index digit = index - outer * dim.size;
            for (int i = 0; i < ROLES; i++) position.offsets[i] += digit * dim.step.offsets[i];
            for (int i = 0; i < IMAGE_DIMS; i++) position.point[i] += digit * dim.step.point[i];
            index = outer;
        }
        return position;
    }

    // An index from `end` on gets a place where the operand reads as 0.
    Place place(Role role, Index index, Index end, Position from = {}) const {
        Place found = locate(index, from).in(role);
        if (role == B) found.point[0] = 0;
        if (index >= end) found.point[0] = OUTSIDE;
        return found;
    }
};

// How the threads of a block share the reading of an operand.
struct Reading {
    Index along_terms;  // whether neighbouring terms lie closer than neighbouring rows or columns
    Index in_packs;     // whether the strides allow 16 bytes at a time in that direction
};

struct Arguments {
    void *result;  // or the partial sums, in the first of two launches
    const T *a;    // or the partial sums, in the second
    const T *b, *bias;
    Index is_second_launch, parts, terms_per_part;
    Index has_bias;
    // Whether a term outside the image is skipped, since 0 times an infinity would be NaN.
    Index skips_outside;
    Index result_along_rows, batch_is_innermost;
    Reading readings[2];
    Index image[IMAGE_DIMS];
    Position origin;
    Axis batches, rows, columns, terms;

    bool is_inside(Role role, const Place &line, const Place &term) const {
        if (role == B) return line.point[0] + term.point[0] == 0;
        bool inside = true;
        for (int i = 0; i < IMAGE_DIMS; i++) inside &= line.point[i] + term.point[i] < image[i];
        return inside;
    }

    Position locate(Index batch, Index row, Index column) const {
        return columns.locate(column, rows.locate(row, batches.locate(batch, origin)));
    }

    void finish(Index offset, Index in_bias, Sum sum) const {
        store(static_cast<T *>(result) + offset, has_bias ? sum + Sum(load(bias + in_bias)) : sum);
    }

    uint64 outputs() const { return uint64(batches.count) * rows.count * columns.count; }

    void leave_partial(Index part, Index batch, Index row, Index column, Sum sum) const {
        uint64 output = (uint64(batch) * rows.count + row) * columns.count + column;
        static_cast<Sum *>(result)[part * outputs() + output] = sum;
    }

    // The second launch has a thread for each output.
    void add_partials() const {
        uint64 output = uint64(blockIdx.x) * THREADS + threadIdx.x;
        if (output >= outputs()) return;
        const Sum *partials = reinterpret_cast<const Sum *>(a) + output;
        Sum sum = 0;
#pragma unroll 4
        for (Index part = 0; part < parts; part++) sum += partials[part * outputs()];
        Index line = Index(output) / columns.count;
        Position at = locate(line / rows.count, line % rows.count, Index(output) % columns.count);
        finish(at.offsets[RESULT], at.offsets[BIAS], sum);
    }
};
