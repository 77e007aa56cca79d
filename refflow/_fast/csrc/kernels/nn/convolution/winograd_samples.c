// Whether Winograd's weight gradient is about as accurate as direct sums, for each channel and
// filter.
//
// A direct sum of K terms likely errs by 2 sqrt(K) u S, where S is the sum of its terms'
// magnitudes. S costs as much as the direct sum itself, but its terms for a sample of the output
// pixels give a floor under it, and a few hundred are usually enough. A pair of a channel and a
// filter passes once its estimated error is below 2 sqrt(K) u times the floor of each of its nine
// taps. The sample grows in rounds until the pairs that fail are few, and those are summed
// directly.
//
// The estimate takes the tiles' errors to be independent. If all tiles are alike they are larger by
// up to the root of their number, which the direct sum's worst case, K u S, leaves room for.
#include "kernels/common/finite.h"
#include "winograd_check.h"
#include "winograd_tiles.h"

enum {
    FIRST_ROUND = 128,  // Samples.
    LONGEST_ROUND = 256,
    RUN = 4,                      // Samples that are neighbours in a row, and are read together.
    LEAST_PIXELS_PER_SAMPLE = 3,  // With fewer, the samples would cost what the method saves.
    GROUP = 2 * TILE_ROWS,        // Channels of a task.
    // The cost of a pair's direct sums, relative to its share of a matrix product.
    COST_OF_ONE_PAIR = 4,
    PROBED_PLANES = 8,
    ROW_STRIDE = LONGEST_ROUND + SKEW,
};
enum { WEIGHTS, INPUTS, GRADS };

INLINE int64_t area_of(const Maps *maps) { return maps->height * maps->width; }

// Runs lie where their windows see no padding to the left or to the right.
INLINE int64_t runs_in_row(const WinogradPlan *plan) {
    return larger(plan->inputs.width - 2, 0) / RUN;
}

INLINE int64_t count_runs(const WinogradPlan *plan) {
    return plan->images * plan->outputs.height * runs_in_row(plan);
}

// Over a few planes: the mean ratio of the root mean square to the mean magnitude, which is 1 for
// even magnitudes and grows with sparsity. It also notes whether any number is not whole.
static float unevenness(const Maps *maps, const float *data, bool *has_fraction) {
    int64_t area = area_of(maps), planes = 0;
    float total = 0;
    for (int probe = 0; probe < PROBED_PLANES; probe++) {
        const float *plane = data + maps->channels * probe / PROBED_PLANES * area;
        Vector sizes = splat(0), squares = splat(0);
        for (int64_t i = 0; i < area; i += LANES) {
            Vector x = load_first(plane + i, smaller(area - i, LANES));
            sizes += vector_fabs(x), squares += x * x;
        }
        for (int64_t i = 0; i < area && !*has_fraction; i++)
            *has_fraction = plane[i] != truncf(plane[i]);
        if (sum_lanes(sizes) != 0)
            total += sqrtf(area * sum_lanes(squares)) / sum_lanes(sizes), planes++;
    }
    return total / planes;
}

// Whole numbers must add up exactly, as they do in a direct sum. In ResNets, trained or not, the
// samples that are needed go with the square of the product of the two unevennesses.
bool suits_sampling(const WinogradPlan *plan, float *const *data) {
    int64_t affordable = plan->images * area_of(&plan->outputs) / LEAST_PIXELS_PER_SAMPLE;
    if (count_runs(plan) * RUN < larger(affordable, FIRST_ROUND)) return false;
    bool has_fraction = false;
    float product = unevenness(&plan->inputs, data[INPUTS], &has_fraction);
    product *= unevenness(&plan->outputs, data[GRADS], &has_fraction);
    return has_fraction && 16 * product * product <= affordable;
}

typedef struct {
    const WinogradPlan *plan;
    float *const *data;
    const float *variances;
    int64_t pixels, panels;
    float *floors;  // [panel][channel][tap][PANEL_WIDTH]
    float *grads;   // [panel][sample][PANEL_WIDTH]: this round's magnitudes.
    bool is_first;
    int64_t count;  // Of this round's samples.
    struct {
        int64_t input, output;  // Offsets in channel 0. That of the input is the first tap's.
        int64_t top;            // The row of the first tap, which may be in the padding.
    } runs[LONGEST_ROUND / RUN];
    _Atomic int64_t failures;
} Check;

// The `i`th run that is sampled is `i * step`, modulo the number of `runs`. A step near the golden
// section of that spreads them evenly, and one that is prime to it repeats none.
static int64_t choose_step(int64_t runs) {
    for (int64_t step = runs * 0.618034;; step++) {
        int64_t a = runs, b = step;
        for (int64_t rest; b; a = b, b = rest) rest = a % b;
        if (a == 1) return step;
    }
}

static void locate_run(Check *check, int64_t at, int64_t run) {
    const WinogradPlan *plan = check->plan;
    const Maps *inputs = &plan->inputs, *outputs = &plan->outputs;
    int64_t line = run / runs_in_row(plan), left = run % runs_in_row(plan) * RUN;
    int64_t image = line / outputs->height, row = line % outputs->height, top = row - plan->top;
    check->runs[at].input = image * inputs->channels * area_of(inputs) + top * inputs->width + left;
    check->runs[at].output =
        image * outputs->channels * area_of(outputs) + row * outputs->width + left + plan->left;
    check->runs[at].top = top;
}

static Status gather_grads(const void *context, Range panels) {
    const Check *check = context;
    const Maps *maps = &check->plan->outputs;
    for (int64_t filter = panels.begin * PANEL_WIDTH; filter < panels.end * PANEL_WIDTH;
         filter += LANES) {
        float *to =
            check->grads + filter / PANEL_WIDTH * check->count * PANEL_WIDTH + filter % PANEL_WIDTH;
        float *planes = check->data[GRADS] + filter * area_of(maps);
        for (int64_t at = 0; at < check->count / RUN; at++) {
            StridedVectors from = {planes + check->runs[at].output, area_of(maps), 1,
                                   smaller(maps->channels - filter, LANES)};
            Vector run[RUN];
            read_crosswise(run, from, RUN);
            for (int i = 0; i < RUN; i++, to += PANEL_WIDTH) store(to, vector_fabs(run[i]));
        }
    }
    return DONE;
}

// Writes the magnitudes that a channel's taps see, as [tap][sample].
static void gather_inputs(const Check *check, float *to, int64_t channel) {
    const Maps *maps = &check->plan->inputs;
    for (int64_t at = 0; at < check->count / RUN; at++, to += RUN) {
        const float *corner = check->data[INPUTS] + channel * area_of(maps) + check->runs[at].input;
        UNROLLED for (int tap = 0; tap < TAPS; tap++) {
            bool exists = (uint64_t)(check->runs[at].top + tap / 3) < (uint64_t)maps->height;
            Slice seen =
                exists ? *(const Slice *)(corner + tap / 3 * maps->width + tap % 3) : (Slice){0};
            *(Slice *)(to + tap * ROW_STRIDE) = (Slice)((IntSlice)seen & INT32_MAX);
        }
    }
}

// Which of LANES filters from `filter` on fail with a channel.
INLINE IntVector find_failures(const Check *check, int64_t channel, int64_t filter) {
    int64_t pair = filter / PANEL_WIDTH * check->plan->inputs.channels + channel,
            lane = filter % PANEL_WIDTH;
    const float *floors = check->floors + pair * TAPS * PANEL_WIDTH + lane;
    Vector least = load(floors),
           error = vector_sqrt(load(check->variances + pair * PANEL_WIDTH + lane));
    for (int tap = 1; tap < TAPS; tap++)
        least = vector_at_most(least, load(floors + tap * PANEL_WIDTH));
    IntVector exists = EACH_LANE(lane) < (float)(check->plan->outputs.channels - filter);
    return exists & (error > 2 * sqrtf(check->pixels) * least);
}

// Adds this round's terms to the floors of some channels, and counts their pairs that still fail.
static Status raise_floors(const void *context, Range channels) {
    Check *check = (Check *)context;
    const Maps *maps = &check->plan->inputs;
    int64_t rows = length(channels) * TAPS, failures = 0;
    float *sizes = scratch(SCRATCH_PACKED_A, rows * ROW_STRIDE * sizeof(float));
    if (!sizes) return OUT_OF_MEMORY;
    for (int64_t i = 0; i < length(channels); i++)
        gather_inputs(check, sizes + i * TAPS * ROW_STRIDE, channels.begin + i);
    for (int64_t panel = 0; panel < check->panels; panel++) {
        float *floors =
            check->floors + (panel * maps->channels + channels.begin) * TAPS * PANEL_WIDTH;
        const float *grads = check->grads + panel * check->count * PANEL_WIDTH;
        multiply_panel(floors, PANEL_WIDTH, (Matrix){sizes, ROW_STRIDE, 1}, grads, PANEL_WIDTH,
                       rows, check->count, !check->is_first);
        for (int64_t channel = channels.begin; channel < channels.end; channel++) {
            for (int lane = 0; lane < PANEL_WIDTH; lane += LANES) {
                IntVector fails = find_failures(check, channel, panel * PANEL_WIDTH + lane);
                failures += sum_lanes(vector_pick(fails, splat(1), splat(0)));
            }
        }
    }
    check->failures += failures;
    return DONE;
}

// Padding is left out. It would matter only beside an infinity, for which the caller declines.
static void sum_pair(const Check *check, int64_t channel, int64_t filter) {
    const WinogradPlan *plan = check->plan;
    const Maps *inputs = &plan->inputs, *outputs = &plan->outputs;
    float *weights = check->data[WEIGHTS] + filter * plan->filter_stride + channel * TAPS;
    Vector sums[TAPS] = {0};
    for (int64_t image = 0; image < plan->images; image++) {
        const float *xs =
            check->data[INPUTS] + (image * inputs->channels + channel) * area_of(inputs);
        const float *grads =
            check->data[GRADS] + (image * outputs->channels + filter) * area_of(outputs);
        for (int tap = 0; tap < TAPS; tap++) {
            int64_t down = tap / 3 - plan->top, across = tap % 3 - plan->left;
            Range rows = {larger(0, -down), smaller(outputs->height, inputs->height - down)};
            Range columns = {larger(0, -across), smaller(outputs->width, inputs->width - across)};
            Vector halves[2] = {0};  // Two chains of additions.
            for (int64_t i = columns.begin; i < columns.end; i += LANES) {
                int lanes = smaller(columns.end - i, LANES);
                const float *grad = grads + i, *x = xs + down * inputs->width + i + across;
                for (int64_t row = rows.begin; row < rows.end; row++) {
                    Vector sum = halves[0] + load_first(grad + row * outputs->width, lanes) *
                                                 load_first(x + row * inputs->width, lanes);
                    halves[0] = halves[1], halves[1] = sum;
                }
            }
            sums[tap] += halves[0] + halves[1];
        }
    }
    for (int tap = 0; tap < TAPS; tap++) weights[tap] = sum_lanes(sums[tap]);
}

static Status sum_failures(const void *context, Range channels) {
    const Check *check = context;
    for (int64_t channel = channels.begin; channel < channels.end; channel++) {
        for (int64_t filter = 0; filter < check->plan->outputs.channels; filter += LANES) {
            IntVector fails = find_failures(check, channel, filter);
            for (int lane = 0; lane < LANES; lane++) {
                if (fails[lane]) sum_pair(check, channel, filter + lane);
            }
        }
    }
    return DONE;
}

// Each round must cost less than the direct sums that it may spare.
static Status sample_and_correct(Check *check) {
    int64_t channels = check->plan->inputs.channels,
            pairs = channels * check->plan->outputs.channels;
    int64_t runs = count_runs(check->plan), step = choose_step(runs), run = 0, taken = 0;
    double direct_cost;  // In samples.
    check->count = FIRST_ROUND;
    do {
        for (int64_t at = 0; at < check->count / RUN; at++, run = (run + step) % runs)
            locate_run(check, at, run);
        check->is_first = !taken, check->failures = 0;
        parallel_for(check->panels, 1, gather_grads, check);
        Status status = parallel_for(channels, GROUP, raise_floors, check);
        if (status != DONE) return status;
        taken += check->count;
        check->count = smaller(taken / 2 / RUN * RUN, LONGEST_ROUND);
        direct_cost = (double)COST_OF_ONE_PAIR * check->pixels * check->failures / pairs;
    } while (direct_cost > taken && taken + check->count <= smaller(check->pixels / 2, runs * RUN));
    if (direct_cost > check->pixels) return DECLINED;
    return check->failures ? parallel_for(channels, 1, sum_failures, check) : DONE;
}

static bool is_all_zeros(const WinogradPlan *plan, const Maps *maps, const float *data,
                         int64_t channel) {
    for (int64_t image = 0; image < plan->images; image++) {
        const float *plane = data + (image * maps->channels + channel) * area_of(maps);
        for (int64_t i = 0; i < area_of(maps); i += LANES) {
            if (in_any_lane(load_first(plane + i, smaller(area_of(maps) - i, LANES)) != 0))
                return false;
        }
    }
    return true;
}

// Trained networks have dead channels, whose gradients are exactly 0. The estimate cannot tell
// them from those whose squares underflow.
static void excuse_zeros(const WinogradPlan *plan, float *const *data, float *variances) {
    int64_t channels = plan->inputs.channels, filters = plan->outputs.channels;
    for (int64_t channel = 0; channel < channels; channel++) {
        if (!is_all_zeros(plan, &plan->inputs, data[INPUTS], channel)) continue;
        for (int64_t panel = 0; panel * PANEL_WIDTH < filters; panel++) {
            memset(variances + (panel * channels + channel) * PANEL_WIDTH, 0,
                   sizeof(float[PANEL_WIDTH]));
        }
    }
    for (int64_t filter = 0; filter < filters; filter++) {
        if (!is_all_zeros(plan, &plan->outputs, data[GRADS], filter)) continue;
        float *own =
            variances + filter / PANEL_WIDTH * channels * PANEL_WIDTH + filter % PANEL_WIDTH;
        for (int64_t channel = 0; channel < channels; channel++) own[channel * PANEL_WIDTH] = 0;
    }
}

Status correct_weights(const WinogradPlan *plan, float *const *data, float *variances) {
    Check check = {plan, data, variances, plan->images * area_of(&plan->outputs),
                   divide_up(plan->outputs.channels, PANEL_WIDTH)};
    int64_t pairs = check.panels * PANEL_WIDTH * plan->inputs.channels;
    if (!all_finite(variances, pairs)) return DECLINED;
    excuse_zeros(plan, data, variances);
    check.floors =
        scratch(SCRATCH_KERNEL,
                (pairs * TAPS + check.panels * PANEL_WIDTH * LONGEST_ROUND) * sizeof(float));
    if (!check.floors) return OUT_OF_MEMORY;
    check.grads = check.floors + pairs * TAPS;
    return sample_and_correct(&check);
}
