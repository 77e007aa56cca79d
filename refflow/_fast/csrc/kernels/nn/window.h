// The geometry of a sliding window, shared by convolution and pooling.
#pragma once

#include "runtime/arguments.h"

// A window that slides along one dim.
typedef struct {
    int64_t input, output, size, stride, padding, dilation;
} Axis;

// Kernels whose vectors lie along the channels need at least this many, on every instruction set.
enum { WIDEST_VECTOR = 16 };

// The input position that a tap of the window reads for an output position. It may be in the
// padding.
INLINE int64_t input_position(const Axis *axis, int64_t output, int64_t tap) {
    return output * axis->stride + tap * axis->dilation - axis->padding;
}

INLINE bool is_inside(const Axis *axis, int64_t position) {
    return 0 <= position && position < axis->input;
}

INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return smaller(larger(x, low), high); }

// The output positions for which a tap reads the input and not the padding.
INLINE Range outputs_inside(const Axis *axis, int64_t tap) {
    int64_t first = input_position(axis, 0, tap);
    int64_t begin = divide_up(larger(0, -first), axis->stride);
    int64_t end = divide_up(larger(0, axis->input - first), axis->stride);
    return (Range){begin, smaller(end, axis->output)};
}

// A `Window` arrives as its kernel, stride, padding and dilation, each with an item for each dim,
// and then its ceil_mode.
INLINE int rank_of(const Attribute *window) { return window->count / 4; }

// One of the window's dims, between an input and an output whose last dims are the window's.
INLINE Axis axis_of(const Attribute *window, int dim, const Array *input, const Array *output) {
    int rank = rank_of(window), back = dim - rank;
    const int64_t *own = window->items + dim;
    return (Axis){input->shape[input->ndim + back],
                  output->shape[output->ndim + back],
                  own[0],
                  own[rank],
                  own[2 * rank],
                  own[3 * rank]};
}

// Returns whether every position within a plane, padding included, fits in 32 bits.
INLINE bool has_short_reach(const Axis *axes, int count) {
    double reach = 0;
    for (const Axis *axis = axes; axis < axes + count; axis++) {
        reach = reach * axis->input + axis->input + axis->padding +
                (double)axis->output * axis->stride + (double)axis->size * axis->dilation;
    }
    return reach < 0x1p31;
}

// Fills a kernel's `count` axes. The first are of size 1 if the window has fewer. Returns false if
// the kernel cannot take the window.
INLINE bool read_axes(Axis *axes, int count, const Attribute *window, const Array *input,
                      const Array *output) {
    int missing = count - rank_of(window);
    if (missing < 0) return false;
    for (int i = 0; i < count; i++) {
        axes[i] =
            i < missing ? (Axis){1, 1, 1, 1, 0, 1} : axis_of(window, i - missing, input, output);
    }
    return has_short_reach(axes, count);
}
