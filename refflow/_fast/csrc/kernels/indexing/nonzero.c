// Finds the positions at which a contiguous mask is true.
//
// Threads first count the true elements in blocks of the mask, which tells each block where to
// write its positions.
#include "kernels/common/dtypes.h"
#include "kernels/common/staging.h"

enum { BLOCK = 1 << 15, RUN = 1024 };

typedef struct {
    int64_t count, found;
    int ndim;
    int64_t sizes[MAX_DIMS];
} NonzeroPlan;

typedef struct {
    const NonzeroPlan *plan;
    const boolean *mask;
    int64_t *positions, *starts;
} Search;

INLINE Range block_at(const Search *search, int64_t index) {
    return (Range){index * BLOCK, smaller((index + 1) * BLOCK, search->plan->count)};
}

static Status count_block(const void *context, Range one) {
    const Search *search = context;
    Range block = block_at(search, one.begin);
    int32_t found = 0;
    for (int64_t i = block.begin; i < block.end; i++) found += search->mask[i] != 0;
    search->starts[one.begin] = found;
    return DONE;
}

// Turns ascending offsets from `first` into an index for each dim, one row of the mask at a time.
static void write_positions(const NonzeroPlan *plan, int64_t *to, int64_t first,
                            const int32_t *offsets, int64_t count) {
    int last = plan->ndim - 1;
    int64_t width = plan->sizes[last];
    for (int64_t begin = 0, end; begin < count; begin = end) {
        int64_t row = (first + offsets[begin]) / width, shift = first - row * width;
        int64_t *columns = to + last * plan->found;
        for (end = begin; end < count && offsets[end] + shift < width; end++) {
            columns[end] = offsets[end] + shift;
        }
        for (int dim = last - 1; dim >= 0; dim--) {
            int64_t index = dim ? row % plan->sizes[dim] : row, *own = to + dim * plan->found;
            for (int64_t i = begin; i < end; i++) own[i] = index;
            if (dim) row /= plan->sizes[dim];
        }
    }
}

static Status fill_block(const void *context, Range one) {
    const Search *search = context;
    Range block = block_at(search, one.begin);
    int64_t done = search->starts[one.begin];
    for (int64_t first = block.begin; first < block.end; first += RUN) {
        const boolean *mask = search->mask + first;
        int32_t offsets[RUN], size = smaller(RUN, block.end - first);
        int64_t count = 0;
        for (int32_t i = 0; i < size; i++) {  // A branch here could not be predicted.
            offsets[count] = i;
            count += mask[i] != 0;
        }
        count = smaller(count, search->plan->found - done);
        if (count <= 0) continue;
        write_positions(search->plan, search->positions + done, first, offsets, count);
        done += count;
    }
    return DONE;
}

// Data: the positions, with all those of one dim together, and the mask.
static Status find_all(const void *untyped, char *const *data) {
    const NonzeroPlan *plan = untyped;
    int64_t blocks = divide_up(plan->count, BLOCK);
    int64_t *starts = scratch(SCRATCH_KERNEL, blocks * sizeof *starts);
    if (!starts) return OUT_OF_MEMORY;
    Search search = {plan, (const boolean *)data[1], (int64_t *)data[0], starts};
    parallel_for(blocks, 1, count_block, &search);
    for (int64_t block = 0, total = 0; block < blocks; block++) {
        int64_t found = starts[block];
        starts[block] = total;
        total += found;
    }
    return parallel_for(blocks, 1, fill_block, &search);
}

static Status nonzero(const Arguments *arguments) {
    const Array *positions = tensor(arguments, 0), *mask = tensor(arguments, 1);
    if (mask->ndim > MAX_DIMS || mask->dtype != BOOL) return DECLINED;
    NonzeroPlan plan = {.count = mask->numel, .found = positions->shape[0], .ndim = mask->ndim};
    memcpy(plan.sizes, mask->shape, mask->ndim * sizeof *plan.sizes);
    Staging staging;
    start_staging(&staging, arguments);
    stage(&staging, positions, WRITTEN, INT64, &(Order){{0, 1}});
    stage_contiguous(&staging, mask, READ, BOOL);
    return run_staged(&staging, find_all, &plan);
}
EXPORT(nonzero)
