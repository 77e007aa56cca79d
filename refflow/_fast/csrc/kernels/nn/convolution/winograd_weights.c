// The weight gradient of a 3x3 convolution with stride 1, by the transpose of winograd.c's method:
//
//   D = A (4x4 output gradients) A^T,   3x3 weight gradients = G^T (sum over tiles of V * D) G
//
// In each of the 36 cells that sum is a matrix product, channels x tiles x filters. For each wave:
//
//   first, in parallel: V and D for the whole wave                              (stay in L3)
//   then, for each block of channels and each panel of filters, in parallel:
//       the 36 products, which are transformed and added to the result          (stay in L2)
//
// The error is estimated as in winograd_check.h, with the tiles in the place of the channels and
// the output gradients in that of the taps. winograd_samples.c decides whether it is small enough.
#include "winograd_check.h"
#include "winograd_tiles.h"

enum { ALL_CELLS = ENERGY + 1 };
enum { WEIGHTS, INPUTS, GRADS };

typedef struct {
    const WinogradPlan *plan;
    float *const *data;
    Grid grid;
    Range wave;  // Its chunks.
    float *v;    // [chunk][block][cell][tile][BLOCK]
    float *d;    // [chunk][panel][cell][tile][PANEL_WIDTH]
    float *variances;
} Job;

INLINE float *v_of(const Job *job, int64_t chunk, int64_t block) {
    return job->v + ((chunk - job->wave.begin) * job->grid.blocks + block) * ALL_CELLS *
                        job->grid.block_cell;
}

INLINE float *d_of(const Job *job, int64_t chunk, int64_t panel) {
    return job->d + ((chunk - job->wave.begin) * job->grid.panels + panel) * ALL_CELLS *
                        job->grid.panel_cell;
}

INLINE Vector sum_sizes(Square pixels, int side) {
    Vector total = splat(0);
    UNROLLED for (int row = 0; row < side; row++) {
        Vector sum = splat(0);
        UNROLLED for (int i = 0; i < side; i++) sum +=
            vector_fabs(pixels.data[row * pixels.down + i]);
        total += sum;
    }
    return total;
}

// V or D of a chunk, for one panel's worth of channels. `of_inputs` is a constant where inlined.
INLINE void transform_maps(const Job *job, int64_t chunk, int64_t first, bool of_inputs) {
    static const float ONES[STEP] = {1, 1, 1, 1};
    const WinogradPlan *plan = job->plan;
    const int side = of_inputs ? SIDE : STEP, width = of_inputs ? BLOCK : PANEL_WIDTH;
    int64_t cell = of_inputs ? job->grid.block_cell : job->grid.panel_cell;
    float *to = of_inputs ? v_of(job, chunk, first / BLOCK) + first % BLOCK
                          : d_of(job, chunk, first / PANEL_WIDTH);
    Vector patch[SIDE * PATCH_WIDTH];
    Range tiles = tiles_of(&job->grid, chunk);
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
        Strip strip = strip_from(&job->grid, tile, tiles.end);
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            if (of_inputs) {
                read_inputs(patch, PATCH_WIDTH, plan, job->data[INPUTS], strip, first + lane);
            } else {
                read_patch(patch, PATCH_WIDTH, &plan->outputs, job->data[GRADS], strip,
                           first + lane, STEP);
            }
            for (int64_t i = 0; i < strip.tiles; i++) {
                Square cells = cells_at(to + i * width + lane, cell),
                       pixels = {patch + i * STEP, PATCH_WIDTH, 1};
                Vector energy = weigh_squares(pixels, of_inputs ? GROWTH : ONES, side);
                cells.data[ENERGY * cells.across] = with_underflow(energy, sum_sizes(pixels, side));
                transform(of_inputs ? by_b_transposed : by_a, cells, SIDE, pixels, side);
            }
        }
        tile += strip.tiles;
        to += strip.tiles * width;
    }
}

INLINE int64_t count_input_parts(const Job *job) {
    return divide_up(job->plan->inputs.channels, PANEL_WIDTH);
}

static Status transform_wave(const void *context, Range tasks) {
    const Job *job = context;
    int64_t of_inputs = count_input_parts(job), parts = of_inputs + job->grid.panels;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t chunk = job->wave.begin + task / parts, part = task % parts;
        if (part < of_inputs) {
            transform_maps(job, chunk, part * PANEL_WIDTH, true);
        } else {
            transform_maps(job, chunk, (part - of_inputs) * PANEL_WIDTH, false);
        }
    }
    return DONE;
}

// Adds a wave's share to the weights of LANES filters from `filter` on, and to their variances.
static void add_wave(const Job *job, float *sums, Range channels, int64_t filter) {
    static const float TAP_GROWTH[SIDE] = {1.3f,   0.48f,  0.48f,
                                           0.073f, 0.073f, 1};  // The largest G^2.
    const WinogradPlan *plan = job->plan;
    int64_t first = filter / PANEL_WIDTH * plan->inputs.channels + channels.begin;
    float *variances = job->variances + first * PANEL_WIDTH + filter % PANEL_WIDTH;
    Vector taps[BLOCK * TAPS], earlier[BLOCK * TAPS];
    for (int64_t i = 0; i < length(channels); i++, variances += PANEL_WIDTH) {
        Square cells = cells_at(sums + i * PANEL_WIDTH, U_CELL);
        transform(by_g_transposed, (Square){taps + i * TAPS, 3, 1}, 3, cells, SIDE);
        Vector energy = cells.data[ENERGY * cells.across] + UNDERFLOW_LOSS;
        Vector variance = energy + PILING * weigh_squares(cells, TAP_GROWTH, SIDE);
        store(variances, job->wave.begin ? load(variances) + variance : variance);
    }
    int64_t count = length(channels) * TAPS;
    StridedVectors to = {job->data[WEIGHTS] + filter * plan->filter_stride + channels.begin * TAPS,
                         plan->filter_stride, 1, smaller(plan->outputs.channels - filter, LANES)};
    if (job->wave.begin) {
        read_crosswise(earlier, to, count);
        for (int64_t i = 0; i < count; i++) taps[i] += earlier[i];
    }
    write_crosswise(to, taps, count);
}

static Status compute_weights(const void *context, Range tasks) {
    const Job *job = context;
    const Grid *grid = &job->grid;
    float *sums = scratch(SCRATCH_PACKED_B, ALL_CELLS * U_CELL * sizeof(float));
    if (!sums) return OUT_OF_MEMORY;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t block = task / grid->panels, panel = task % grid->panels;
        Range channels = channels_of(job->plan, block);
        for (int cell = 0; cell < ALL_CELLS; cell++) {
            for (int64_t chunk = job->wave.begin; chunk < job->wave.end; chunk++) {
                Matrix v = {v_of(job, chunk, block) + cell * grid->block_cell, 1, BLOCK};
                const float *d = d_of(job, chunk, panel) + cell * grid->panel_cell;
                multiply_panel(sums + cell * U_CELL, PANEL_WIDTH, v, d, PANEL_WIDTH,
                               length(channels), length(tiles_of(grid, chunk)),
                               chunk > job->wave.begin);
            }
        }
        for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            add_wave(job, sums + lane, channels, panel * PANEL_WIDTH + lane);
        }
    }
    return DONE;
}

Status winograd_weights(const void *untyped, char *const *data) {
    const WinogradPlan *plan = untyped;
    Job job = {plan, (float *const *)data, grid_of(plan)};
    if (!suits_sampling(plan, job.data)) return DECLINED;
    const Grid *grid = &job.grid;
    int64_t v_floats = grid->blocks * ALL_CELLS * grid->block_cell,
            d_floats = grid->panels * ALL_CELLS * grid->panel_cell;
    int64_t most = smaller(grid->chunks, divide_up(WAVE_FLOATS, v_floats));
    int64_t pairs = grid->panels * plan->inputs.channels * PANEL_WIDTH;
    job.v = scratch(SCRATCH_KERNEL, most * (v_floats + d_floats) * sizeof(float));
    if (!job.v || !(job.variances = take_block(pairs * sizeof(float)))) return OUT_OF_MEMORY;
    job.d = job.v + most * v_floats;

    Status status = DONE;
    int64_t waves = divide_up(grid->chunks, most), parts = count_input_parts(&job) + grid->panels;
    for (int64_t wave = 0; wave < waves && status == DONE; wave++) {
        job.wave = piece(grid->chunks, waves, wave);
        parallel_for(length(job.wave) * parts, 1, transform_wave, &job);
        status = parallel_for(grid->blocks * grid->panels, 1, compute_weights, &job);
    }
    if (status == DONE) status = correct_weights(plan, job.data, job.variances);
    return_block(job.variances);
    return status;
}
