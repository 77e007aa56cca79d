// 3x3 convolution with stride 1 and its input gradient, by Winograd's F(4x4, 3x3): a 4x4 tile of
// outputs takes 36 products for each pair of channels, where the direct sum takes 144.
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
//
// The transforms mix the terms of a whole tile, which would swamp an output whose own terms are
// much smaller: beside an outlier, among zeros, or under a masked filter. So each tile is checked
// for each filter (winograd_check.h), and summed directly if it fails. If most do, or at a NaN or
// an infinity, the kernels decline. winograd_weights.c has the weight gradient.
#include "winograd_check.h"
#include "winograd_tiles.h"

typedef struct {
    const WinogradPlan *plan;
    float *inputs, *outputs, *weights;
    Addends addends;
    bool is_layer;
    Grid grid;
    Range wave;  // Its chunks.
    float *v;    // [chunk][block][cell][tile][BLOCK]
    _Atomic bool *declined;
} Job;

INLINE float *v_of(const Job *job, int64_t chunk, int64_t block) {
    return job->v + ((chunk - job->wave.begin) * job->grid.blocks + block) * INPUT_CELLS *
                        job->grid.block_cell;
}

// V of a chunk, for one panel's worth of channels.
static void transform_inputs(const Job *job, int64_t chunk, int64_t first) {
    const Maps *outputs = &job->plan->outputs;
    Vector patch[SIDE * PATCH_WIDTH];
    Range tiles = tiles_of(&job->grid, chunk);
    float *to = v_of(job, chunk, first / BLOCK) + first % BLOCK;
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
        Strip strip = strip_from(&job->grid, tile, tiles.end);
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            read_inputs(patch, PATCH_WIDTH, job->plan, job->inputs, strip, first + lane);
            for (int64_t i = 0; i < strip.tiles; i++) {
                Square cells = cells_at(to + i * BLOCK + lane, job->grid.block_cell);
                Square pixels = {patch + i * STEP, PATCH_WIDTH, 1};
                measure_tile(cells, pixels, outputs->height - strip.top,
                             outputs->width - strip.left - i * STEP);
                transform(by_b_transposed, cells, SIDE, pixels, SIDE);
            }
        }
        tile += strip.tiles;
        to += strip.tiles * BLOCK;
    }
}

static Status transform_wave(const void *context, Range tasks) {
    const Job *job = context;
    int64_t parts = divide_up(job->plan->inputs.channels, PANEL_WIDTH);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        transform_inputs(job, job->wave.begin + task / parts, task % parts * PANEL_WIDTH);
    }
    return DONE;
}

INLINE StridedVectors taps_at(const Job *job, int64_t filter, int64_t channel) {
    const WinogradPlan *plan = job->plan;
    return (StridedVectors){
        job->weights + filter * plan->filter_stride + channel * plan->channel_stride,
        plan->filter_stride, 1, smaller(plan->outputs.channels - filter, LANES)};
}

enum { CHANNELS_AHEAD = 8 };

// U is [cell][channel][PANEL_WIDTH].
static void transform_weights(const Job *job, float *u, int64_t panel, Range channels) {
    bool flipped = job->plan->flipped;
    for (int64_t channel = channels.begin; channel < channels.end; channel++, u += PANEL_WIDTH) {
        // The panel's taps lie in too many short runs for the hardware to prefetch them.
        const float *ahead = taps_at(job, panel * PANEL_WIDTH, channel + CHANNELS_AHEAD).data;
        int64_t step = larger(job->plan->filter_stride, SKEW);
        for (int64_t at = 0; at < PANEL_WIDTH * job->plan->filter_stride; at += step) {
            __builtin_prefetch(ahead + at + SKEW - 1);
        }
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            Vector taps[TAPS];
            read_crosswise(taps, taps_at(job, panel * PANEL_WIDTH + lane, channel), TAPS);
            Square from = flipped ? (Square){taps + TAPS - 1, -3, -1} : (Square){taps, 3, 1};
            measure_taps(cells_at(u + lane, U_CELL), from);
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
        measure_taps(cells_at(u + at, U_CELL), from);
        transform(by_g, cells_at(u + at, U_CELL), SIDE, from, 3);
    }
}

// One filter's taps in the order in which they apply, with the lanes along the channels.
static void read_filter(const Job *job, Vector taps[TAPS], int64_t filter, int64_t channel) {
    const WinogradPlan *plan = job->plan;
    int64_t tap_stride = plan->inputs.channels * PANEL_WIDTH;
    StridedVectors from = {taps_at(job, filter, channel).data, plan->channel_stride, 1,
                           smaller(plan->inputs.channels - channel, LANES)};
    if (job->is_layer) {
        float *panel = job->weights + filter / PANEL_WIDTH * TAPS * tap_stride;
        from = (StridedVectors){panel + channel * PANEL_WIDTH + filter % PANEL_WIDTH, PANEL_WIDTH,
                                tap_stride, from.lanes};
    }
    Vector stored[TAPS];
    read_crosswise(stored, from, TAPS);
    for (int tap = 0; tap < TAPS; tap++) taps[tap] = stored[plan->flipped ? TAPS - 1 - tap : tap];
}

// What one task needs for tiles that fail the check.
typedef struct {
    int64_t chunk;
    float *least_taps;  // [channel][filter of the panel]: the weights' factors of FLOOR.
    // The rest is for the direct sums, whose lanes lie along the channels.
    int64_t vectors;  // The number of vectors that the channels fill.
    Vector *pixels;   // [vector][cell], of one tile.
    Vector *filters;  // [filter of the panel][vector][tap], each read when it is first used.
    bool is_read[PANEL_WIDTH];
    int64_t allowance;  // How many more direct sums may be computed before it is better to decline.
} Repairs;

// Replaces one lane of a tile's outputs.
static void sum_directly(const Job *job, Repairs *repairs, Square outputs, int64_t filter) {
    Vector *taps = repairs->filters + filter % PANEL_WIDTH * repairs->vectors * TAPS;
    for (int64_t i = 0; i < repairs->vectors && !repairs->is_read[filter % PANEL_WIDTH]; i++) {
        read_filter(job, taps + i * TAPS, filter, i * LANES);
    }
    repairs->is_read[filter % PANEL_WIDTH] = true;
    repairs->allowance--;
    enum { AT_ONCE = 2 * STEP };
    for (int top = 0; top < STEP; top += AT_ONCE / STEP) {
        Vector sums[AT_ONCE] = {0};
        for (int64_t i = 0; i < repairs->vectors; i++) {
            _Pragma("GCC unroll 9") for (int tap = 0; tap < TAPS; tap++) {
                const Vector *x = repairs->pixels + i * CELLS + (top + tap / 3) * SIDE + tap % 3;
                _Pragma("GCC unroll 8") for (int at = 0; at < AT_ONCE; at++) {
                    sums[at] += x[at / STEP * SIDE + at % STEP] * taps[i * TAPS + tap];
                }
            }
        }
        _Pragma("GCC unroll 8") for (int at = 0; at < AT_ONCE; at++) {
            float *lanes = (float *)&outputs.data[(top + at / STEP) * outputs.down + at % STEP];
            lanes[filter % LANES] = sum_lanes(sums[at]);
        }
    }
}

// The least of a tile's quarters' floors, for LANES filters. `place` is the tile's in its chunk.
static Vector floor_by_quarters(const Job *job, const Repairs *repairs, int64_t place,
                                int64_t filter) {
    Vector floors[QUARTERS] = {0};
    const float *taps = repairs->least_taps + filter % PANEL_WIDTH;
    int64_t cell = job->grid.block_cell;
    for (int64_t block = 0; block < job->grid.blocks; block++) {
        const float *windows =
            v_of(job, repairs->chunk, block) + CHECKED_CELLS * cell + place * BLOCK;
        for (int64_t i = 0; i < length(channels_of(job->plan, block)); i++, taps += PANEL_WIDTH) {
            UNROLLED for (int at = 0; at < QUARTERS; at++) floors[at] +=
                windows[at * cell + i] * load(taps);
        }
    }
    return vector_at_most(vector_at_most(floors[0], floors[1]),
                          vector_at_most(floors[2], floors[3]));
}

// Finishes a tile's outputs for LANES filters from `filter` on. Returns false if the kernel should
// decline.
INLINE bool finish_tile(const Job *job, Repairs *repairs, Square outputs, Square sums, Strip tile,
                        int64_t place, int64_t filter) {
    transform(by_a_transposed, outputs, STEP, sums, SIDE);
    Vector error = estimate_error(sums);
    if (in_any_lane(~(error < INFINITY))) return false;
    int64_t terms = TAPS * job->plan->inputs.channels;
    IntVector fails = EACH_LANE(lane) < (float)(job->plan->outputs.channels - filter);
    fails &= error > allowed_error(sums.data[FLOOR * sums.across], terms);
    if (!in_any_lane(fails)) return true;
    fails &= error > allowed_error(floor_by_quarters(job, repairs, place, filter), terms);
    if (!in_any_lane(fails)) return true;
    for (int64_t i = 0; i < repairs->vectors; i++) {
        read_inputs(repairs->pixels + i * CELLS, SIDE, job->plan, job->inputs, tile, i * LANES);
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (fails[lane]) sum_directly(job, repairs, outputs, filter + lane);
    }
    return repairs->allowance >= 0;
}

// The rest of a layer's epilogue, for the line of outputs that is to go to `to`.
INLINE void finish_line(const Job *job, Vector *line, StridedVectors to, int64_t width) {
    const Epilogue *epilogue = job->plan->epilogue;
    const float *residual = job->addends.residual;
    for (int64_t x = 0; x < width; x++) {
        if (residual)
            line[x] += load_first(residual + (to.data - job->outputs) + x * to.along, to.lanes);
        line[x] = clamped(line[x], splat(epilogue->low), splat(epilogue->high));
    }
    activate(epilogue, (float *)line, width * LANES);
}

// Returns false if the kernel should decline.
static bool write_outputs(const Job *job, Repairs *repairs, float *sums, Range tiles,
                          int64_t panel) {
    const Maps *maps = &job->plan->outputs;
    Vector patch[STEP * PATCH_WIDTH];
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
        Strip strip = strip_from(&job->grid, tile, tiles.end);
        int64_t width = smaller(strip.tiles * STEP, maps->width - strip.left);
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            int64_t filter = panel * PANEL_WIDTH + lane;
            if (filter >= maps->channels) break;
            for (int64_t i = 0; i < strip.tiles; i++) {
                Square outputs = {patch + i * STEP, PATCH_WIDTH, 1};
                Square cells = cells_at(sums + i * PANEL_WIDTH + lane, job->grid.panel_cell);
                Strip one = {strip.image, strip.top, strip.left + i * STEP, 1};
                int64_t place = tile - tiles.begin + i;
                if (!finish_tile(job, repairs, outputs, cells, one, place, filter)) return false;
            }
            int lanes = smaller(maps->channels - filter, LANES);
            Vector bias =
                job->addends.bias ? load_first(job->addends.bias + filter, lanes) : splat(0);
            for (int64_t row = 0; row < smaller(STEP, maps->height - strip.top); row++) {
                Vector *line = patch + row * PATCH_WIDTH;
                for (int64_t x = 0; x < width; x++) line[x] += bias;
                StridedVectors to =
                    pixels_at(maps, job->outputs, strip.image, filter, strip.top + row, strip.left);
                if (job->is_layer) finish_line(job, line, to, width);
                write_crosswise(to, line, width);
            }
        }
        tile += strip.tiles;
        sums += strip.tiles * PANEL_WIDTH;
    }
    return true;
}

static Status compute_outputs(const void *context, Range tasks) {
    const Job *job = context;
    int64_t vectors = divide_up(job->plan->inputs.channels, LANES);
    int64_t sums_floats = CHECKED_CELLS * job->grid.panel_cell;
    int64_t direct_floats = vectors * LANES * (CELLS + PANEL_WIDTH * TAPS);
    int64_t least_floats = vectors * LANES * PANEL_WIDTH;
    float *u = scratch(SCRATCH_PACKED_B, CHECKED_CELLS * U_CELL * sizeof(float));
    float *sums =
        scratch(SCRATCH_PACKED_A, (sums_floats + direct_floats + least_floats) * sizeof(float));
    if (!u || !sums) return OUT_OF_MEMORY;
    float *least_taps = sums + sums_floats + direct_floats;
    for (int64_t task = tasks.begin; task < tasks.end && !*job->declined; task++) {
        int64_t chunk = job->wave.begin + task / job->grid.panels, panel = task % job->grid.panels;
        Range tiles = tiles_of(&job->grid, chunk);
        for (int64_t block = 0; block < job->grid.blocks; block++) {
            Range channels = channels_of(job->plan, block);
            (job->is_layer ? transform_packed_weights : transform_weights)(job, u, panel, channels);
            memcpy(least_taps + channels.begin * PANEL_WIDTH, u + FLOOR * U_CELL,
                   length(channels) * sizeof(float[PANEL_WIDTH]));
            for (int cell = 0; cell < CHECKED_CELLS; cell++) {
                Matrix v = {v_of(job, chunk, block) + cell * job->grid.block_cell, BLOCK, 1};
                multiply_panel(sums + cell * job->grid.panel_cell, PANEL_WIDTH, v,
                               u + cell * U_CELL, PANEL_WIDTH, length(tiles), length(channels),
                               block > 0);
            }
        }
        Vector *pixels = (Vector *)(sums + sums_floats);
        Repairs repairs = {chunk,
                           least_taps,
                           vectors,
                           pixels,
                           pixels + vectors * CELLS,
                           .allowance = length(tiles) * PANEL_WIDTH * 2 / 3};
        if (!write_outputs(job, &repairs, sums, tiles, panel)) *job->declined = true;
    }
    return DONE;
}

// Whether the first filter has, for some channel, nine taps that are not 0 and not all whole. A
// mask would fail every check, and small whole numbers must add up exactly, as they do in a direct
// sum.
static bool has_ordinary_filter(const Job *job) {
    for (int64_t channel = 0; channel < job->plan->inputs.channels; channel += LANES) {
        Vector taps[TAPS];
        read_filter(job, taps, 0, channel);
        IntVector is_dense = ~(IntVector){0}, has_fraction = {0};
        for (int tap = 0; tap < TAPS; tap++) {
            is_dense &= taps[tap] != 0;
            has_fraction |= taps[tap] != EACH_LANE(truncf(taps[tap][lane]));
        }
        if (in_any_lane(is_dense & has_fraction)) return true;
    }
    return false;
}

static Status run_waves(Job job) {
    const WinogradPlan *plan = job.plan;
    if (!has_ordinary_filter(&job)) return DECLINED;
    _Atomic bool declined = false;
    job.declined = &declined;
    job.grid = grid_of(plan);
    int64_t v_floats = job.grid.blocks * INPUT_CELLS * job.grid.block_cell;
    int64_t most = smaller(job.grid.chunks, divide_up(WAVE_FLOATS, v_floats));
    job.v = scratch(SCRATCH_KERNEL, most * v_floats * sizeof(float));
    if (!job.v) return OUT_OF_MEMORY;

    int64_t waves = divide_up(job.grid.chunks, most),
            parts = divide_up(plan->inputs.channels, PANEL_WIDTH);
    for (int64_t wave = 0; wave < waves && !declined; wave++) {
        job.wave = piece(job.grid.chunks, waves, wave);
        parallel_for(length(job.wave) * parts, 1, transform_wave, &job);
        Status status = parallel_for(length(job.wave) * job.grid.panels, 1, compute_outputs, &job);
        if (status != DONE) return status;
    }
    return declined ? DECLINED : DONE;
}

Status winograd(const void *untyped, char *const *data) {
    const WinogradPlan *plan = untyped;
    float *const *arrays = (float *const *)data;
    bool is_layer = plan->epilogue;
    if (is_layer && (uintptr_t)arrays[2] % sizeof(Vector)) return DECLINED;
    return run_waves((Job){plan, arrays[1], arrays[0], arrays[2], addends_of(data), is_layer});
}
