// Depthwise convolution of channels-last images. The vectors lie along the channels.
//
// A pixel is a sum of terms, each a pixel of the source times a row of the transposed weights. The
// terms are listed anew only near the border: elsewhere the last list is shifted along.
#include "convolution.h"
#include "kernels/common/finite.h"
#include "kernels/common/simd.h"

enum { BLOCK = 4, MOST_PARTS = 32 };  // Vectors that are summed together; see `Correlation`.

typedef struct {
    int64_t images, channels;
    const Axis *axes;
    bool transposed;
} DepthwisePlan;

typedef struct {
    const Real *source, *weights;
} Term;

typedef struct {
    const DepthwisePlan *plan;
    char *const *data;
    const Real *weights, *bias, *zeros;  // Rows of `pitch` floats.
    int64_t pitch;
    bool skips_padding;
} Filter;

INLINE int64_t padded(int64_t channels) { return divide_up(channels, LANES) * LANES; }

// What a tap reads for a position of the result, or -1 if there is nothing.
INLINE int64_t source_of(const Axis *axis, int64_t position, int64_t tap, bool transposed) {
    if (!transposed) {
        int64_t source = input_position(axis, position, tap);
        return is_inside(axis, source) ? source : -1;
    }
    int64_t spread = position + axis->padding - tap * axis->dilation;
    int64_t source = axis->stride == 1 ? spread : spread / axis->stride;
    return spread >= 0 && source * axis->stride == spread && source < axis->output ? source : -1;
}

INLINE bool is_interior(const Axis *axis, int64_t position, bool transposed) {
    int64_t reach = (axis->size - 1) * axis->dilation;
    int64_t first =
        transposed ? position + axis->padding - reach : input_position(axis, position, 0);
    return first >= 0 && first + reach < (transposed ? axis->output * axis->stride : axis->input);
}

// The padding's zeros are listed as terms only if they would turn a weight into NaN, and never for
// a gradient.
static int64_t list_terms(Term *terms, const Filter *filter, const Real *image, int64_t row,
                          int64_t column) {
    const DepthwisePlan *plan = filter->plan;
    const Axis *axes = plan->axes;
    int64_t count = 0, width = plan->transposed ? axes[1].output : axes[1].input;
    for (int64_t down = 0; down < axes[0].size; down++) {
        int64_t y = source_of(&axes[0], row, down, plan->transposed);
        if (y < 0 && filter->skips_padding) continue;
        for (int64_t across = 0; across < axes[1].size; across++) {
            int64_t x = source_of(&axes[1], column, across, plan->transposed);
            if (x < 0 && filter->skips_padding) continue;
            terms[count++] =
                (Term){x < 0 || y < 0 ? filter->zeros : image + (y * width + x) * plan->channels,
                       filter->weights + (down * axes[1].size + across) * filter->pitch};
        }
    }
    return count;
}

// Sums `pixels` pixels of `vectors` vectors each, which share their terms but for a shift.
INLINE void sum_tile(Real *to, int64_t to_step, const Term *terms, int64_t count, const Real *bias,
                     int64_t channel, int64_t shift, int64_t from_step, const int pixels,
                     const int vectors) {
    Vector sums[BLOCK][BLOCK];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
#pragma GCC unroll 4
        for (int p = 0; p < pixels; p++) sums[p][v] = load(bias + channel + v * LANES);
    }
    for (const Term *term = terms; term < terms + count; term++) {
        const Real *source = term->source + shift + channel;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            Vector weight = load(term->weights + channel + v * LANES);
#pragma GCC unroll 4
            for (int p = 0; p < pixels; p++) {
                sums[p][v] += weight * load(source + p * from_step + v * LANES);
            }
        }
    }
#pragma GCC unroll 4
    for (int p = 0; p < pixels; p++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) store(to + p * to_step + channel + v * LANES, sums[p][v]);
    }
}

INLINE void sum_pixels(Real *to, int64_t to_step, const Term *terms, int64_t count,
                       const Filter *filter, int64_t shift, int64_t from_step, const int pixels) {
    const int vectors = pixels == 1 ? BLOCK : 2;
    const Real *bias = filter->bias;
    int64_t channel = 0, channels = filter->plan->channels;
    for (; channel + vectors * LANES <= channels; channel += vectors * LANES) {
        sum_tile(to, to_step, terms, count, bias, channel, shift, from_step, pixels, vectors);
    }
    for (; channel < channels; channel += LANES) {  // The last vector overlaps the one before.
        int64_t first = smaller(channel, channels - LANES);
        sum_tile(to, to_step, terms, count, bias, first, shift, from_step, pixels, 1);
    }
}

static Status filter_rows(const void *context, Range rows) {
    const Filter *filter = context;
    const DepthwisePlan *plan = filter->plan;
    const Axis *down = &plan->axes[0], *across = &plan->axes[1];
    bool transposed = plan->transposed;
    int64_t height = transposed ? down->input : down->output, channels = plan->channels;
    int64_t width = transposed ? across->input : across->output;
    int64_t sources = transposed ? down->output * across->output : down->input * across->input;
    int64_t phases = transposed ? across->stride : 1, to_step = phases * channels;
    int64_t from_step = transposed ? channels : across->stride * channels;
    Term *terms = scratch(SCRATCH_PACKED_A, down->size * across->size * sizeof(Term));
    if (!terms) return OUT_OF_MEMORY;

    for (int64_t line = rows.begin; line < rows.end; line++) {
        const Real *image = (const Real *)filter->data[1] + line / height * sources * channels;
        Real *result = (Real *)filter->data[0] + line * width * channels;
        int64_t row = line % height;
        bool may_shift = filter->skips_padding || is_interior(down, row, false);
        for (int64_t phase = 0; phase < smaller(phases, width); phase++) {
            for (int64_t column = phase, run; column < width; column += run * phases) {
                int64_t count = list_terms(terms, filter, image, row, column), i = 0;
                run = 1;
                if (may_shift && is_interior(across, column, transposed)) {
                    while (column + run * phases < width &&
                           is_interior(across, column + run * phases, transposed)) {
                        run++;
                    }
                }
                Real *to = result + column * channels;
                for (; i + BLOCK <= run; i += BLOCK) {
                    sum_pixels(to + i * to_step, to_step, terms, count, filter, i * from_step,
                               from_step, BLOCK);
                }
                for (; i < run; i++) {
                    sum_pixels(to + i * to_step, 0, terms, count, filter, i * from_step, 0, 1);
                }
            }
        }
    }
    return DONE;
}

// The output, or when transposed the input's gradient.
static Status filter_images(const void *untyped, char *const *data) {
    const DepthwisePlan *plan = untyped;
    const Axis *axes = plan->axes;
    int64_t channels = plan->channels, pitch = padded(channels), taps = axes[0].size * axes[1].size;
    Real *weights = scratch(SCRATCH_KERNEL, (taps + 1) * pitch * sizeof(Real));
    if (!weights) return OUT_OF_MEMORY;
    Real *zeros = memset(weights + taps * pitch, 0, pitch * sizeof(Real));
    for (int64_t tap = 0; tap < taps; tap++) {
        const Real *given = (const Real *)data[2] + tap;
        for (int64_t i = 0; i < channels; i++) weights[tap * pitch + i] = given[i * taps];
    }
    bool skips_padding = plan->transposed || all_finite((const Real *)data[2], channels * taps);
    Filter filter = {plan,  data,  weights,      data[3] ? (Real *)data[3] : zeros,
                     zeros, pitch, skips_padding};
    int64_t height = plan->transposed ? axes[0].input : axes[0].output;
    int64_t grain = grain_for(axes[1].input * channels);
    return parallel_for(plan->images * height, grain, filter_rows, &filter);
}

// The rows of all images are cut into parts, each with totals of its own. How many parts there are
// depends on the shapes alone, so that the result does not depend on the threads.
typedef struct {
    const DepthwisePlan *plan;
    char *const *data;
    Real *totals;
    int64_t parts, pitch;
} Correlation;

// One tap along one row. `x` is the input under the first column that is `inside`.
INLINE void correlate(Real *totals, const Real *x, int64_t x_step, const Real *grad,
                      int64_t channels, int64_t columns, Range inside, const int vectors) {
    Vector sums[BLOCK] = {0};
    for (int64_t column = inside.begin; column < inside.end; column++, x += x_step) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            sums[v] += load(grad + column * channels + v * LANES) * load(x + v * LANES);
        }
    }
    for (int64_t column = 0; column < columns; column++) {  // Padding turns an infinity into NaN.
        if (column == inside.begin && (column = inside.end) == columns) break;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) sums[v] += load(grad + column * channels + v * LANES) * 0;
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) store(totals + v * LANES, load(totals + v * LANES) + sums[v]);
}

static Status correlate_part(const void *context, Range part) {
    const Correlation *work = context;
    const DepthwisePlan *plan = work->plan;
    const Axis *down = &plan->axes[0], *across = &plan->axes[1];
    int64_t channels = plan->channels, taps = down->size * across->size, columns = across->output;
    int64_t x_step = across->stride * channels;
    Real *all_totals = work->totals + part.begin * taps * work->pitch;
    memset(all_totals, 0, taps * work->pitch * sizeof(Real));

    Range lines = piece(plan->images * down->output, work->parts, part.begin);
    for (int64_t line = lines.begin; line < lines.end; line++) {
        const Real *grad = (const Real *)work->data[2] + line * columns * channels;
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t row = input_position(down, line % down->output, tap / across->size);
            Range inside = outputs_inside(across, tap % across->size);
            const Real *x = (const Real *)work->data[1];
            if (is_inside(down, row) && length(inside) > 0) {
                int64_t column = input_position(across, inside.begin, tap % across->size);
                x +=
                    ((line / down->output * down->input + row) * across->input + column) * channels;
            } else {
                inside = (Range){0, 0};
            }
            Real *totals = all_totals + tap * work->pitch;
            int64_t at = 0;
            for (; at + BLOCK * LANES <= channels; at += BLOCK * LANES) {
                correlate(totals + at, x + at, x_step, grad + at, channels, columns, inside, BLOCK);
            }
            for (; at < channels; at += LANES) {  // The last overlaps, but has totals of its own.
                int64_t first = smaller(at, channels - LANES);
                correlate(totals + at, x + first, x_step, grad + first, channels, columns, inside,
                          1);
            }
        }
    }
    return DONE;
}

// The weights' gradient.
static Status correlate_images(const void *untyped, char *const *data) {
    const DepthwisePlan *plan = untyped;
    const Axis *axes = plan->axes;
    int64_t channels = plan->channels, pitch = padded(channels), taps = axes[0].size * axes[1].size;
    int64_t lines = plan->images * axes[0].output;
    int64_t parts = smaller(MOST_PARTS, divide_up(lines, grain_for(axes[1].output * channels)));
    Real *totals = scratch(SCRATCH_KERNEL, parts * taps * pitch * sizeof(Real));
    if (!totals) return OUT_OF_MEMORY;
    parallel_for(parts, 1, correlate_part, &(Correlation){plan, data, totals, parts, pitch});

    for (int64_t part = 1; part < parts; part++) {
        for (int64_t i = 0; i < taps * pitch; i++) totals[i] += totals[part * taps * pitch + i];
    }
    for (int64_t channel = 0; channel < channels; channel++) {
        int64_t at = channel < channels / LANES * LANES ? channel : channel + pitch - channels;
        Real *result = (Real *)data[0] + channel * taps;
        for (int64_t tap = 0; tap < taps; tap++) result[tap] = totals[tap * pitch + at];
    }
    return DONE;
}

Status convolve_depthwise_last(const Convolution *convolution) {
    const Array *x = convolution->x;
    if (!is_depthwise(convolution) || x->shape[1] < WIDEST_VECTOR) return DECLINED;
    Order channels_last = with_innermost(x->ndim, 1);
    if (!is_dense_in(x, channels_last)) return DECLINED;

    Direction direction = convolution->direction;
    DepthwisePlan plan = {x->shape[0], x->shape[1], convolution->axes + 1,
                          direction == INPUT_GRADIENT};
    return run_in_order(convolution, channels_last,
                        direction == WEIGHT_GRADIENT ? correlate_images : filter_images, &plan);
}
