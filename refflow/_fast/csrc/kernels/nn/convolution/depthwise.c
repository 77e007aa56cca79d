// Convolution in which each channel has a filter of its own, over contiguous planes.
//
// A plane is first copied to a canvas with zeros around it, which stays in the cache. With a
// stride, each row of the canvas is sorted into phases: the columns that are equal modulo the
// stride. Each tap is then one whole vector at a fixed offset, whatever the kernel's size, stride
// and dilation.
//
// The input's gradient is the same sum over a canvas of the output's gradient. With a stride it
// takes a pass for each phase of the input, over just the taps that reach that phase.
#include "convolution.h"
#include "depthwise_plan.h"
#include "kernels/common/finite.h"
#include "kernels/common/simd.h"

enum {
    BLOCK = 7,      // Vectors of outputs that are summed together: each needs a pointer register.
    TAP_BLOCK = 9,  // Taps whose gradients are summed together.
};

INLINE int64_t canvas_size(const Canvas *canvas) {
    return canvas->rows * canvas->phases * canvas->span;
}

static Real *blank(const Canvas *canvas) {
    Real *memory = scratch(SCRATCH_KERNEL, canvas_size(canvas) * sizeof(Real));
    return memory ? memset(memory, 0, canvas_size(canvas) * sizeof(Real)) : NULL;
}

// Copies every `step`th of `available` floats, and then zeros up to the end of a vector.
INLINE void copy_phase(Real *to, const Real *from, int64_t available, int64_t step) {
    int64_t i = 0;
    if (step == 1) {
        for (; i + LANES <= available; i += LANES) store(to + i, load(from + i));
        if (i < available) store(to + i, load_first(from + i, available - i));
    } else if (step == 2) {
        for (; i + 2 * LANES <= available; i += 2 * LANES) {
            store(to + i / 2, load_every_other(from + i));
        }
        if (i >= available) return;
        Vector rest[2] = {load_first(from + i, available - i),
                          load_first(from + i + LANES, available - i - LANES)};
        store(to + i / 2, load_every_other((const Real *)rest));
    } else {
        for (; i < available; i += step) *to++ = from[i];
    }
}

static void paint(const Canvas *canvas, Real *memory, const Real *plane) {
    int64_t phases = canvas->phases, pitch = phases * canvas->span, width = canvas->width;
    int64_t top = canvas->top;
    Range rows = {larger(0, -top), smaller(canvas->height, canvas->rows - top)};
    for (int64_t phase = 0; phase < phases; phase++) {
        int64_t place = 0, column = phase - canvas->left;
        for (; column < 0; column += phases) place++;
        int64_t available = smaller(width - column, (canvas->span - LANES - place) * phases);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            Real *to = memory + (row + top) * pitch + phase * canvas->span + place;
            copy_phase(to, plane + row * width + column, available, phases);
        }
    }
}

// Where a vector of a pass lies. It is the same for all planes.
typedef struct {
    int32_t from, to, count;
} Spot;

INLINE int64_t spots_in(const Pass *pass) { return pass->rows * divide_up(pass->columns, LANES); }

// Lists the spots of each pass, with the last repeated to fill its block.
static Spot *list_spots(const DepthwisePlan *plan) {
    int64_t total = 0;
    for (int64_t i = 0; i < plan->pass_count; i++) total += spots_in(&plan->passes[i]) + BLOCK;
    Spot *spots = scratch(SCRATCH_PACKED_A, total * sizeof(Spot)), *spot = spots;
    if (!spots) return NULL;
    for (const Pass *pass = plan->passes; pass < plan->passes + plan->pass_count; pass++) {
        for (int64_t row = 0; row < pass->rows; row++) {
            for (int64_t column = 0; column < pass->columns; column += LANES) {
                *spot++ = (Spot){row * plan->canvas.row_step + column,
                                 pass->origin + row * pass->row_step + column * pass->column_step,
                                 smaller(LANES, pass->columns - column)};
            }
        }
        for (int64_t i = spots_in(pass); i % BLOCK; i++, spot++) *spot = spot[-1];
    }
    return spots;
}

// A vector that starts before `spill_until` may be stored whole: later ones overwrite its excess.
INLINE const Spot *run_pass(const Pass *pass, const Tap *taps, const Spot *spots,
                            const Real *canvas, const Real *weights, Real bias, Real *plane,
                            int64_t spill_until) {
    int64_t step = pass->column_step, tap_count = pass->taps;
    for (int64_t left = spots_in(pass); left > 0; left -= BLOCK, spots += BLOCK) {
        Vector sums[BLOCK];
        int64_t from[BLOCK];
#pragma GCC unroll 8
        for (int i = 0; i < BLOCK; i++) sums[i] = splat(bias), from[i] = spots[i].from;
        for (const Tap *tap = taps; tap < taps + tap_count; tap++) {
            Vector weight = splat(weights[tap->weight]);
            const Real *shifted = canvas + tap->offset;
#pragma GCC unroll 8
            for (int i = 0; i < BLOCK; i++) sums[i] += weight * load(shifted + from[i]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < BLOCK; i++) {
            Real *to = plane + spots[i].to;
            if (spots[i].to < spill_until || (step == 1 && spots[i].count == LANES)) {
                store(to, sums[i]);
                continue;
            }
            Real lanes[LANES];
            store(lanes, sums[i]);
#pragma GCC unroll 16
            for (int lane = 0; lane < LANES; lane++) {
                if (lane >= spots[i].count) break;
                to[lane * step] = lanes[lane];
            }
        }
    }
    return spots;
}

// Computes the input's gradient without a canvas, whose zeros would turn a non-finite weight into
// NaN.
static void spread_directly(const Axis *axes, Real *x, const Real *y, const Real *weights) {
    memset(x, 0, axes[0].input * axes[1].input * sizeof(Real));
    for (int64_t tap = 0; tap < axes[0].size * axes[1].size; tap++) {
        int64_t down = tap / axes[1].size, across = tap % axes[1].size;
        Range rows = outputs_inside(&axes[0], down), columns = outputs_inside(&axes[1], across);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            Real *line = x + input_position(&axes[0], row, down) * axes[1].input;
            for (int64_t column = columns.begin; column < columns.end; column++) {
                Real grad = y[row * axes[1].output + column];
                line[input_position(&axes[1], column, across)] += weights[tap] * grad;
            }
        }
    }
}

static Status filter_planes(const void *context, Range planes) {
    const Call *call = context;
    const DepthwisePlan *plan = call->plan;
    const Axis *axes = plan->axes;
    int64_t taps = axes[0].size * axes[1].size, read = plan->canvas.height * plan->canvas.width;
    int64_t written =
        plan->transposed ? axes[0].input * axes[1].input : axes[0].output * axes[1].output;
    Real *canvas = blank(&plan->canvas);
    const Spot *spots = list_spots(plan);
    if (!canvas || !spots) return OUT_OF_MEMORY;

    int64_t channel = planes.begin % plan->channels;
    for (int64_t plane = planes.begin; plane < planes.end; plane++, channel++) {
        if (channel == plan->channels) channel = 0;
        Real *to = (Real *)call->data[0] + plane * written;
        const Real *from = (const Real *)call->data[1] + plane * read;
        const Real *weights = (const Real *)call->data[2] + channel * taps;
        if (plan->transposed && !all_finite(weights, taps)) {
            spread_directly(axes, to, from, weights);
            continue;
        }
        Real bias = call->data[3] ? ((const Real *)call->data[3])[channel] : 0;
        int64_t spill_until = plan->pass_count == 1 ? (planes.end - plane) * written - LANES : 0;
        paint(&plan->canvas, canvas, from);
        const Spot *next = spots;
        for (const Pass *pass = plan->passes; pass < plan->passes + plan->pass_count; pass++) {
            const Tap *own = plan->taps + pass->first_tap;
            next = run_pass(pass, own, next, canvas, weights, bias, to, spill_until);
        }
    }
    return DONE;
}

// Uses few tasks, since each has to prepare a canvas.
INLINE int64_t grain_of(int64_t count, int64_t elements) {
    int64_t threads = get_num_threads();
    return larger(grain_for(elements), divide_up(count, threads > 1 ? 4 * threads : 1));
}

// Data: the output, the input, the weights, and the bias or NULL. When transposed, the gradients
// of the input and of the output take their places.
static Status filter_images(const void *untyped, char *const *data) {
    const DepthwisePlan *plan = untyped;
    int64_t planes = plan->images * plan->channels;
    int64_t grain = grain_of(planes, canvas_size(&plan->canvas));
    return parallel_for(planes, grain, filter_planes, &(Call){plan, data});
}

// Adds to the totals of a block of taps. Lanes beyond a row are masked, as they may be infinite.
INLINE void correlate(Vector *totals, const Tap *taps, int64_t count, const DepthwisePlan *plan,
                      const Real *canvas, const Real *grad) {
    int64_t rows = plan->passes->rows, columns = plan->passes->columns;
    int64_t whole = columns / LANES * LANES, offsets[TAP_BLOCK];
    IntVector inside;
    for (int lane = 0; lane < LANES; lane++) inside[lane] = -(lane < columns - whole);
    Vector sums[TAP_BLOCK];
#pragma GCC unroll 16
    for (int i = 0; i < TAP_BLOCK; i++) {
        sums[i] = splat(0), offsets[i] = taps[smaller(i, count - 1)].offset;
    }
    for (int64_t row = 0; row < rows; row++, grad += columns, canvas += plan->canvas.row_step) {
        for (int64_t column = 0; column < whole; column += LANES) {
            Vector slope = load(grad + column);
#pragma GCC unroll 16
            for (int i = 0; i < TAP_BLOCK; i++)
                sums[i] += slope * load(canvas + column + offsets[i]);
        }
        if (whole == columns) continue;
        Vector slope = load_first(grad + whole, columns - whole);
#pragma GCC unroll 16
        for (int i = 0; i < TAP_BLOCK; i++) {
            sums[i] += slope * (Vector)((IntVector)load(canvas + whole + offsets[i]) & inside);
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < TAP_BLOCK; i++) totals[i] += sums[i];
}

static Status correlate_channels(const void *context, Range channels) {
    const Call *call = context;
    const DepthwisePlan *plan = call->plan;
    int64_t taps = plan->passes->taps, outputs = plan->passes->rows * plan->passes->columns;
    int64_t inputs = plan->canvas.height * plan->canvas.width;
    size_t bytes = (taps + TAP_BLOCK) * sizeof(Vector);
    Real *canvas = blank(&plan->canvas);
    Vector *totals = scratch(SCRATCH_PACKED_A, bytes);
    if (!canvas || !totals) return OUT_OF_MEMORY;

    for (int64_t channel = channels.begin; channel < channels.end; channel++) {
        memset(totals, 0, bytes);
        for (int64_t image = 0; image < plan->images; image++) {
            int64_t plane = image * plan->channels + channel;
            const Real *grad = (const Real *)call->data[2] + plane * outputs;
            paint(&plan->canvas, canvas, (const Real *)call->data[1] + plane * inputs);
            for (int64_t tap = 0; tap < taps; tap += TAP_BLOCK) {
                correlate(totals + tap, plan->taps + tap, taps - tap, plan, canvas, grad);
            }
        }
        Real *result = (Real *)call->data[0] + channel * taps;
        for (int64_t tap = 0; tap < taps; tap++) result[tap] = sum_lanes(totals[tap]);
    }
    return DONE;
}

// Data: the weights' gradient, the input, the output's gradient.
static Status correlate_images(const void *untyped, char *const *data) {
    const DepthwisePlan *plan = untyped;
    int64_t grain = grain_of(plan->channels, plan->images * canvas_size(&plan->canvas));
    return parallel_for(plan->channels, grain, correlate_channels, &(Call){plan, data});
}

Status convolve_depthwise(const Convolution *convolution) {
    if (!is_depthwise(convolution)) return DECLINED;
    const Array *x = convolution->x;
    Direction direction = convolution->direction;
    DepthwisePlan plan = {x->shape[0], x->shape[1], convolution->axes + 1,
                          direction == INPUT_GRADIENT};
    Status status = plan_passes(&plan);
    if (status != DONE) return status;
    Kernel kernel = direction == WEIGHT_GRADIENT ? correlate_images : filter_images;
    status = run_contiguous_reals(convolution->arguments, 1, kernel, &plan);
    free(plan.passes);
    return status;
}
