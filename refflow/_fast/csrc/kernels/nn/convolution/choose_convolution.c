// The entry points of convolution and its gradients. Each tries the specialised algorithms first.
#include "convolution.h"
#include "kernels/common/slices.h"
#include "kernels/linalg/matmul.h"

#if REAL_BYTES == 4
#include "winograd.h"
#endif

// Views a channels-last image as pixels x channels. Returns false if it has another layout.
static bool as_pixels(Array *matrix, const Array *image) {
    assign(matrix, image);
    matrix->ndim = 2, matrix->shape[0] = image->numel / image->shape[1];
    matrix->strides[0] = image->shape[1], matrix->strides[1] = 1;
    return is_dense_in(image, with_innermost(image->ndim, 1));
}

// A 1x1 convolution of channels-last images is a matrix product without any copy.
static Status multiply_pixels(const Convolution *convolution) {
    for (const Axis *axis = convolution->axes; axis < convolution->axes + AXES; axis++) {
        if (axis->size != 1 || axis->stride != 1 || axis->padding || axis->input != axis->output)
            return DECLINED;
    }
    Array x, y, weight, weight_t, x_t;
    if (convolution->groups > 1 || !as_pixels(&x, convolution->x) || !as_pixels(&y, convolution->y))
        return DECLINED;
    assign(&weight, convolution->weight), weight.ndim = 2;
    transpose_matrices(&weight_t, &weight), transpose_matrices(&x_t, &x);
    const Arguments *arguments = convolution->arguments;
    switch (convolution->direction) {
        case FORWARD:
            return multiply_arrays(arguments, &y, &x, &weight_t, tensor(arguments, 3));
        case INPUT_GRADIENT:
            return multiply_arrays(arguments, &x, &y, &weight, NULL);
        default:
            return multiply_arrays(arguments, &weight_t, &x_t, &y, NULL);
    }
}

#if REAL_BYTES == 4
enum {
    FEWEST_CHANNELS = 24,         // With fewer, Winograd's transforms cost more than they save.
    FEWEST_TILES = 4,             // Each weight is transformed too.
    FEWEST_SAMPLED_PIXELS = 384,  // For the weight gradient, whose check has a fixed cost.
};

bool suits_winograd(const Convolution *convolution) {
    const Array *x = convolution->x, *y = convolution->y;
    if (!uses_winograd || convolution->groups > 1 || x->ndim != 4) return false;
    for (const Axis *axis = convolution->axes + 1; axis < convolution->axes + AXES; axis++) {
        if (axis->size != 3 || axis->stride != 1 || axis->dilation != 1 || axis->padding > 2)
            return false;
    }
    int64_t tiles = y->shape[0] * divide_up(y->shape[2], 4) * divide_up(y->shape[3], 4);
    bool mostly_fills_tiles = 2 * y->shape[0] * y->shape[2] * y->shape[3] >= 16 * tiles;
    return smaller(x->shape[1], y->shape[1]) >= FEWEST_CHANNELS && tiles >= FEWEST_TILES &&
           mostly_fills_tiles;
}

static Status find_weights_by_winograd(const Convolution *convolution) {
    if (convolution->y->numel / convolution->y->shape[1] < FEWEST_SAMPLED_PIXELS) return DECLINED;
    Staging staging;
    start_staging(&staging, convolution->arguments);
    stage_contiguous_real(&staging, convolution->weight, WRITTEN);
    const Array *x = stage_contiguous_real(&staging, convolution->x, READ);
    const Array *y = stage_contiguous_real(&staging, convolution->y, READ);
    int64_t top = convolution->axes[1].padding, left = convolution->axes[2].padding;
    WinogradPlan plan = {x->shape[0], top, left, maps_of(x), maps_of(y), 9 * x->shape[1], 9};
    return run_staged(&staging, winograd_weights, &plan);
}

// The input's gradient is a convolution too, with the filters flipped and transposed.
static Status convolve_by_winograd(const Convolution *convolution) {
    if (!suits_winograd(convolution)) return DECLINED;
    if (convolution->direction == WEIGHT_GRADIENT) return find_weights_by_winograd(convolution);
    const Arguments *arguments = convolution->arguments;
    Staging staging;
    start_staging(&staging, arguments);
    const Array *outputs = stage_real(&staging, tensor(arguments, 0), WRITTEN, NULL);
    const Array *inputs = stage_real(&staging, tensor(arguments, 1), READ, NULL);
    stage_contiguous_real(&staging, convolution->weight, READ);
    stage_contiguous_real(&staging, tensor(arguments, 3), READ);

    int64_t top = convolution->axes[1].padding, left = convolution->axes[2].padding;
    int64_t filter = 9 * convolution->x->shape[1], images = inputs->shape[0];
    Maps from = maps_of(inputs), to = maps_of(outputs);
    WinogradPlan plan =
        convolution->direction == FORWARD
            ? (WinogradPlan){images, top, left, from, to, filter, 9}
            : (WinogradPlan){images, 2 - top, 2 - left, from, to, 9, filter, .flipped = true};
    return run_staged(&staging, winograd, &plan);
}
#else
// The check of Winograd's error is made for float32.
INLINE Status convolve_by_winograd(const Convolution *convolution) { return DECLINED; }
#endif

// The last attributes: window, groups.
static Status convolve(const Arguments *arguments, Direction direction, int x, int y, int weight) {
    const Attribute *last = &arguments->attributes[arguments->attribute_count - 2];
    Convolution convolution = {arguments,
                               direction,
                               tensor(arguments, x),
                               tensor(arguments, y),
                               tensor(arguments, weight),
                               last[1].integer};
    if (!read_axes(convolution.axes, AXES, &last[0], convolution.x, convolution.y)) return DECLINED;

    Status status = convolve_depthwise_last(&convolution);
    if (status == DECLINED) status = convolve_depthwise(&convolution);
    if (status == DECLINED) status = multiply_pixels(&convolution);
    if (status == DECLINED) status = convolve_by_winograd(&convolution);
    if (status == DECLINED) status = convolve_directly(&convolution);
    return status;
}

static Status convolution(const Arguments *arguments) {
    return convolve(arguments, FORWARD, 1, 0, 2);
}
EXPORT_SLICED(convolution, "xx--", dims_before(1))

static Status convolution_input(const Arguments *arguments) {
    return convolve(arguments, INPUT_GRADIENT, 0, 1, 2);
}
EXPORT_SLICED(convolution_input, "xx-", dims_before(1))

static Status convolution_weight(const Arguments *arguments) {
    return convolve(arguments, WEIGHT_GRADIENT, 1, 2, 0);
}
EXPORT_SLICED(convolution_weight, "+xx", dims_before(1))
