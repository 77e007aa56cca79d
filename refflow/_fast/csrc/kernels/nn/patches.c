// `unfold` and `fold`. Each tap of the window makes one row of the matrix from a plane.
#include "kernels/common/slices.h"
#include "window.h"

typedef struct {
    int64_t planes;
    Axis axes[2];
} PatchPlan;

INLINE void move_row(Real *restrict matrix, Real *restrict image, int64_t stride, int64_t count,
                     const bool folds) {
    for (int64_t i = 0; i < count; i++) {
        if (folds) {
            image[i * stride] += matrix[i];
        } else {
            matrix[i] = image[i * stride];
        }
    }
}

INLINE Status move_planes(const Call *call, Range planes, const bool folds) {
    const Axis *down = ((const PatchPlan *)call->plan)->axes, *across = down + 1;
    int64_t inputs = down->input * across->input, outputs = down->output * across->output;
    int64_t taps = down->size * across->size;
    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        Real *image = (Real *)call->data[!folds] + plane * inputs;
        Real *matrix = (Real *)call->data[folds] + plane * taps * outputs;
        if (folds) memset(image, 0, inputs * sizeof(Real));
        for (int64_t i = 0; i < down->size; i++) {
            Range rows = outputs_inside(down, i);
            for (int64_t j = 0; j < across->size; j++, matrix += outputs) {
                Range columns = outputs_inside(across, j);
                bool is_whole = length(rows) == down->output && length(columns) == across->output;
                if (!folds && !is_whole) memset(matrix, 0, outputs * sizeof(Real));
                for (int64_t row = rows.begin; row < rows.end && length(columns) > 0; row++) {
                    Real *line = matrix + row * across->output + columns.begin;
                    Real *pixels = image + input_position(down, row, i) * across->input +
                                   input_position(across, columns.begin, j);
                    if (across->stride == 1) {
                        move_row(line, pixels, 1, length(columns), folds);
                    } else {
                        move_row(line, pixels, across->stride, length(columns), folds);
                    }
                }
            }
        }
    }
    return DONE;
}

static Status unfold_planes(const void *call, Range planes) {
    return move_planes(call, planes, false);
}

static Status fold_planes(const void *call, Range planes) {
    return move_planes(call, planes, true);
}

static Status for_planes(const PatchPlan *plan, char *const *data, Task task) {
    const Axis *down = plan->axes, *across = down + 1;
    int64_t grain = grain_for(down->size * down->output * across->size * across->output);
    return parallel_for(plan->planes, grain, task, &(Call){plan, data});
}

static Status unfold_all(const void *plan, char *const *data) {
    return for_planes(plan, data, unfold_planes);
}

static Status fold_all(const void *plan, char *const *data) {
    return for_planes(plan, data, fold_planes);
}

// The last attribute is the window. No tensor has a dim for each axis of the windows' grid.
static Status move_patches(const Arguments *arguments, const Array *images, Kernel kernel) {
    PatchPlan plan = {count_elements(images, 0, images->ndim - 2)};
    const Attribute *window = &arguments->attributes[arguments->attribute_count - 1];
    if (!read_axes(plan.axes, 2, window, images, images)) return DECLINED;
    for (Axis *axis = plan.axes; axis < plan.axes + 2; axis++) {
        int64_t room = axis->input + 2 * axis->padding - (axis->size - 1) * axis->dilation - 1;
        axis->output = room / axis->stride + 1;
    }
    return run_contiguous_reals(arguments, 1, kernel, &plan);
}

// Tensors: the matrices, the images.
static Status im2col(const Arguments *arguments) {
    return move_patches(arguments, tensor(arguments, 1), unfold_all);
}
EXPORT_SLICED(im2col, "xx", dims_before(tensor(arguments, 0)->ndim - 1))

// Tensors: the images, the matrices.
static Status col2im(const Arguments *arguments) {
    return move_patches(arguments, tensor(arguments, 0), fold_all);
}
EXPORT_SLICED(col2im, "xx", dims_before(tensor(arguments, 1)->ndim - 1))
