// The taps of a resized dim: which inputs each output reads, and with what weights.
#pragma once

#include <tgmath.h>

#include "kernels/common/real.h"
#include "window.h"

// As `Resizing` in refflow/ops/nn/interpolation_taps.py. Positions are worked out in `Real`.
typedef struct {
    int64_t size, resized, taps;
    Real step;
    bool is_cubic, aligned, antialias;
} Resizing;

// A position decides a source pixel, so it must be rounded as in the reference, without an FMA.
INLINE Real unfused_product(Real a, Real b) {
    volatile Real product = a * b;
    return product;
}

// Keys's kernel, up to a distance of 2. Its slope at 1 is `a`.
INLINE double cubic(double distance, double a) {
    return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                         : (((distance - 5) * distance + 8) * distance - 4) * a;
}

static void list_neighbours(int64_t *sources, Real *weights, Resizing resizing) {
    bool is_cubic = resizing.is_cubic;
    for (int64_t i = 0; i < resizing.resized; i++) {
        Real position = resizing.aligned ? unfused_product(i, resizing.step)
                                         : unfused_product(i + 0.5f, resizing.step) - 0.5f;
        if (!is_cubic && position < 0) position = 0;
        for (int tap = -is_cubic; tap < 2 + is_cubic; tap++) {
            Real source = floor(position) + tap, distance = fabs(source - position);
            *sources++ = clamp(source, 0, resizing.size - 1);
            *weights++ = is_cubic ? cubic(distance, -0.75) : 1 - distance;
        }
    }
}

static void list_filtered(int64_t *sources, Real *weights, Resizing resizing) {
    int64_t size = resizing.size, taps = resizing.taps;
    Real stretch = fmax(resizing.step, 1), reach = resizing.is_cubic ? 2 * stretch : stretch;
    for (int64_t i = 0; i < resizing.resized; i++, sources += taps, weights += taps) {
        Real centre = unfused_product(i + 0.5f, resizing.step);
        int64_t first = larger(floor(centre - reach + 0.5f), 0),
                end = smaller(floor(centre + reach + 0.5f), size);
        int64_t count = clamp(end - first, 0, taps);
        double total = 0;
        for (int64_t tap = 0; tap < count; tap++) {
            Real distance = fabs(first + tap + 0.5f - centre) / stretch;
            sources[tap] = first + tap;
            total += weights[tap] = resizing.is_cubic ? cubic(distance, -0.5) : 1 - distance;
        }
        for (int64_t tap = 0; total && tap < count; tap++) weights[tap] /= (Real)total;
        for (int64_t tap = count; tap < taps; tap++) sources[tap] = size, weights[tap] = 0;
    }
}

// Attributes: dim, size, resized, step, mode, aligned, antialias. Describes the two tables, which
// have no memory yet. Returns false if the taps cannot be listed here.
static bool plan_taps(Resizing *resizing, Array *sources, Array *weights,
                      const Attribute *attributes) {
    bool is_cubic = is_string(&attributes[4], "bicubic");
    *resizing = (Resizing){attributes[1].integer,
                           attributes[2].integer,
                           is_cubic ? 4 : 2,
                           attributes[3].real,
                           is_cubic,
                           attributes[5].integer,
                           attributes[6].integer};
    if (resizing->antialias) {
        double reach = (1 + is_cubic) * fmax(attributes[3].real, 1);
        resizing->taps = fmin(2 * ceil(reach) + 1, resizing->size);
    }
    *sources = (Array){.ndim = 2, .shape = {resizing->resized, resizing->taps}};
    assign(weights, sources);
    make_dense(sources, INT64, row_major(2)), make_dense(weights, REAL_DTYPE, row_major(2));
    bool counts_exactly = larger(resizing->size, resizing->resized) <= 1 << 24;  // In float32.
    return counts_exactly && !is_string(&attributes[4], "lanczos");
}

// Fills the tables, in one block of memory that the caller returns. Returns false if there is none.
static bool list_taps(Resizing resizing, Array *sources, Array *weights) {
    sources->data = take_block(sources->numel * (sizeof(int64_t) + sizeof(Real)));
    if (!sources->data) return false;
    weights->data = sources->data + sources->numel * sizeof(int64_t);
    (resizing.antialias ? list_filtered : list_neighbours)((int64_t *)sources->data,
                                                           (Real *)weights->data, resizing);
    return true;
}
