// Max pooling over three dims, its gradient, and sums over small channels-last windows.
//
// Each tap of the window is compared in turn with the running maxima of a run of outputs. The run
// lies along a row of a contiguous plane, or along the channels if they are last. Positions within
// a plane must fit in 32 bits.
#include <tgmath.h>

#include "kernels/common/lanes.h"
#include "kernels/common/slices.h"
#include "resample.h"

enum {
    RUN = 256,          // Outputs of a row that are worked on together.
    SMALL_WINDOW = 16,  // Taps.
};

typedef struct {
    int64_t planes, channels;  // The channels are those that lie innermost: 1 if none do.
    Axis axes[3];
} PoolingPlan;

// Updates the running maxima. The first of equal values stays, and a NaN beats everything before
// it.
INLINE void update_maxima(Real *restrict best, int32_t *restrict where, const Real *plane,
                          int32_t first, int32_t stride, int64_t count) {
    const Real *values = plane + first;
    int32_t position = first;
    for (int64_t i = 0; i < count; i++, position += stride) {
        Real value = values[i * stride];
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

INLINE int64_t inputs_of(const Axis *axes) { return axes[0].input * axes[1].input * axes[2].input; }

INLINE int64_t rows_of(const Axis *axes) { return axes[0].output * axes[1].output; }

// Lists where the rows under a row of the output start in the plane, and counts them.
static int64_t list_lines(int32_t *lines, const Axis *axes, int64_t depth, int64_t row) {
    Range deep = taps_inside(&axes[0], depth), down = taps_inside(&axes[1], row);
    int64_t count = 0;
    for (int64_t i = deep.begin; i < deep.end; i++) {
        int64_t slice = input_position(&axes[0], depth, i) * axes[1].input;
        for (int64_t j = down.begin; j < down.end; j++) {
            lines[count++] = (slice + input_position(&axes[1], row, j)) * axes[2].input;
        }
    }
    return count;
}

// Pools some columns of a row. `inside` has, for each tap of a row, the columns that it serves.
INLINE void pool_run(const Axis *across, const Real *plane, const int32_t *lines, int64_t count,
                     Range columns, const Range *inside, const LaneInt *first_columns, Real *best,
                     int64_t *indices) {
    int32_t where[RUN];
    for (int64_t i = 0; i < length(columns); i++) {
        best[i] = -INFINITY;  // A window of only -inf points at its first element.
        where[i] = lines[0] + first_columns[i];
    }
    for (const int32_t *line = lines; line < lines + count; line++) {
        for (int64_t tap = 0; tap < across->size; tap++) {
            int64_t begin = larger(inside[tap].begin, columns.begin);
            int64_t run = smaller(inside[tap].end, columns.end) - begin;
            int64_t skipped = begin - columns.begin;
            int32_t first = *line + input_position(across, begin, tap);
            update_maxima(best + skipped, where + skipped, plane, first, across->stride, run);
        }
    }
    for (int64_t i = 0; i < length(columns); i++) indices[i] = where[i];
}

// The same for a stride of 1 or 2, which is a constant where this is inlined. A vector of outputs
// stays in registers while the taps go by. The lanes that lie in the padding are read too, unless
// they would lie outside the plane.
INLINE void pool_vectors(const Axis *across, const Real *plane, int64_t area, const int32_t *lines,
                         int64_t count, Range columns, const LaneInt *first_columns, Real *values,
                         int64_t *indices, const int stride) {
    IntVector steps;
    for (int lane = 0; lane < LANES; lane++) steps[lane] = lane * stride;
    for (int64_t done = 0; done < length(columns); done += LANES) {
        int lanes = smaller(LANES, length(columns) - done);
        Vector best = splat(-INFINITY);
        IntVector where =
            lines[0] + (IntVector)load_first((const Real *)first_columns + done, lanes);
        for (const int32_t *line = lines; line < lines + count; line++) {
            for (int64_t tap = 0; tap < across->size; tap++) {
                int32_t column = input_position(across, columns.begin + done, tap),
                        first = *line + column;
                IntVector inside =
                    (column + steps >= 0) & (column + steps < (int32_t)across->input);
                Vector value;
                if (first >= 0 && first + stride * LANES <= area) {
                    value = stride == 1 ? load(plane + first) : load_every_other(plane + first);
                } else {
                    for (int lane = 0; lane < LANES; lane++)
                        value[lane] = plane[(first + steps[lane]) & inside[lane]];
                }
                IntVector wins = inside & ((value > best) | (value != value));
                best = vector_pick(wins, value, best);
                where = ((first + steps) & wins) | (where & ~wins);
            }
        }
        store_lanes(values + done, best, lanes);
        for (int lane = 0; lane < lanes; lane++) indices[done + lane] = where[lane];
    }
}

// The same for windows so wide that a row has only a few. Vectors lie along each window's rows.
static void pool_wide_windows(const Axis *across, const Real *plane, const int32_t *lines,
                              int64_t count, Real *values, int64_t *indices) {
    for (int64_t column = 0; column < across->output; column++) {
        Range taps = taps_inside(across, column);
        int64_t first = input_position(across, column, taps.begin);
        Vector best = splat(-INFINITY);
        IntVector where = (LaneInt)(lines[0] + first) + (IntVector){0};
        for (const int32_t *line = lines; line < lines + count; line++) {
            for (int64_t tap = 0; tap < length(taps); tap += LANES) {
                LaneInt at = *line + first + tap;
                Vector value =
                    load_padded(plane + at, smaller(LANES, length(taps) - tap), -INFINITY);
                IntVector wins = (value > best) | (value != value);
                best = vector_pick(wins, value, best),
                where = ((at + LANE_NUMBERS) & wins) | (where & ~wins);
            }
        }
        IntVector is_nan = best != best;
        bool has_nan = in_any_lane(is_nan);
        IntVector is_best = has_nan ? is_nan : best == largest_lane(best);
        LaneInt found = has_nan ? 0 : INT32_MAX;
        for (int lane = 0; lane < LANES; lane++) {
            if (is_best[lane])
                found = has_nan ? larger(found, where[lane]) : smaller(found, where[lane]);
        }
        values[column] = plane[found], indices[column] = found;
    }
}

static Status pool_planes(const void *context, Range planes) {
    const Call *call = context;
    const Axis *axes = ((const PoolingPlan *)call->plan)->axes, *across = &axes[2];
    Range *inside = scratch(SCRATCH_KERNEL, across->size * sizeof(Range));
    int32_t *lines = scratch(SCRATCH_PACKED_A, axes[0].size * axes[1].size * sizeof *lines);
    if (!inside || !lines) return OUT_OF_MEMORY;
    for (int64_t tap = 0; tap < across->size; tap++) inside[tap] = outputs_inside(across, tap);

    for (int64_t begin = 0; begin < across->output; begin += RUN) {
        Range columns = {begin, smaller(begin + RUN, across->output)};
        LaneInt first_columns[RUN];
        for (int64_t column = begin; column < columns.end; column++) {
            int64_t tap = taps_inside(across, column).begin;
            first_columns[column - begin] = input_position(across, column, tap);
        }
        int64_t at = planes.begin * rows_of(axes) * across->output + begin;
        for (int64_t plane = planes.begin; plane < planes.end; plane++) {
            const Real *input = (const Real *)call->data[2] + plane * inputs_of(axes);
            for (int64_t depth = 0; depth < axes[0].output; depth++) {
                for (int64_t row = 0; row < axes[1].output; row++, at += across->output) {
                    int64_t count = list_lines(lines, axes, depth, row);
                    Real *values = (Real *)call->data[0] + at;
                    int64_t *indices = (int64_t *)call->data[1] + at, area = inputs_of(axes);
                    if (across->dilation == 1 && across->size >= larger(8, across->output) &&
                        across->output <= RUN) {
                        pool_wide_windows(across, input, lines, count, values, indices);
                    } else if (across->stride == 1) {
                        pool_vectors(across, input, area, lines, count, columns, first_columns,
                                     values, indices, 1);
                    } else if (across->stride == 2) {
                        pool_vectors(across, input, area, lines, count, columns, first_columns,
                                     values, indices, 2);
                    } else {
                        pool_run(across, input, lines, count, columns, inside, first_columns,
                                 values, indices);
                    }
                }
            }
        }
    }
    return DONE;
}

// Pools one vector of channels of one pixel, which stays in registers across the taps.
INLINE void pool_channels(const Real *image, int64_t channels, const int32_t *places, int64_t count,
                          Real *values, int64_t *indices) {
    Vector best = splat(-INFINITY);
    IntVector where = places[0] + (IntVector){0};
    for (const int32_t *place = places; place < places + count; place++) {
        Vector value = load(image + *place * channels);
        IntVector wins = (value > best) | (value != value);
        best = (Vector)(((IntVector)value & wins) | ((IntVector)best & ~wins));
        where = (*place & wins) | (where & ~wins);
    }
    store(values, best);
    for (int lane = 0; lane < LANES; lane++) indices[lane] = where[lane];
}

INLINE void sum_channels(const Real *image, int64_t channels, const int32_t *places, int64_t count,
                         Real *sums) {
    Vector sum = splat(0);
    for (int64_t i = 0; i < count; i++) sum += load(image + places[i] * channels);
    store(sums, sum);
}

INLINE Status pool_pixels(const Call *call, Range rows, const bool sums) {
    const PoolingPlan *plan = call->plan;
    const Axis *axes = plan->axes, *across = &axes[2];
    int64_t channels = plan->channels, most_lines = axes[0].size * axes[1].size;
    int32_t *lines = scratch(SCRATCH_KERNEL, most_lines * (1 + across->size) * sizeof *lines);
    if (!lines) return OUT_OF_MEMORY;
    int32_t *places = lines + most_lines;

    for (int64_t row = rows.begin; row < rows.end; row++) {
        const Real *image =
            (Real *)call->data[sums ? 1 : 2] + row / rows_of(axes) * inputs_of(axes) * channels;
        int64_t within = row % rows_of(axes);
        int64_t line_count =
            list_lines(lines, axes, within / axes[1].output, within % axes[1].output);
        for (int64_t column = 0; column < across->output; column++) {
            Range taps = taps_inside(across, column);
            int64_t count = 0, at = (row * across->output + column) * channels;
            for (int64_t line = 0; line < line_count; line++) {
                for (int64_t tap = taps.begin; tap < taps.end; tap++) {
                    places[count++] = lines[line] + input_position(across, column, tap);
                }
            }
            for (int64_t channel = 0; channel < channels; channel += LANES) {
                int64_t first = smaller(channel, channels - LANES);  // The last vector overlaps.
                if (sums) {
                    sum_channels(image + first, channels, places, count,
                                 (Real *)call->data[0] + at + first);
                    continue;
                }
                pool_channels(image + first, channels, places, count,
                              (Real *)call->data[0] + at + first,
                              (int64_t *)call->data[1] + at + first);
            }
        }
    }
    return DONE;
}

static Status max_pixels(const void *call, Range rows) { return pool_pixels(call, rows, false); }

static Status sum_pixels(const void *call, Range rows) { return pool_pixels(call, rows, true); }

static Status for_rows(const PoolingPlan *plan, char *const *data, Task task) {
    int64_t grain = grain_for(plan->axes[2].input * plan->channels);
    return parallel_for(plan->planes * rows_of(plan->axes), grain, task, &(Call){plan, data});
}

// Data: sums, input. The channels are last.
static Status sum_windows(const void *plan, char *const *data) {
    return for_rows(plan, data, sum_pixels);
}

// Data: values, indices, input.
static Status find_maxima(const void *untyped, char *const *data) {
    const PoolingPlan *plan = untyped;
    if (plan->channels > 1) return for_rows(plan, data, max_pixels);
    int64_t grain = grain_for(inputs_of(plan->axes));
    return parallel_for(plan->planes, grain, pool_planes, &(Call){plan, data});
}

static Status scatter_planes(const void *context, Range planes) {
    const Call *call = context;
    const PoolingPlan *plan = call->plan;
    uint64_t inputs = inputs_of(plan->axes);
    int64_t outputs = rows_of(plan->axes) * plan->axes[2].output, channels = plan->channels;
    for (int64_t plane = planes.begin; plane < planes.end; plane++) {
        Real *result = (Real *)call->data[0] + plane * inputs * channels;
        const Real *grad = (const Real *)call->data[1] + plane * outputs * channels;
        const uint64_t *indices = (const uint64_t *)call->data[2] + plane * outputs * channels;
        memset(result, 0, inputs * channels * sizeof(Real));
        for (int64_t i = 0; channels == 1 && i < outputs; i++) {
            if (indices[i] < inputs) result[indices[i]] += grad[i];
        }
        for (int64_t i = 0; channels > 1 && i < outputs * channels;) {
            for (int64_t channel = 0; channel < channels; channel++, i++) {
                if (indices[i] < inputs) result[indices[i] * channels + channel] += grad[i];
            }
        }
    }
    return DONE;
}

// Data: the input's gradient, the output's gradient, indices. Indices outside the plane are
// skipped.
static Status scatter_all(const void *untyped, char *const *data) {
    const PoolingPlan *plan = untyped;
    int64_t grain = grain_for(inputs_of(plan->axes) * plan->channels);
    return parallel_for(plan->planes, grain, scatter_planes, &(Call){plan, data});
}

INLINE bool has_channels_last(const Array *image, int rank, int fewest) {
    int dim = image->ndim - rank - 1;
    return dim >= 0 && image->shape[dim] >= fewest && image->strides[dim] == 1;
}

// The dims before the last `rank` of the first result.
INLINE uint32_t planes_of(const Arguments *arguments, int rank) {
    return dims_before(tensor(arguments, 0)->ndim - rank);
}

// The larger image decides whether the kernel has the channels last. The tensor at `indices`, if
// there is one, is int64. The plan has its axes.
static Status run_pooling(const Arguments *arguments, int rank, int results, int indices,
                          Kernel kernel, PoolingPlan *plan) {
    const Array *result = tensor(arguments, 0);
    int dim = result->ndim - rank - 1;
    const Array *image = tensor(arguments, kernel == scatter_all ? 0 : results);
    bool is_last = has_channels_last(image, rank, kernel == scatter_all ? 2 : LANES);
    Order order = is_last ? with_innermost(result->ndim, dim) : row_major(result->ndim);
    plan->channels = is_last ? result->shape[dim] : 1;
    plan->planes = count_elements(result, 0, is_last ? dim : dim + 1);
    Staging staging;
    start_staging(&staging, arguments);
    for (int i = 0; i < arguments->tensor_count; i++) {
        Use use = i < results ? WRITTEN : READ;
        if (i == indices) {
            stage(&staging, tensor(arguments, i), use, INT64, &order);
        } else if (kernel == find_maxima && exact_float(result->dtype) == REAL_DTYPE) {
            stage(&staging, tensor(arguments, i), use, REAL_DTYPE, &order);
        } else {
            stage_real(&staging, tensor(arguments, i), use, &order);
        }
    }
    return run_staged(&staging, kernel, plan);
}

// Attributes: window.
static Status max_pool(const Arguments *arguments) {
    const Attribute *window = &arguments->attributes[0];
    PoolingPlan plan;
    if (!read_axes(plan.axes, 3, window, tensor(arguments, 2), tensor(arguments, 0)))
        return DECLINED;
    for (const Axis *axis = plan.axes; axis < plan.axes + 3; axis++) {
        if (axis->dilation > axis->input) return DECLINED;  // A window could miss the whole input.
    }
    return run_pooling(arguments, rank_of(window), 2, 1, find_maxima, &plan);
}
EXPORT_SLICED(max_pool, "xxx", planes_of(arguments, rank_of(arguments->attributes)))

// Attributes: the size of the input. The indices are flat, so the input is treated as one row.
static Status max_pool_backward(const Arguments *arguments) {
    const Array *x = tensor(arguments, 0), *grad = tensor(arguments, 1);
    int rank = arguments->attributes[0].count, first = x->ndim - rank;
    Axis row = {count_elements(x, first, x->ndim), count_elements(grad, first, x->ndim)};
    return run_pooling(arguments, rank, 1, 2, scatter_all,
                       &(PoolingPlan){.axes = {{1, 1}, {1, 1}, row}});
}
EXPORT_SLICED(max_pool_backward, "xxx", planes_of(arguments, arguments->attributes->count))

// Attributes: window. Small channels-last windows are summed at once, and others a dim at a time.
static Status window_sum(const Arguments *arguments) {
    const Attribute *window = &arguments->attributes[0];
    const Array *y = tensor(arguments, 0), *x = tensor(arguments, 1);
    PoolingPlan plan;
    const Axis *axes = plan.axes;
    if (has_channels_last(x, rank_of(window), WIDEST_VECTOR) &&
        read_axes(plan.axes, 3, window, x, y) &&
        (double)axes[0].size * axes[1].size * axes[2].size <= SMALL_WINDOW) {
        return run_pooling(arguments, rank_of(window), 1, -1, sum_windows, &plan);
    }
    return resample_windows(arguments, false);
}
EXPORT_SLICED(window_sum, "xx", planes_of(arguments, rank_of(arguments->attributes)))

static Status window_sum_backward(const Arguments *arguments) {
    return resample_windows(arguments, true);
}
EXPORT_SLICED(window_sum_backward, "xx", planes_of(arguments, rank_of(arguments->attributes)))
