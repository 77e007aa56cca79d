// The tables that follow from shapes alone: which inputs each output of a padded, resized or pooled
// dim takes, and with what weights. The first attribute of each is its layout, which is unused.
#include <stdlib.h>

#include "kernels/common/staging.h"
#include "window.h"

// The plan of every kernel here is the call itself. The first result is int64 or is converted from
// that, and a second has the weights.
static Status fill(const Arguments *arguments, Kernel kernel) {
    Staging staging;
    start_staging(&staging, arguments);
    stage_contiguous(&staging, tensor(arguments, 0), WRITTEN, INT64);
    stage_contiguous(&staging, tensor(arguments, 1), WRITTEN, FLOAT64);
    return run_staged(&staging, kernel, arguments);
}

// Attributes: mode, before, after.
static Status list_padding(const void *plan, char *const *data) {
    const Attribute *attributes = ((const Arguments *)plan)->attributes;
    int64_t *sources = (int64_t *)data[0], count = tensor(plan, 0)->numel;
    int64_t before = attributes[2].integer, after = attributes[3].integer,
            last = count - before - after - 1;
    if (is_string(&attributes[1], "reflect")) {
        for (int64_t i = 0; i < count; i++) sources[i] = last - llabs(last - llabs(i - before));
    } else if (is_string(&attributes[1], "replicate")) {
        for (int64_t i = 0; i < count; i++) sources[i] = clamp(i - before, 0, last);
    } else {  // Cropping comes first, and what is left wraps around, at most once.
        int64_t start = larger(-before, 0), kept = last + 1 - start - larger(-after, 0);
        for (int64_t i = 0, at = -larger(before, 0); i < count; i++, at++) {
            sources[i] = start + (at < 0 ? at + kept : at >= kept ? at - kept : at);
        }
    }
    return DONE;
}

static Status padding_sources(const Arguments *arguments) { return fill(arguments, list_padding); }
EXPORT(padding_sources)

// Attributes: size, step, centre, position_bits.
static Status list_nearest(const void *plan, char *const *data) {
    const Attribute *attributes = ((const Arguments *)plan)->attributes;
    int64_t *sources = (int64_t *)data[0], count = tensor(plan, 0)->numel;
    int64_t size = attributes[1].integer, bits = attributes[4].integer;
    double step = bits == 64 ? attributes[2].real : (float)attributes[2].real,
           centre = attributes[3].real;
    for (int64_t i = 0; i < count; i++) {
        volatile double product = (i + centre) * step;  // It must be rounded, and so not fused.
        double place = product;
        if (bits) {
            double position = bits == 64 ? place - centre : (float)(place - centre);
            place = (position < 0 ? 0 : position) + centre;
        }
        sources[i] = smaller((float)place, size - 1);
    }
    return DONE;
}

static Status nearest_sources(const Arguments *arguments) { return fill(arguments, list_nearest); }
EXPORT(nearest_sources)

// Attributes: size.
static Status list_cells(const void *plan, char *const *data) {
    int64_t *sources = (int64_t *)data[0], size = ((const Arguments *)plan)->attributes[1].integer;
    int64_t cells = tensor(plan, 0)->shape[0], taps = tensor(plan, 0)->shape[1];
    double *weights = (double *)data[1];
    for (int64_t cell = 0; cell < cells; cell++) {
        Range members = {cell * size / cells, divide_up((cell + 1) * size, cells)};
        for (int64_t source = members.begin; source < members.begin + taps; source++) {
            *sources++ = source < members.end ? source : size;
            *weights++ = source < members.end ? 1.0 / length(members) : 0;
        }
    }
    return DONE;
}

static Status cell_taps(const Arguments *arguments) { return fill(arguments, list_cells); }
EXPORT(cell_taps)

// Attributes: window, size, counts_padding. The table grows by a dim at a time, outwards.
static Status count_places(const void *plan, char *const *data) {
    const Attribute *attributes = ((const Arguments *)plan)->attributes;
    const Array *result = tensor(plan, 0);
    int64_t *counts = (int64_t *)data[0], filled = 1;
    counts[0] = 1;
    for (int dim = result->ndim - 1; dim >= 0; filled *= result->shape[dim--]) {
        Axis axis = axis_of(&attributes[1], dim, result, result);
        int64_t margin = attributes[3].integer ? axis.padding : 0,
                high = attributes[2].items[dim] + margin;
        for (int64_t output = axis.output - 1; output >= 0; output--) {
            int64_t start = input_position(&axis, output, 0);
            int64_t places = clamp(start + axis.size, -margin, high) - clamp(start, -margin, high);
            for (int64_t i = 0; i < filled; i++) counts[output * filled + i] = counts[i] * places;
        }
    }
    return DONE;
}

static Status window_counts(const Arguments *arguments) { return fill(arguments, count_places); }
EXPORT(window_counts)
