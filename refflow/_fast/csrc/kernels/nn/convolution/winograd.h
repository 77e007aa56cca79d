// The plan that the Winograd kernels take. Strides are in elements.
#pragma once

#include "kernels/linalg/epilogue.h"

// Each instruction set links its own copy.
#define winograd JOIN(winograd, ISA)
#define winograd_weights JOIN(winograd_weights, ISA)
#define correct_weights JOIN(correct_weights, ISA)
#define suits_sampling JOIN(suits_sampling, ISA)

// The channels of a batch of images.
typedef struct {
    int64_t channels, height, width;
    int64_t image_stride, channel_stride, row_stride, column_stride;
} Maps;

typedef struct {
    int64_t images, top, left;  // The padding.
    Maps inputs, outputs;
    int64_t filter_stride, channel_stride;  // Of the weights, whose taps are dense.
    bool flipped;                           // For the input's gradient.
    // Set only for a fused layer, whose weights are packed as in layer.c.
    const Epilogue *epilogue;
} WinogradPlan;

INLINE Maps maps_of(const Array *images) {
    const int64_t *shape = images->shape, *strides = images->strides;
    return (Maps){shape[1], shape[2], shape[3], strides[0], strides[1], strides[2], strides[3]};
}

// Data: outputs, inputs, weights, bias or NULL, residual or NULL. It may decline after it has
// written some outputs.
Status winograd(const void *plan, char *const *data);

// Data: the weights' gradient, the inputs, the outputs' gradient, all contiguous. It too may
// decline after it has written.
Status winograd_weights(const void *plan, char *const *data);

// The check of the weight gradient, on the same data: see winograd_samples.c.

// Whether the check is likely to pass at a cost that leaves a gain.
bool suits_sampling(const WinogradPlan *plan, float *const *data);

// Sums directly where the error is too large, or declines. `variances` has the square of the
// estimated error, in units of u, as [panel of filters][channel][PANEL_WIDTH].
Status correct_weights(const WinogradPlan *plan, float *const *data, float *variances);
