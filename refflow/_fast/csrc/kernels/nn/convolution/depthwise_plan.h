// Plans a depthwise convolution over a canvas: see depthwise.c.
#pragma once

#include <stdlib.h>

#include "kernels/nn/window.h"

enum {
    MOST_TAPS = 1 << 14,     // The plan lists each.
    MOST_PADDING = 1 << 20,  // Floats by which a canvas may exceed a few times its planes.
};

// A padded copy of a plane of `height` x `width`, which starts at `top` and `left`. Each of its
// `rows` has `phases` runs of `span` floats. `row_step` leads to the inputs of the next result row.
typedef struct {
    int64_t height, width, top, left, rows, phases, span, row_step;
} Canvas;

// Where a tap reads the canvas for the first result, and which weight it has.
typedef struct {
    int64_t offset, weight;
} Tap;

// Results that have the same taps. The last three say where they lie in the plane.
typedef struct {
    int64_t first_tap, taps, rows, columns, origin, row_step, column_step;
} Pass;

typedef struct {
    int64_t images, channels;
    const Axis *axes;
    bool transposed;
    Canvas canvas;
    int64_t pass_count;
    Pass *passes;  // From malloc, with the taps behind them.
    Tap *taps;
} DepthwisePlan;

// Along one dim, sweep `s` has the results `s`, `s + step`, and so on.
typedef struct {
    const Axis *axis;
    bool transposed;
    int64_t count, step;
    int64_t source_size, result_size;
    int64_t stride;          // In the source, from one result of a sweep to the next.
    int64_t before, extent;  // How far before the source they start to read, and over what length.
} Sweeps;

INLINE int64_t results_in(const Sweeps *sweeps, int64_t sweep) {
    return divide_up(sweeps->result_size - sweep, sweeps->step);
}

// Finds what a tap reads for the first result of a sweep. Returns false if it misses that sweep.
INLINE bool locate_tap(const Sweeps *sweeps, int64_t sweep, int64_t tap, int64_t *source) {
    int64_t reach = input_position(sweeps->axis, 0, tap);
    *source = sweeps->transposed ? (sweep - reach) / sweeps->step : reach;
    return !sweeps->transposed || *source * sweeps->step == sweep - reach;
}

static Sweeps sweeps_along(const Axis *axis, bool transposed) {
    Sweeps sweeps = {axis, transposed, 1, 1, axis->input, axis->output, axis->stride};
    if (transposed) {
        int64_t count = smaller(axis->stride, axis->input);
        sweeps = (Sweeps){axis, transposed, count, axis->stride, axis->output, axis->input, 1};
    }
    int64_t first = INT64_MAX, last = INT64_MIN, source;
    for (int64_t sweep = 0; sweep < sweeps.count; sweep++) {
        for (int64_t tap = 0; tap < axis->size; tap++) {
            if (!locate_tap(&sweeps, sweep, tap, &source)) continue;
            first = smaller(first, source);
            last = larger(last, source + (results_in(&sweeps, sweep) - 1) * sweeps.stride);
        }
    }
    if (first > last) first = last = 0;
    sweeps.before = -first, sweeps.extent = last - first + 1;
    return sweeps;
}

static void list_passes(DepthwisePlan *plan, const Sweeps *down, const Sweeps *across) {
    const Canvas *canvas = &plan->canvas;
    int64_t pitch = canvas->phases * canvas->span, width = across->result_size, y, x;
    Pass *pass = plan->passes;
    Tap *tap = plan->taps;
    for (int64_t row = 0; row < down->count; row++) {
        for (int64_t column = 0; column < across->count; column++, pass++) {
            *pass = (Pass){tap - plan->taps,      0,
                           results_in(down, row), results_in(across, column),
                           row * width + column,  down->step * width,
                           across->step};
            for (int64_t i = 0; i < down->axis->size; i++) {
                if (!locate_tap(down, row, i, &y)) continue;
                for (int64_t j = 0; j < across->axis->size; j++) {
                    if (!locate_tap(across, column, j, &x)) continue;
                    int64_t place = (x + canvas->left) / canvas->phases,
                            phase = (x + canvas->left) % canvas->phases;
                    *tap++ = (Tap){(y + canvas->top) * pitch + phase * canvas->span + place,
                                   i * across->axis->size + j};
                    pass->taps++;
                }
            }
        }
    }
}

// Fills the canvas, the passes and the taps. If it is DONE, the caller must free the passes.
static Status plan_passes(DepthwisePlan *plan) {
    const Axis *axes = plan->axes;
    int64_t taps = axes[0].size * axes[1].size;
    if (taps > MOST_TAPS) return DECLINED;
    Sweeps down = sweeps_along(&axes[0], plan->transposed),
           across = sweeps_along(&axes[1], plan->transposed);
    int64_t phases = across.stride, span = divide_up(across.extent, phases) + WIDEST_VECTOR;
    double floats = (double)down.extent * phases * span;
    int64_t planes =
        axes[0].input * (axes[1].input + WIDEST_VECTOR) + axes[0].output * axes[1].output;
    if (planes > INT32_MAX || floats > smaller(4 * planes + MOST_PADDING, INT32_MAX))
        return DECLINED;
    plan->canvas = (Canvas){down.source_size,
                            across.source_size,
                            down.before,
                            across.before,
                            down.extent,
                            phases,
                            span,
                            down.stride * phases * span};

    plan->pass_count = down.count * across.count;  // Each tap belongs to at most one.
    plan->passes = malloc(plan->pass_count * sizeof(Pass) + taps * sizeof(Tap));
    if (!plan->passes) return OUT_OF_MEMORY;
    plan->taps = (Tap *)(plan->passes + plan->pass_count);
    list_passes(plan, &down, &across);
    return DONE;
}
