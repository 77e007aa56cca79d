// What winograd.c is told. Strides are in elements.
#pragma once

#include "epilogue.h"

// Each instruction set links its own copy.
#define winograd JOIN(winograd, ISA)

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
    const Epilogue *epilogue;  // Only of a layer, whose weights are packed as layer.c has them.
} WinogradPlan;

INLINE Maps maps_of(const Array *images) {
    const int64_t *shape = images->shape, *strides = images->strides;
    return (Maps){shape[1], shape[2], shape[3], strides[0], strides[1], strides[2], strides[3]};
}

// Data: outputs, inputs, weights, bias or NULL, residual or NULL. It may decline after it has
// written some outputs.
Status winograd(const void *plan, char *const *data);
