// 3x3 convolution with stride 1 and its gradients, by Winograd's F(4x4, 3x3): a 4x4 tile of outputs
// takes 36 products for each pair of channels, where the direct sum takes 144.
//
//   V = B^T (6x6 inputs) B,   U = G (3x3 weights) G^T,   4x4 outputs = A^T (sum of V * U) A
//
// In each of the 36 cells that sum is a matrix product, tiles x channels x filters. The transforms
// work on vectors of neighbouring channels, so maps of any size fill them. Tiles are taken in
// chunks, and a few chunks make a wave:
//
//   first, in parallel: V for the whole wave                                    (stays in L3)
//   then, for each chunk and each panel of filters, in parallel:
//       for each block of channels: its U, then its 36 products                 (stay in L2)
//       the outputs
//
// U is made afresh each time, so nothing is kept that a write to the weights could make stale.
// The weight gradient is G^T (sum over tiles of V * D) G, with D = A (4x4 output gradients) A^T.
//
// A NaN or an infinity would spread over its whole tile, so the kernels then give up.
#include <stdatomic.h>

#include "crosswise.h"
#include "epilogue.h"
#include "gemm.h"

enum {
    SIDE = 6,
    CELLS = SIDE * SIDE,
    STEP = 4,  // Outputs along each side of a tile.
    TAPS = 9,
    BLOCK = 64,        // Channels.
    CHUNK_TILES = 66,  // At most.
    STRIP_TILES = 16,  // Neighbours in one row, which are transposed together.
    WAVE_FLOATS = 1 << 19,
    SKEW = CACHE_LINE / sizeof(float),  // Between cells, which else fall in the same cache sets.
};

// The polynomials are evaluated at 0, at +-NEAR, at +-FAR and at infinity. These points halve the
// error of the usual 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define AT_ZERO (1 / (NEAR2 * FAR2))
#define AT_NEAR (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define AT_FAR (1 / (2 * FAR2 * (FAR2 - NEAR2)))

// Each transform along one line. `x` and `y` step by `in` and `out` vectors.

INLINE void by_b_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x1 = x[in], x2 = x[2 * in], x3 = x[3 * in], x4 = x[4 * in];
    Vector near_even = x4 - FAR2 * x2, near_odd = x3 - FAR2 * x1;
    Vector far_even = x4 - NEAR2 * x2, far_odd = x3 - NEAR2 * x1;
    Vector first = x4 - (NEAR2 + FAR2) * x2 + NEAR2 * FAR2 * x[0];
    y[5 * out] = x[5 * in] - (NEAR2 + FAR2) * x3 + NEAR2 * FAR2 * x1;
    y[0] = first;
    y[out] = near_even + NEAR * near_odd;
    y[2 * out] = near_even - NEAR * near_odd;
    y[3 * out] = far_even + FAR * far_odd;
    y[4 * out] = far_even - FAR * far_odd;
}

INLINE void by_g(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x0 = x[0], x1 = x[in], x2 = x[2 * in];
    Vector near = AT_NEAR * (x0 + NEAR2 * x2), far = AT_FAR * (x0 + FAR2 * x2);
    y[0] = AT_ZERO * x0;
    y[out] = near + AT_NEAR * NEAR * x1;
    y[2 * out] = near - AT_NEAR * NEAR * x1;
    y[3 * out] = far + AT_FAR * FAR * x1;
    y[4 * out] = far - AT_FAR * FAR * x1;
    y[5 * out] = x2;
}

INLINE void by_g_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector near_sum = x[in] + x[2 * in], near_difference = x[in] - x[2 * in];
    Vector far_sum = x[3 * in] + x[4 * in], far_difference = x[3 * in] - x[4 * in];
    Vector last = x[5 * in];
    y[0] = AT_ZERO * x[0] + AT_NEAR * near_sum + AT_FAR * far_sum;
    y[out] = AT_NEAR * NEAR * near_difference + AT_FAR * FAR * far_difference;
    y[2 * out] = last + AT_NEAR * NEAR2 * near_sum + AT_FAR * FAR2 * far_sum;
}

INLINE void by_a_transposed(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector near_sum = x[in] + x[2 * in], near_difference = x[in] - x[2 * in];
    Vector far_sum = x[3 * in] + x[4 * in], far_difference = x[3 * in] - x[4 * in];
    Vector last = x[5 * in];
    y[0] = x[0] + near_sum + far_sum;
    y[out] = NEAR * near_difference + FAR * far_difference;
    y[2 * out] = NEAR2 * near_sum + FAR2 * far_sum;
    y[3 * out] = last + NEAR * NEAR2 * near_difference + FAR * FAR2 * far_difference;
}

INLINE void by_a(Vector *y, int64_t out, const Vector *x, int64_t in) {
    Vector x0 = x[0], x1 = x[in], x2 = x[2 * in], x3 = x[3 * in];
    Vector near_even = x0 + NEAR2 * x2, near_odd = x1 + NEAR2 * x3;
    Vector far_even = x0 + FAR2 * x2, far_odd = x1 + FAR2 * x3;
    y[0] = x0;
    y[out] = near_even + NEAR * near_odd;
    y[2 * out] = near_even - NEAR * near_odd;
    y[3 * out] = far_even + FAR * far_odd;
    y[4 * out] = far_even - FAR * far_odd;
    y[5 * out] = x3;
}

// A square of vectors: element (row, column) is `data[row * down + column * across]`.
typedef struct {
    Vector *data;
    int64_t down, across;
} Square;

INLINE Square cells_at(float *first, int64_t cell_stride) {
    return (Square){(Vector *)first, SIDE * cell_stride / LANES, cell_stride / LANES};
}

typedef void (*Line)(Vector *y, int64_t out, const Vector *x, int64_t in);

// Applies a transform to the columns and then to the rows.
INLINE void transform(Line line, Square to, int to_side, Square from, int from_side) {
    Vector half[SIDE * SIDE];
    _Pragma("GCC unroll 6") for (int column = 0; column < from_side; column++) {
        line(half + column, SIDE, from.data + column * from.across, from.down);
    }
    for (int row = 0; row < to_side; row++) {
        line(to.data + row * to.down, to.across, half + row * SIDE, 1);
    }
}

typedef struct {
    const WinogradPlan *plan;
    float *inputs, *outputs, *weights;
    Addends addends;
    bool is_layer;
    int64_t tile_rows, tile_columns, tiles, chunks;
    int64_t blocks, panels;  // Of channels, and of filters.
    Range wave;              // Its chunks.
    // V is [chunk][block][cell][tile][BLOCK], and D is [chunk][panel][cell][tile][PANEL_WIDTH].
    float *v, *d;
    int64_t v_cell, d_cell;
    atomic_bool *spoiled;
} Job;

INLINE int64_t skewed(int64_t floats) { return (floats / SKEW | 1) * SKEW; }

INLINE float *v_of(const Job *job, int64_t chunk, int64_t block) {
    return job->v + ((chunk - job->wave.begin) * job->blocks + block) * CELLS * job->v_cell;
}

INLINE float *d_of(const Job *job, int64_t chunk, int64_t panel) {
    return job->d + ((chunk - job->wave.begin) * job->panels + panel) * CELLS * job->d_cell;
}

// `zero` has had each result times 0 added to it.
static void note_if_spoiled(const Job *job, Vector zero) {
    if (sum_lanes(zero) != 0) *job->spoiled = true;
}

// Some tiles side by side. `top` and `left` are those of their first output.
typedef struct {
    int64_t image, top, left, tiles;
} Strip;

static Strip strip_from(const Job *job, int64_t tile, int64_t end) {
    int64_t column = tile % job->tile_columns, line = tile / job->tile_columns;
    int64_t tiles = smaller(smaller(job->tile_columns - column, end - tile), STRIP_TILES);
    return (Strip){line / job->tile_rows, line % job->tile_rows * STEP, column * STEP, tiles};
}

enum { PATCH_WIDTH = STRIP_TILES * STEP + SIDE - STEP };

INLINE Crosswise pixels_at(const Maps *maps, float *data, int64_t image, int64_t channel, int64_t y,
                           int64_t x) {
    data += image * maps->image_stride + channel * maps->channel_stride + y * maps->row_stride +
            x * maps->column_stride;
    return (Crosswise){data, maps->channel_stride, maps->column_stride,
                       smaller(maps->channels - channel, LANES)};
}

// The pixels under a strip's tiles of `side`, for LANES channels, with zeros around the map.
static void read_patch(Vector *patch, const Maps *maps, float *data, Strip strip, int64_t channel,
                       int side) {
    int64_t width = strip.tiles * STEP + side - STEP;
    int64_t begin = larger(0, -strip.left), end = smaller(width, maps->width - strip.left);
    for (int row = 0; row < side; row++, patch += PATCH_WIDTH) {
        int64_t y = strip.top + row;
        bool exists = 0 <= y && y < maps->height && begin < end && channel < maps->channels;
        for (int64_t x = 0; x < (exists ? begin : width); x++) patch[x] = splat(0);
        if (!exists) continue;
        Crosswise from = pixels_at(maps, data, strip.image, channel, y, strip.left + begin);
        read_crosswise(patch + begin, from, end - begin);
        for (int64_t x = end; x < width; x++) patch[x] = splat(0);
    }
}

// V of a chunk for one panel's worth of channels; or D, for a panel of filters.
INLINE void transform_maps(const Job *job, int64_t chunk, int64_t first, bool of_inputs) {
    const WinogradPlan *plan = job->plan;
    Vector patch[SIDE * PATCH_WIDTH];
    Range tiles = piece(job->tiles, job->chunks, chunk);
    float *to = of_inputs ? v_of(job, chunk, first / BLOCK) + first % BLOCK
                          : d_of(job, chunk, first / PANEL_WIDTH);
    int64_t tile_stride = of_inputs ? BLOCK : PANEL_WIDTH;
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
        Strip strip = strip_from(job, tile, tiles.end);
        if (of_inputs) strip.top -= plan->top, strip.left -= plan->left;
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            read_patch(patch, of_inputs ? &plan->inputs : &plan->outputs,
                       of_inputs ? job->inputs : job->outputs, strip, first + lane,
                       of_inputs ? SIDE : STEP);
            for (int64_t i = 0; i < strip.tiles; i++) {
                Square cells =
                    cells_at(to + i * tile_stride + lane, of_inputs ? job->v_cell : job->d_cell);
                transform(of_inputs ? by_b_transposed : by_a, cells, SIDE,
                          (Square){patch + i * STEP, PATCH_WIDTH, 1}, of_inputs ? SIDE : STEP);
            }
        }
        tile += strip.tiles;
        to += strip.tiles * tile_stride;
    }
}

static int64_t count_map_tasks(const Job *job) {
    return divide_up(job->plan->inputs.channels, PANEL_WIDTH) + (job->d ? job->panels : 0);
}

static Status transform_wave(const void *context, Range tasks) {
    const Job *job = context;
    int64_t for_inputs = divide_up(job->plan->inputs.channels, PANEL_WIDTH);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t chunk = job->wave.begin + task / count_map_tasks(job);
        int64_t part = task % count_map_tasks(job);
        if (part < for_inputs) {
            transform_maps(job, chunk, part * PANEL_WIDTH, true);
        } else {
            transform_maps(job, chunk, (part - for_inputs) * PANEL_WIDTH, false);
        }
    }
    return DONE;
}

INLINE Crosswise taps_at(const Job *job, int64_t filter, int64_t channel) {
    const WinogradPlan *plan = job->plan;
    return (Crosswise){job->weights + filter * plan->filter_stride + channel * plan->channel_stride,
                       plan->filter_stride, 1, smaller(plan->outputs.channels - filter, LANES)};
}

INLINE Range channels_of(const Job *job, int64_t block) {
    return (Range){block * BLOCK, smaller((block + 1) * BLOCK, job->plan->inputs.channels)};
}

enum { U_CELL = BLOCK * PANEL_WIDTH + (LANES > SKEW ? LANES : SKEW), CHANNELS_AHEAD = 8 };

// U is [cell][channel][PANEL_WIDTH].
static void transform_weights(const Job *job, float *u, int64_t panel, Range channels) {
    bool flipped = job->plan->flipped;
    for (int64_t channel = channels.begin; channel < channels.end; channel++, u += PANEL_WIDTH) {
        // The panel's taps lie in too many short runs for the hardware to see them coming.
        const float *ahead = taps_at(job, panel * PANEL_WIDTH, channel + CHANNELS_AHEAD).data;
        int64_t step = larger(job->plan->filter_stride, SKEW);
        for (int64_t at = 0; at < PANEL_WIDTH * job->plan->filter_stride; at += step) {
            __builtin_prefetch(ahead + at + SKEW - 1);
        }
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            Vector taps[TAPS];
            read_crosswise(taps, taps_at(job, panel * PANEL_WIDTH + lane, channel), TAPS);
            Square from = flipped ? (Square){taps + TAPS - 1, -3, -1} : (Square){taps, 3, 1};
            transform(by_g, cells_at(u + lane, U_CELL), SIDE, from, 3);
        }
    }
}

static void transform_packed_weights(const Job *job, float *u, int64_t panel, Range channels) {
    int64_t tap_stride = job->plan->inputs.channels * PANEL_WIDTH;
    float *taps = job->weights + panel * TAPS * tap_stride + channels.begin * PANEL_WIDTH;
    for (int64_t at = 0; at < length(channels) * PANEL_WIDTH; at += LANES) {
        for (int tap = 0; at % SKEW == 0 && tap < TAPS; tap++) {
            __builtin_prefetch(taps + tap * tap_stride + at + CHANNELS_AHEAD * PANEL_WIDTH);
        }
        Square from = {(Vector *)(taps + at), 3 * tap_stride / LANES, tap_stride / LANES};
        transform(by_g, cells_at(u + at, U_CELL), SIDE, from, 3);
    }
}

// The rest of a layer's epilogue, for the line of outputs that is to go to `to`.
INLINE void finish_line(const Job *job, Vector *line, Crosswise to, int64_t width) {
    const Epilogue *epilogue = &job->plan->epilogue;
    const float *residual = job->addends.residual;
    for (int64_t x = 0; x < width; x++) {
        if (residual)
            line[x] += load_first(residual + (to.data - job->outputs) + x * to.along, to.lanes);
        line[x] = clamped(line[x], splat(epilogue->low), splat(epilogue->high));
    }
    activate(epilogue, (float *)line, width * LANES);
}

static void write_outputs(const Job *job, float *sums, Range tiles, int64_t panel) {
    const Maps *maps = &job->plan->outputs;
    Vector patch[STEP * PATCH_WIDTH], zero = splat(0);
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
        Strip strip = strip_from(job, tile, tiles.end);
        int64_t width = smaller(strip.tiles * STEP, maps->width - strip.left);
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            int64_t filter = panel * PANEL_WIDTH + lane;
            if (filter >= maps->channels) break;
            for (int64_t i = 0; i < strip.tiles; i++) {
                transform(by_a_transposed, (Square){patch + i * STEP, PATCH_WIDTH, 1}, STEP,
                          cells_at(sums + i * PANEL_WIDTH + lane, job->d_cell), SIDE);
            }
            int lanes = smaller(maps->channels - filter, LANES);
            Vector bias =
                job->addends.bias ? load_first(job->addends.bias + filter, lanes) : splat(0);
            for (int64_t row = 0; row < smaller(STEP, maps->height - strip.top); row++) {
                Vector *line = patch + row * PATCH_WIDTH, total = splat(0);
                for (int64_t x = 0; x < width; x++) total += line[x], line[x] += bias;
                zero += total * 0;
                Crosswise to =
                    pixels_at(maps, job->outputs, strip.image, filter, strip.top + row, strip.left);
                if (job->is_layer) finish_line(job, line, to, width);
                write_crosswise(to, line, width);
            }
        }
        tile += strip.tiles;
        sums += strip.tiles * PANEL_WIDTH;
    }
    note_if_spoiled(job, zero);
}

static Status compute_outputs(const void *context, Range tasks) {
    const Job *job = context;
    float *u = scratch(SCRATCH_PACKED_B, CELLS * U_CELL * sizeof(float));
    float *sums = scratch(SCRATCH_PACKED_A, CELLS * job->d_cell * sizeof(float));
    if (!u || !sums) return OUT_OF_MEMORY;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t chunk = job->wave.begin + task / job->panels, panel = task % job->panels;
        Range tiles = piece(job->tiles, job->chunks, chunk);
        for (int64_t block = 0; block < job->blocks; block++) {
            Range channels = channels_of(job, block);
            (job->is_layer ? transform_packed_weights : transform_weights)(job, u, panel, channels);
            for (int cell = 0; cell < CELLS; cell++) {
                Matrix v = {v_of(job, chunk, block) + cell * job->v_cell, BLOCK, 1};
                multiply_panel(sums + cell * job->d_cell, PANEL_WIDTH, v, u + cell * U_CELL,
                               PANEL_WIDTH, length(tiles), length(channels), block > 0);
            }
        }
        write_outputs(job, sums, tiles, panel);
    }
    return DONE;
}

static Status compute_weights(const void *context, Range tasks) {
    const Job *job = context;
    float *sums = scratch(SCRATCH_PACKED_B, CELLS * U_CELL * sizeof(float));
    if (!sums) return OUT_OF_MEMORY;
    Vector taps[BLOCK * TAPS], earlier[BLOCK * TAPS], zero = splat(0);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t block = task / job->panels, panel = task % job->panels;
        Range channels = channels_of(job, block);
        for (int cell = 0; cell < CELLS; cell++) {
            for (int64_t chunk = job->wave.begin; chunk < job->wave.end; chunk++) {
                Matrix v = {v_of(job, chunk, block) + cell * job->v_cell, 1, BLOCK};
                multiply_panel(sums + cell * U_CELL, PANEL_WIDTH, v,
                               d_of(job, chunk, panel) + cell * job->d_cell, PANEL_WIDTH,
                               length(channels), length(piece(job->tiles, job->chunks, chunk)),
                               chunk > job->wave.begin);
            }
        }
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            Crosswise to = taps_at(job, panel * PANEL_WIDTH + lane, channels.begin);
            int64_t count = length(channels) * TAPS;
            for (int64_t i = 0; i < length(channels); i++) {
                transform(by_g_transposed, (Square){taps + i * TAPS, 3, 1}, 3,
                          cells_at(sums + i * PANEL_WIDTH + lane, U_CELL), SIDE);
                zero += (taps[i * TAPS] + taps[i * TAPS + 2] + taps[i * TAPS + 6] +
                         taps[i * TAPS + 8]) *
                        0;
            }
            if (job->wave.begin > 0) {
                read_crosswise(earlier, to, count);
                for (int64_t i = 0; i < count; i++) taps[i] += earlier[i];
            }
            write_crosswise(to, taps, count);
        }
    }
    note_if_spoiled(job, zero);
    return DONE;
}

static Status run_waves(Job job, bool for_weights) {
    const WinogradPlan *plan = job.plan;
    atomic_bool spoiled = false;
    job.spoiled = &spoiled;
    job.tile_rows = divide_up(plan->outputs.height, STEP);
    job.tile_columns = divide_up(plan->outputs.width, STEP);
    job.tiles = plan->images * job.tile_rows * job.tile_columns;
    job.chunks = divide_up(job.tiles, CHUNK_TILES);
    job.blocks = divide_up(plan->inputs.channels, BLOCK);
    job.panels = divide_up(plan->outputs.channels, PANEL_WIDTH);
    job.v_cell = skewed(divide_up(job.tiles, job.chunks) * BLOCK);
    job.d_cell = skewed(divide_up(divide_up(job.tiles, job.chunks) * PANEL_WIDTH, SKEW) * SKEW);

    int64_t v_floats = job.blocks * CELLS * job.v_cell;
    int64_t d_floats = for_weights ? job.panels * CELLS * job.d_cell : 0;
    int64_t most = smaller(job.chunks, divide_up(WAVE_FLOATS, v_floats));
    job.v = scratch(SCRATCH_KERNEL, most * (v_floats + d_floats) * sizeof(float));
    if (!job.v) return OUT_OF_MEMORY;
    job.d = for_weights ? job.v + most * v_floats : NULL;

    int64_t waves = divide_up(job.chunks, most);
    for (int64_t wave = 0; wave < waves && !spoiled; wave++) {
        job.wave = piece(job.chunks, waves, wave);
        parallel_for(length(job.wave) * count_map_tasks(&job), 1, transform_wave, &job);
        int64_t tasks = (for_weights ? job.blocks : length(job.wave)) * job.panels;
        Status status =
            parallel_for(tasks, 1, for_weights ? compute_weights : compute_outputs, &job);
        if (status != DONE) return status;
    }
    return spoiled ? DECLINED : DONE;
}

// Data: outputs, inputs, weights, bias or NULL. With flipped weights it is the input gradient.
static Status winograd(const void *plan, char *const *data) {
    float *const *arrays = (float *const *)data;
    return run_waves((Job){plan, arrays[1], arrays[0], arrays[2], {arrays[3]}}, false);
}
EXPORT(winograd)

// Its data is that of layer.c.
static Status winograd_layer(const void *untyped, char *const *data) {
    const WinogradPlan *plan = untyped;
    float *const *arrays = (float *const *)data;
    if ((uintptr_t)arrays[2] % sizeof(Vector)) return DECLINED;
    Addends addends = addends_of(&plan->epilogue, data);
    return run_waves((Job){plan, arrays[1], arrays[0], arrays[2], addends, true}, false);
}
EXPORT(winograd_layer)

// Data: its result, inputs, the outputs' gradient.
static Status winograd_weight_gradient(const void *plan, char *const *data) {
    float *const *arrays = (float *const *)data;
    return run_waves((Job){plan, arrays[1], arrays[2], arrays[0]}, true);
}
EXPORT(winograd_weight_gradient)
