// The algorithms for a convolution or one of its gradients. choose_convolution.c tries them in
// turn.
#pragma once

#include "kernels/common/staging.h"
#include "kernels/nn/window.h"

// Each instruction set and precision links its own copy.
#define convolve_depthwise JOIN(convolve_depthwise, VARIANT)
#define convolve_depthwise_last JOIN(convolve_depthwise_last, VARIANT)
#define convolve_directly JOIN(convolve_directly, VARIANT)
#define suits_winograd JOIN(suits_winograd, VARIANT)

enum { AXES = 3 };

// What is computed, and so the order of the tensors.
typedef enum {
    FORWARD,          // y, x, weight, an optional bias.
    INPUT_GRADIENT,   // x, y, weight.
    WEIGHT_GRADIENT,  // weight, x, y.
} Direction;

// In a gradient, `y` is the output's gradient, and the result takes the place of `x` or `weight`.
typedef struct {
    const Arguments *arguments;
    Direction direction;
    const Array *x, *y, *weight;
    int64_t groups;
    Axis axes[AXES];
} Convolution;

// Each declines a convolution that it does not support.
Status convolve_depthwise(const Convolution *convolution);
Status convolve_depthwise_last(const Convolution *convolution);
Status convolve_directly(const Convolution *convolution);

bool suits_winograd(const Convolution *convolution);

// Whether each channel has a filter of its own, which is at most two-dimensional.
INLINE bool is_depthwise(const Convolution *convolution) {
    const Array *x = convolution->x;
    return x->ndim <= 4 && convolution->groups == x->shape[1] &&
           convolution->groups == convolution->y->shape[1];
}

// Runs a kernel on images that are dense in this order, and on contiguous weights and bias.
INLINE Status run_in_order(const Convolution *convolution, Order order, Kernel kernel,
                           const void *plan) {
    Staging staging;
    start_staging(&staging, convolution->arguments);
    for (int i = 0; i < convolution->arguments->tensor_count; i++) {
        const Array *array = tensor(convolution->arguments, i);
        if (array == convolution->x || array == convolution->y) {
            stage_real(&staging, array, i ? READ : WRITTEN, &order);
        } else {
            stage_contiguous_real(&staging, array, i ? READ : WRITTEN);
        }
    }
    return run_staged(&staging, kernel, plan);
}
