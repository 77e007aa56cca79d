// A convolution or a linear layer whose filters a graph has packed, with its epilogue.
//
// The images are channels-last, so the layer is a product of pixels x depth by depth x filters,
// where the depth runs over taps and channels. The filters are [panel][depth][PANEL_WIDTH].
//
//   for each block of pixels, for each slab of VECTORS * LANES filters, in parallel:
//       for each block of the depth                                         (stays in L2)
//           for each tile of TILE_ROWS pixels                               (stays in registers)
//
// Nothing is copied: a tile reads the image where it lies, one number at a time, and reads zeros
// for the padding. While a block of the filters is in use, the next is fetched from memory.
#include "convolution.h"
#include "kernels/linalg/gemm.h"
#include "winograd.h"

enum {
    VECTORS = LANES == 16 ? 4 : 2,  // As many as there are registers for.
    SLAB = VECTORS * LANES,
    BLOCK_PIXELS = 18 * TILE_ROWS,
    BLOCK_DEPTH = 256,
    FEW_CHANNELS = 16,  // With fewer, a whole row of taps is read as one run.
    LINE_FLOATS = CACHE_LINE / sizeof(float),
    LINES_PER_PANEL = (PANEL_WIDTH + LINE_FLOATS - 1) / LINE_FLOATS,
    MIN_TASK_PRODUCTS = 1 << 18,
};

static const int64_t panel_width = PANEL_WIDTH;
EXPORT(panel_width)

static const float zeros[BLOCK_DEPTH];

typedef struct {
    int64_t images, channels, filters;
    Axis axes[2];
    Epilogue epilogue;
} LayerPlan;

// Where an output's window starts. That may be outside the image.
typedef struct {
    int64_t offset, top, left;
} Corner;

// A part of the depth that is dense in the image: `count` numbers, of the taps from (y, x) on.
typedef struct {
    int64_t offset, y, x, last_x, channel, count;
} Run;

typedef struct {
    const LayerPlan *plan;
    const float *inputs, *filters;
    float *outputs;
    Addends addends;
    int64_t pixels, depth, pixel_blocks, slabs;
} Job;

// A block of the depth, for one slab.
typedef struct {
    const Job *job;
    const float *filters;
    int64_t first_filter, width, runs;
    bool is_first, is_last;
    Run run[BLOCK_DEPTH];
} Block;

static void cut_into_runs(Block *block, Range depth) {
    const LayerPlan *plan = block->job->plan;
    const Axis *down = &plan->axes[0], *across = &plan->axes[1];
    int64_t channels = plan->channels;
    bool joins_taps = channels < FEW_CHANNELS && across->dilation == 1;
    int64_t whole = joins_taps ? across->size * channels : channels;
    block->runs = 0;
    for (int64_t k = depth.begin; k < depth.end;) {
        int64_t tap = k / channels, channel = k % channels;
        int64_t y = tap / across->size * down->dilation, x = tap % across->size * across->dilation;
        int64_t count = smaller(whole - k % whole, depth.end - k);
        int64_t offset = (y * across->input + x) * channels + channel;
        block->run[block->runs++] =
            (Run){offset, y, x, x + (channel + count - 1) / channels, channel, count};
        k += count;
    }
}

// A run that crosses the edge of the image, with zeros for what is outside.
static const float *padded_run(const Job *job, const Corner *corner, const Run *run, float *copy) {
    int64_t channels = job->plan->channels,
            start = (corner->left + run->x) * channels + run->channel;
    int64_t row_floats = job->plan->axes[1].input * channels;
    for (int64_t i = 0; i < run->count; i++) {
        bool inside = 0 <= start + i && start + i < row_floats;
        copy[i] = inside ? job->inputs[corner->offset + run->offset + i] : 0;
    }
    return copy;
}

INLINE const float *numbers_of(const Job *job, const Corner *corner, const Run *run, float *copy) {
    uint64_t height = job->plan->axes[0].input, width = job->plan->axes[1].input;
    if ((uint64_t)(corner->top + run->y) >= height) return zeros;
    if ((uint64_t)(corner->left + run->x) < width && (uint64_t)(corner->left + run->last_x) < width)
        return job->inputs + corner->offset + run->offset;
    return run->x == run->last_x ? zeros : padded_run(job, corner, run, copy);
}

// Finishes the last slab, if the filters do not fill it.
static void finish_ragged(const Block *block, int64_t first, int rows, Vector sums[][VECTORS]) {
    const Job *job = block->job;
    const Epilogue *epilogue = &job->plan->epilogue;
    for (int row = 0; row < rows; row++) {
        int64_t at = first + row * job->plan->filters;
        for (int64_t i = 0; i < block->width; i += LANES) {
            Vector sum = sums[row][i / LANES];
            const float *residual = job->addends.residual;
            if (residual) sum += load_first(residual + at + i, block->width - i);
            sum = clamped(sum, splat(epilogue->low), splat(epilogue->high));
            store_first(job->outputs + at + i, sum, block->width - i);
        }
    }
}

// The micro-kernel. `rows` and `vectors` are constants wherever it is inlined. Between blocks of
// the depth, the sums wait in `partial`.
INLINE void compute_tile(const Block *block, const Corner *corners, int64_t pixel, int rows,
                         int vectors, Vector partial[][VECTORS], const float *ahead) {
    const Job *job = block->job;
    int64_t stride = job->plan->filters, first = pixel * stride + block->first_filter;
    const float *bias = job->addends.bias, *residual = job->addends.residual;
    Vector sums[TILE_ROWS][VECTORS];
    UNROLLED for (int i = 0; i < vectors; i++) {
        Vector start = splat(0);
        if (bias && block->is_first)
            start = load_first(bias + block->first_filter + i * LANES, block->width - i * LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][i] = block->is_first ? start : partial[row][i];
            if (!block->is_last || i * LANES % LINE_FLOATS) continue;
            __builtin_prefetch(job->outputs + first + row * stride + i * LANES, 1);
            if (residual) __builtin_prefetch(residual + first + row * stride + i * LANES);
        }
    }

    const float *filters = block->filters;
    int64_t panel_stride = job->depth * PANEL_WIDTH;
    for (const Run *run = block->run; run < block->run + block->runs; run++) {
        float copies[TILE_ROWS][BLOCK_DEPTH];
        const float *numbers[TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) {
            numbers[row] = numbers_of(job, corners + row, run, copies[row]);
        }
        _Pragma("GCC unroll 2") for (int64_t k = 0, count = run->count; k < count; k++) {
            __builtin_prefetch(ahead, 0, 2);
            Vector weights[VECTORS];
            UNROLLED for (int i = 0; i < vectors; i++) {
                weights[i] = load(filters + i / 2 * panel_stride + i % 2 * LANES);
            }
            UNROLLED for (int row = 0; row < rows; row++) {
                Vector number = splat(numbers[row][k]);
                UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] += number * weights[i];
            }
            filters += PANEL_WIDTH;
            ahead += PANEL_WIDTH / LINES_PER_PANEL;
        }
    }

    if (!block->is_last || block->width < vectors * LANES) {
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int i = 0; i < vectors; i++) partial[row][i] = sums[row][i];
        }
        if (block->is_last) finish_ragged(block, first, rows, partial);
        return;
    }
    Vector low = splat(job->plan->epilogue.low), high = splat(job->plan->epilogue.high);
    float *outputs = job->outputs;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int i = 0; i < vectors; i++) {
            int64_t at = first + row * stride + i * LANES;
            Vector sum = residual ? sums[row][i] + load(residual + at) : sums[row][i];
            store(outputs + at, clamped(sum, low, high));
        }
    }
}

// Each of the first tiles fetches a share of the `next` block of the filters.
INLINE void compute_tiles(const Block *block, const Corner *corners, Range pixels, int vectors,
                          Vector partial[][VECTORS], const float *next, int64_t depth) {
    int64_t tiles = divide_up(length(pixels), TILE_ROWS);
    for (int64_t tile = 0; tile < tiles; tile++) {
        const float *ahead = block->filters;
        if (tile < vectors / 2 * LINES_PER_PANEL) {
            int64_t panel = tile / LINES_PER_PANEL, part = tile % LINES_PER_PANEL;
            ahead = next + panel * block->job->depth * PANEL_WIDTH + part * depth * LINE_FLOATS;
        }
        Range rows = piece(length(pixels), tiles, tile);
#define CASE(count)                                                                          \
    case count:                                                                              \
        compute_tile(block, corners + rows.begin, pixels.begin + rows.begin, count, vectors, \
                     partial + rows.begin, ahead);                                           \
        break;
        switch (length(rows)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(TILE_ROWS) }
    }
}

static void compute_slab(const Job *job, const Corner *corners, Range pixels, int64_t slab) {
    const LayerPlan *plan = job->plan;
    Vector partial[BLOCK_PIXELS][VECTORS];
    Block block;
    block.job = job;
    block.first_filter = slab * SLAB;
    block.width = smaller(SLAB, plan->filters - slab * SLAB);
    const float *filters = job->filters + slab * SLAB * job->depth;
    for (int64_t begin = 0; begin < job->depth; begin += BLOCK_DEPTH) {
        Range depth = {begin, smaller(begin + BLOCK_DEPTH, job->depth)};
        block.is_first = begin == 0;
        block.is_last = depth.end == job->depth;
        block.filters = filters + begin * PANEL_WIDTH;
        cut_into_runs(&block, depth);
        const float *next = filters + (block.is_last ? SLAB * job->depth : depth.end * PANEL_WIDTH);
        if (block.width > PANEL_WIDTH) {
            compute_tiles(&block, corners, pixels, VECTORS, partial, next, length(depth));
        } else {
            compute_tiles(&block, corners, pixels, 2, partial, next, length(depth));
        }
    }
    for (int64_t pixel = pixels.begin; plan->epilogue.activation && pixel < pixels.end; pixel++) {
        activate(&plan->epilogue, job->outputs + pixel * plan->filters + slab * SLAB, block.width);
    }
}

static void find_corners(const LayerPlan *plan, Range pixels, Corner *corners) {
    const Axis *down = &plan->axes[0], *across = &plan->axes[1];
    int64_t line = pixels.begin / across->output, x = pixels.begin % across->output;
    int64_t image = line / down->output, y = line % down->output;
    for (int64_t i = 0; i < length(pixels); i++) {
        int64_t top = y * down->stride - down->padding, left = x * across->stride - across->padding;
        int64_t pixel = (image * down->input + top) * across->input + left;
        corners[i] = (Corner){pixel * plan->channels, top, left};
        if (++x == across->output && (x = 0, ++y == down->output)) y = 0, image++;
    }
}

static Status compute_tasks(const void *context, Range tasks) {
    const Job *job = context;
    Corner corners[BLOCK_PIXELS];
    // Threads start far apart among the tasks, so the order makes them share out the larger
    // operand.
    bool by_pixels = job->pixels > job->plan->filters * job->depth / job->plan->channels;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t block = by_pixels ? task / job->slabs : task % job->pixel_blocks;
        int64_t slab = by_pixels ? task % job->slabs : task / job->pixel_blocks;
        Range pixels = piece(job->pixels, job->pixel_blocks, block);
        find_corners(job->plan, pixels, corners);
        compute_slab(job, corners, pixels, slab);
    }
    return DONE;
}

static Status compute_layer(const void *untyped, char *const *data) {
    const LayerPlan *plan = untyped;
    Job job = {plan, (const float *)data[1], (const float *)data[2], (float *)data[0],
               addends_of(data)};
    job.pixels = plan->images * plan->axes[0].output * plan->axes[1].output;
    job.depth = plan->axes[0].size * plan->axes[1].size * plan->channels;
    job.pixel_blocks = divide_up(job.pixels, BLOCK_PIXELS);
    job.slabs = divide_up(plan->filters, SLAB);
    int64_t products = larger(job.pixels / job.pixel_blocks, TILE_ROWS) * job.depth * SLAB;
    return parallel_for(job.pixel_blocks * job.slabs, divide_up(MIN_TASK_PRODUCTS, products),
                        compute_tasks, &job);
}

// Tensors: result, x, panels, an optional bias, an optional residual. Attributes: window; the
// limits of the clamp; and the variants of the activation's loop or 0, and then its constants.
static Status layer(const Arguments *arguments) {
    const Array *y = tensor(arguments, 0), *x = tensor(arguments, 1);
    const Attribute *attributes = arguments->attributes;
    Convolution convolution = {arguments, FORWARD, x, y, .groups = 1};
    if (!read_axes(convolution.axes, AXES, &attributes[0], x, y)) return DECLINED;
    const Axis *axes = convolution.axes + 1;
    LayerPlan plan = {x->shape[0],
                      x->shape[1],
                      y->shape[1],
                      {axes[0], axes[1]},
                      {attributes[1].real, attributes[2].real}};
    const Export *const *variants = (const Export *const *)attributes[3].integer;
    if (variants) {
        plan.epilogue.activation = find_loop(variants, (DType[]){FLOAT32, FLOAT32}, 2);
        if (!plan.epilogue.activation) return DECLINED;
        for (int i = 4; i < arguments->attribute_count; i++)
            plan.epilogue.constants[i - 4] = attributes[i].real;
    }

    Staging staging;
    start_staging(&staging, arguments);
    const Array *staged[MAX_STAGED];
    for (int i = 0; i < arguments->tensor_count; i++) {
        const Array *array = tensor(arguments, i);
        if (array && array->dtype != FLOAT32) return DECLINED;
        Order order =
            array && array->ndim == 4 ? with_innermost(4, 1) : row_major(array ? array->ndim : 0);
        staged[i] = stage_real(&staging, array, i ? READ : WRITTEN, &order);
    }
    Status status = DECLINED;
    if (suits_winograd(&convolution)) {
        WinogradPlan tiled = {plan.images,        axes[0].padding,    axes[1].padding,
                              maps_of(staged[1]), maps_of(staged[0]), .epilogue = &plan.epilogue};
        status = run_staged(&staging, winograd, &tiled);
    }
    return status == DECLINED ? run_staged(&staging, compute_layer, &plan) : status;
}
EXPORT(layer)
