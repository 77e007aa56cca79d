// Convolution and its gradients, on contiguous arrays with three spatial dims.
//
// Take one image and one group. Its unfolded input U has a row for each (input channel, tap) and a
// column for each output pixel, and the weights W are a matrix as they lie. Then
//
//   the output is W U + bias,   the weight gradient is the sum over images of G U^T,
//   and the input gradient is W^T G, folded: each element is added to the place it was read from.
//
// U never exists whole. The matrix product asks for it a block at a time, as it packs its panels.
// For a 1x1 window that neither strides nor pads, U is the input itself.
//
// Positions within one channel of one image, padding included, must fit in 32 bits.
#include "convolution.h"

#include "kernels/linalg/gemm.h"

enum { MAX_VECTORS = MAX_BLOCK_COLUMNS / LANES };

typedef struct {
    int64_t images, groups, input_channels, output_channels;  // Channels are per group.
    const Axis *axes;
} ConvolutionPlan;

typedef struct {
    int64_t taps, inputs, outputs;  // Per channel.
    int64_t depth;                  // The rows of U.
    bool unfolds;                   // Whether U differs from the input.
} Sizes;

static Sizes sizes_of(const ConvolutionPlan *plan) {
    Sizes sizes = {1, 1, 1, 0, false};
    for (const Axis *axis = plan->axes; axis < plan->axes + AXES; axis++) {
        sizes.taps *= axis->size;
        sizes.inputs *= axis->input;
        sizes.outputs *= axis->output;
        sizes.unfolds |= axis->size != 1 || axis->stride != 1 || axis->padding != 0 ||
                         axis->input != axis->output;
    }
    sizes.depth = plan->input_channels * sizes.taps;
    return sizes;
}

// Splits a flat index over the last two sizes of three.
INLINE void unravel(int64_t flat, int64_t height, int64_t width, int64_t index[AXES]) {
    index[2] = flat % width;
    index[1] = flat / width % height;
    index[0] = flat / width / height;
}

// Advances such an index by one, without dividing.
INLINE void step(int64_t height, int64_t width, int64_t index[AXES]) {
    if (++index[2] < width) return;
    index[2] = 0;
    if (++index[1] < height) return;
    index[1] = 0;
    index[0]++;
}

// Where the windows of LANES neighbouring output pixels start.
typedef struct {
    IntVector corner[AXES];
    IntVector offset;  // Of the corner, within a channel.
    IntVector exists;  // Off for lanes beyond the last pixel.
    int spacing;       // Of the offsets, if it is always 1 or always 2. Otherwise 0.
} Windows;

static void locate_windows(const Axis *axes, Range pixels, Windows *windows, int64_t vectors) {
    int64_t index[AXES];
    unravel(pixels.begin, axes[1].output, axes[2].output, index);
    memset(windows, 0, vectors * sizeof *windows);
    for (int64_t vector = 0; vector < vectors; vector++) {
        Windows *these = &windows[vector];
        these->spacing = axes[2].stride <= 2 ? axes[2].stride : 0;
        for (int lane = 0; lane < smaller(LANES, length(pixels) - vector * LANES); lane++) {
            int64_t offset = 0;
            for (int axis = 0; axis < AXES; axis++) {
                int64_t position = input_position(&axes[axis], index[axis], 0);
                these->corner[axis][lane] = position;
                offset = offset * axes[axis].input + position;
            }
            these->offset[lane] = offset;
            these->exists[lane] = -1;
            if (offset != these->offset[0] + lane * these->spacing) these->spacing = 0;
            step(axes[1].output, axes[2].output, index);
        }
    }
}

// What one tap reads for LANES neighbouring output pixels. It is the same in every channel.
typedef struct {
    IntVector inside;
    LaneInt offsets[LANES];  // For a gather. Lanes in the padding read element 0 and drop it.
    int32_t first;           // For whole vectors, loaded from here.
    int spacing;             // How many of those: 1, 2, or 0 to gather instead.
} Reads;

static void locate_reads(const Axis *axes, const int64_t tap[AXES], const Windows *windows,
                         Reads *reads, int64_t vectors) {
    int32_t shifts[AXES], shift = 0;
    int64_t inputs = axes[0].input * axes[1].input * axes[2].input;
    for (int axis = 0; axis < AXES; axis++) {
        shifts[axis] = tap[axis] * axes[axis].dilation;
        shift = shift * axes[axis].input + shifts[axis];
    }
    for (int64_t vector = 0; vector < vectors; vector++) {
        const Windows *these = &windows[vector];
        IntVector inside = these->exists;
        for (int axis = 0; axis < AXES; axis++) {
            IntVector position = these->corner[axis] + shifts[axis];
            inside &= (position >= 0) & (position < (int32_t)axes[axis].input);
        }
        IntVector offsets = (these->offset + shift) & inside;
        reads[vector].inside = inside;
        memcpy(reads[vector].offsets, &offsets, sizeof offsets);
        int64_t first = reads[vector].first = these->offset[0] + shift;
        bool within_channel = first >= 0 && first + these->spacing * LANES <= inputs;
        reads[vector].spacing = within_channel ? these->spacing : 0;
    }
}

INLINE Vector read_tap(const Real *channel, const Reads *reads) {
    Vector values;
    if (reads->spacing == 1) {
        values = load(channel + reads->first);
    } else if (reads->spacing == 2) {
        values = load_every_other(channel + reads->first);
    } else {
        for (int lane = 0; lane < LANES; lane++) values[lane] = channel[reads->offsets[lane]];
    }
    return (Vector)((IntVector)values & reads->inside);
}

// Packs a block of U, at most MAX_BLOCK_COLUMNS pixels wide.
static void unfold(const ConvolutionPlan *plan, const Real *image, Panels panels, Range rows,
                   Range pixels) {
    const Axis *axes = plan->axes;
    Sizes sizes = sizes_of(plan);
    int64_t panel_count = divide_up(length(pixels), PANEL_WIDTH);
    Windows windows[MAX_VECTORS];
    Reads reads[MAX_VECTORS];
    locate_windows(axes, pixels, windows, 2 * panel_count);

    // Tap by tap, so that the reads are located once for all the channels.
    for (int64_t first = rows.begin; first < smaller(rows.end, rows.begin + sizes.taps); first++) {
        int64_t tap[AXES];
        unravel(first % sizes.taps, axes[1].size, axes[2].size, tap);
        locate_reads(axes, tap, windows, reads, 2 * panel_count);
        const Real *channel = image + first / sizes.taps * sizes.inputs;
        for (int64_t row = first; row < rows.end; row += sizes.taps, channel += sizes.inputs) {
            Real *to = panels.data + (row - rows.begin) * panels.row_stride;
            for (int64_t panel = 0; panel < panel_count; panel++, to += panels.panel_stride) {
                store(to, read_tap(channel, &reads[2 * panel]));
                store(to + LANES, read_tap(channel, &reads[2 * panel + 1]));
            }
        }
    }
}

// The three arrays as matrices, for one group of one image: `index` counts groups fastest.

static Matrix input_matrix(const ConvolutionPlan *plan, Sizes sizes, char *data, int64_t index) {
    return (Matrix){(Real *)data + index * plan->input_channels * sizes.inputs, sizes.inputs, 1};
}

static Matrix output_matrix(const ConvolutionPlan *plan, Sizes sizes, char *data, int64_t index) {
    return (Matrix){(Real *)data + index * plan->output_channels * sizes.outputs, sizes.outputs, 1};
}

static Matrix weight_matrix(const ConvolutionPlan *plan, Sizes sizes, char *data, int64_t index) {
    int64_t group = index % plan->groups;
    return (Matrix){(Real *)data + group * plan->output_channels * sizes.depth, sizes.depth, 1};
}

// The forward pass. Data: output, input, weight, bias or NULL.

static Status pack_unfolded(const Product *product, Panels panels, Range depth, Range columns) {
    unfold(product->context, product->b.data, panels, depth, columns);
    return DONE;
}

static Status forward_part(const Call *call, int64_t index, Range channels, Range pixels) {
    const ConvolutionPlan *plan = call->plan;
    Sizes sizes = sizes_of(plan);
    Matrix bias = {(Real *)call->data[3], 1, 0};
    Product product = {
        .rows = plan->output_channels,
        .columns = sizes.outputs,
        .depth = sizes.depth,
        .c = output_matrix(plan, sizes, call->data[0], index),
        .a = weight_matrix(plan, sizes, call->data[2], index),
        .b = input_matrix(plan, sizes, call->data[1], index),
        .addend = submatrix(bias, index % plan->groups * plan->output_channels, 0),
        .pack_b = sizes.unfolds ? pack_unfolded : NULL,
        .context = plan,
    };
    return multiply(&product, channels, pixels);
}

static Status forward(const void *untyped, char *const *data) {
    const ConvolutionPlan *plan = untyped;
    Sizes sizes = sizes_of(plan);
    return multiply_in_parallel(plan->images * plan->groups, plan->output_channels, sizes.outputs,
                                sizes.depth, forward_part, &(Call){plan, data});
}

// The weight gradient. Data: its result, input, the output's gradient.

static Status pack_unfolded_transposed(const Product *product, Panels panels, Range pixels,
                                       Range rows) {
    int64_t stride = MAX_BLOCK_COLUMNS + LANES;
    Real *block = scratch(SCRATCH_KERNEL, length(rows) * stride * sizeof(Real));
    if (!block) return OUT_OF_MEMORY;
    for (int64_t begin = pixels.begin; begin < pixels.end; begin += MAX_BLOCK_COLUMNS) {
        Range run = {begin, smaller(begin + MAX_BLOCK_COLUMNS, pixels.end)};
        unfold(product->context, product->b.data, (Panels){block, PANEL_WIDTH, stride}, rows, run);
        pack_matrix(panels, (Matrix){block, 1, stride}, length(run), length(rows));
        panels.data += length(run) * panels.row_stride;
    }
    return DONE;
}

static Status weight_gradient_part(const Call *call, int64_t group, Range rows, Range columns) {
    const ConvolutionPlan *plan = call->plan;
    Sizes sizes = sizes_of(plan);
    Product product = {
        .rows = plan->output_channels,
        .columns = sizes.depth,
        .depth = sizes.outputs,
        .c = weight_matrix(plan, sizes, call->data[0], group),
        .pack_b = sizes.unfolds ? pack_unfolded_transposed : NULL,
        .context = plan,
    };
    for (int64_t image = 0; image < plan->images; image++) {
        int64_t index = image * plan->groups + group;
        product.a = output_matrix(plan, sizes, call->data[2], index);
        product.b = transposed(input_matrix(plan, sizes, call->data[1], index));
        Status status = multiply(&product, rows, columns);
        if (status != DONE) return status;
        product.addend = product.c;
    }
    return DONE;
}

static Status weight_gradient(const void *untyped, char *const *data) {
    const ConvolutionPlan *plan = untyped;
    Sizes sizes = sizes_of(plan);
    return multiply_in_parallel(plan->groups, plan->output_channels, sizes.depth,
                                plan->images * sizes.outputs, weight_gradient_part,
                                &(Call){plan, data});
}

// The input gradient. Data: its result, the output's gradient, weight.

enum { FOLD_ROWS = 288, FOLD_PIXELS = 224 };  // Of the block of W^T G that waits to be folded.

// Adds one tap's values for a run of output pixels to the inputs that it read.
static void fold_tap(const Axis *axes, const int64_t tap[AXES], const Real *values, Range pixels,
                     Real *channel) {
    Range inside = outputs_inside(&axes[2], tap[2]);
    int64_t width = axes[2].output, stride = axes[2].stride, index[AXES];
    unravel(pixels.begin, axes[1].output, width, index);
    for (int64_t line = pixels.begin - index[2]; line < pixels.end; line += width) {
        int64_t plane = input_position(&axes[0], index[0], tap[0]);
        int64_t row = input_position(&axes[1], index[1], tap[1]);
        if (is_inside(&axes[0], plane) && is_inside(&axes[1], row)) {
            int64_t begin = larger(inside.begin, pixels.begin - line);
            int64_t count = smaller(inside.end, pixels.end - line) - begin;
            Real *restrict to = channel + (plane * axes[1].input + row) * axes[2].input +
                                input_position(&axes[2], begin, tap[2]);
            const Real *restrict from = values + line + begin - pixels.begin;
            if (stride == 1) {
                for (int64_t i = 0; i < count; i++) to[i] += from[i];
            } else {
                for (int64_t i = 0; i < count; i++) to[i * stride] += from[i];
            }
        }
        index[2] = width - 1;
        step(axes[1].output, width, index);
    }
}

static Product transposed_product(const Call *call, Sizes sizes, int64_t index) {
    const ConvolutionPlan *plan = call->plan;
    return (Product){
        .rows = sizes.depth,
        .columns = sizes.outputs,
        .depth = plan->output_channels,
        .c = input_matrix(plan, sizes, call->data[0], index),
        .a = transposed(weight_matrix(plan, sizes, call->data[2], index)),
        .b = output_matrix(plan, sizes, call->data[1], index),
    };
}

static Status input_gradient_part(const Call *call, int64_t index, Range rows, Range columns) {
    Product product = transposed_product(call, sizes_of(call->plan), index);
    return multiply(&product, rows, columns);
}

static Status fold_channels(const Call *call, Sizes sizes, int64_t index, Range channels) {
    const Axis *axes = ((const ConvolutionPlan *)call->plan)->axes;
    Product whole = transposed_product(call, sizes, index), product = whole;
    Real *result = submatrix(whole.c, channels.begin, 0).data;
    memset(result, 0, length(channels) * sizes.inputs * sizeof(Real));

    product.rows = length(channels) * sizes.taps;
    product.a = submatrix(whole.a, channels.begin * sizes.taps, 0);
    Real *block = scratch(SCRATCH_KERNEL, product.rows * FOLD_PIXELS * sizeof(Real));
    if (!block) return OUT_OF_MEMORY;
    for (int64_t begin = 0; begin < sizes.outputs; begin += FOLD_PIXELS) {
        Range pixels = {begin, smaller(begin + FOLD_PIXELS, sizes.outputs)};
        product.columns = length(pixels);
        product.b = submatrix(whole.b, 0, begin);
        product.c = (Matrix){block, product.columns, 1};
        Status status = multiply(&product, (Range){0, product.rows}, (Range){0, product.columns});
        if (status != DONE) return status;

        const Real *values = block;
        for (int64_t channel = 0; channel < length(channels); channel++) {
            int64_t tap[AXES] = {0};
            for (int64_t i = 0; i < sizes.taps; i++, values += product.columns) {
                fold_tap(axes, tap, values, pixels, result + channel * sizes.inputs);
                step(axes[1].size, axes[2].size, tap);
            }
        }
    }
    return DONE;
}

static int64_t count_channel_blocks(const ConvolutionPlan *plan, Sizes sizes) {
    return smaller(plan->input_channels, divide_up(sizes.depth, FOLD_ROWS));
}

// A task owns whole channels of the result, so no two threads add to the same element.
static Status fold_blocks(const void *context, Range tasks) {
    const Call *call = context;
    const ConvolutionPlan *plan = call->plan;
    Sizes sizes = sizes_of(plan);
    int64_t blocks = count_channel_blocks(plan, sizes);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        Range channels = piece(plan->input_channels, blocks, task % blocks);
        Status status = fold_channels(call, sizes, task / blocks, channels);
        if (status != DONE) return status;
    }
    return DONE;
}

static Status input_gradient(const void *untyped, char *const *data) {
    const ConvolutionPlan *plan = untyped;
    Sizes sizes = sizes_of(plan);
    int64_t count = plan->images * plan->groups;
    if (!sizes.unfolds) {
        return multiply_in_parallel(count, sizes.depth, sizes.outputs, plan->output_channels,
                                    input_gradient_part, &(Call){plan, data});
    }
    int64_t blocks = count_channel_blocks(plan, sizes);
    int64_t grain = grain_for(sizes.depth / blocks * sizes.outputs * plan->output_channels / LANES);
    return parallel_for(count * blocks, grain, fold_blocks, &(Call){plan, data});
}

enum { SMALL_MAP = 64, MANY_CHANNELS = 128 };

// For a small map, the products are too narrow to be worth reading the weights for each image. When
// nothing is unfolded, the copies pay off only in wide layers.
static bool gains_as_one_image(const ConvolutionPlan *plan, Direction direction) {
    Sizes sizes = sizes_of(plan);
    bool is_wide = smaller(plan->input_channels, plan->output_channels) >= MANY_CHANNELS;
    return plan->images > 1 && sizes.outputs < SMALL_MAP &&
           (sizes.unfolds || (is_wide && direction != WEIGHT_GRADIENT));
}

// Copies a batch to lie as one image, whose first spatial dim counts the samples.
static Status convolve_as_one_image(const Convolution *convolution, Kernel kernel,
                                    ConvolutionPlan plan) {
    const Array *x = convolution->x;
    Order order = row_major(x->ndim);
    order.dims[x->ndim - 2] = 0, order.dims[x->ndim - 1] = 1;
    const Axis axes[AXES] = {{plan.images, plan.images, 1, 1, 0, 1}, plan.axes[1], plan.axes[2]};
    if (!has_short_reach(axes, AXES)) return DECLINED;
    plan.images = 1, plan.axes = axes;
    return run_in_order(convolution, order, kernel, &plan);
}

Status convolve_directly(const Convolution *convolution) {
    static const Kernel kernels[] = {forward, input_gradient, weight_gradient};
    const Array *x = convolution->x, *y = convolution->y;
    int64_t groups = convolution->groups;
    ConvolutionPlan plan = {x->shape[0], groups, x->shape[1] / groups, y->shape[1] / groups,
                            convolution->axes};
    Kernel kernel = kernels[convolution->direction];
    if (x->ndim <= 4 && gains_as_one_image(&plan, convolution->direction)) {
        Status status = convolve_as_one_image(convolution, kernel, plan);
        if (status != DECLINED) return status;
    }
    return run_in_order(convolution, row_major(x->ndim), kernel, &plan);
}
