// float32 max pooling over contiguous planes, and its gradient.
//
// The vectors lie along a row of the output: each tap of the window in turn challenges the best so
// far of every output in the row. Positions within a plane must fit in 32 bits.
#include <math.h>

#include "window.h"

enum { RUN = 256 };  // Outputs of a row that are worked on together.

// The first of equal values stays, and a NaN beats everything before it.
INLINE void challenge(float *restrict best, int32_t *restrict where, const float *plane,
                      int32_t first, int32_t stride, int64_t count) {
    const float *values = plane + first;
    int32_t position = first;
    for (int64_t i = 0; i < count; i++, position += stride) {
        float value = values[i * stride];
        bool wins = (value > best[i]) | (value != value);
        best[i] = wins ? value : best[i];
        where[i] = wins ? position : where[i];
    }
}

// The taps of an output's window that read the input and not the padding.
INLINE Range taps_inside(const Axis *axis, int64_t output) {
    int64_t first = input_position(axis, output, 0);
    int64_t begin = first < 0 ? divide_up(-first, axis->dilation) : 0;
    bool overhangs = input_position(axis, output, axis->size - 1) >= axis->input;
    int64_t end =
        overhangs ? divide_up(larger(0, axis->input - first), axis->dilation) : axis->size;
    return (Range){begin, end};
}

// Pools some columns of the output. `inside` has, for each tap of a row, the columns that it
// serves.
static void pool_columns(const Axis *axes, const float *plane, Range columns, const Range *inside,
                         float *values, int64_t *indices) {
    const Axis *down = &axes[0], *across = &axes[1];
    // A window of nothing but -inf points at its first element.
    int32_t first_column[RUN], where[RUN];
    for (int64_t column = columns.begin; column < columns.end; column++) {
        int64_t tap = taps_inside(across, column).begin;
        first_column[column - columns.begin] = input_position(across, column, tap);
    }

    for (int64_t row = 0; row < down->output; row++) {
        float *best = values + row * across->output + columns.begin;
        Range taps = taps_inside(down, row);
        int32_t first_line = input_position(down, row, taps.begin) * across->input;
        for (int64_t i = 0; i < length(columns); i++) {
            best[i] = -INFINITY;
            where[i] = first_line + first_column[i];
        }
        for (int64_t row_tap = taps.begin; row_tap < taps.end; row_tap++) {
            int64_t line = input_position(down, row, row_tap) * across->input;
            for (int64_t tap = 0; tap < across->size; tap++) {
                int64_t begin = larger(inside[tap].begin, columns.begin);
                int64_t count = smaller(inside[tap].end, columns.end) - begin;
                int64_t skipped = begin - columns.begin;
                int32_t first = line + input_position(across, begin, tap);
                // Constant strides turn the loads into whole vectors.
                if (across->stride == 1) {
                    challenge(best + skipped, where + skipped, plane, first, 1, count);
                } else if (across->stride == 2) {
                    challenge(best + skipped, where + skipped, plane, first, 2, count);
                } else {
                    challenge(best + skipped, where + skipped, plane, first, across->stride, count);
                }
            }
        }
        int64_t *row_indices = indices + row * across->output + columns.begin;
        for (int64_t i = 0; i < length(columns); i++) row_indices[i] = where[i];
    }
}

static Status pool_planes(const void *context, Range planes) {
    const Call *call = context;
    const Axis *axes = ((const PoolingPlan *)call->plan)->axes;
    int64_t inputs = axes[0].input * axes[1].input, outputs = axes[0].output * axes[1].output;
    Range *inside = scratch(SCRATCH_KERNEL, axes[1].size * sizeof(Range));
    if (!inside) return OUT_OF_MEMORY;
    for (int64_t tap = 0; tap < axes[1].size; tap++) inside[tap] = outputs_inside(&axes[1], tap);

    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        float *values = (float *)call->data[0] + plane * outputs;
        int64_t *indices = (int64_t *)call->data[1] + plane * outputs;
        const float *input = (const float *)call->data[2] + plane * inputs;
        for (int64_t begin = 0; begin < axes[1].output; begin += RUN) {
            Range columns = {begin, smaller(begin + RUN, axes[1].output)};
            pool_columns(axes, input, columns, inside, values, indices);
        }
    }
    return DONE;
}

static Status for_planes(const PoolingPlan *plan, char *const *data, Task task) {
    int64_t grain = grain_for(plan->axes[0].input * plan->axes[1].input);
    return parallel_for(plan->planes, grain, task, &(Call){plan, data});
}

// Data: values, indices, input.
static Status max_pool(const void *plan, char *const *data) {
    return for_planes(plan, data, pool_planes);
}
EXPORT(max_pool)

static Status scatter_planes(const void *context, Range planes) {
    const Call *call = context;
    const Axis *axes = ((const PoolingPlan *)call->plan)->axes;
    int64_t inputs = axes[0].input * axes[1].input, outputs = axes[0].output * axes[1].output;
    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        float *result = (float *)call->data[0] + plane * inputs;
        const float *grad = (const float *)call->data[1] + plane * outputs;
        const int64_t *indices = (const int64_t *)call->data[2] + plane * outputs;
        memset(result, 0, inputs * sizeof(float));
        for (int64_t i = 0; i < outputs; i++) {
            int64_t index = indices[i];
            if (0 <= index && index < inputs) result[index] += grad[i];
        }
    }
    return DONE;
}

// Data: the input's gradient, the output's gradient, indices. Indices outside the plane are
// skipped.
static Status max_pool_gradient(const void *plan, char *const *data) {
    return for_planes(plan, data, scatter_planes);
}
EXPORT(max_pool_gradient)
