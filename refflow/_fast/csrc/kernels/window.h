// The geometry of a sliding window, shared by convolution and pooling.
#pragma once

#include "../runtime.h"

// The input position that a tap of the window reads for an output position. It may be in the
// padding.
INLINE int64_t input_position(const Axis *axis, int64_t output, int64_t tap) {
    return output * axis->stride + tap * axis->dilation - axis->padding;
}

INLINE bool is_inside(const Axis *axis, int64_t position) {
    return 0 <= position && position < axis->input;
}

// The output positions for which a tap reads the input and not the padding.
INLINE Range outputs_inside(const Axis *axis, int64_t tap) {
    int64_t first = input_position(axis, 0, tap);
    int64_t begin = divide_up(larger(0, -first), axis->stride);
    int64_t end = divide_up(larger(0, axis->input - first), axis->stride);
    return (Range){begin, smaller(end, axis->output)};
}
