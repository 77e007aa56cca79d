// The reduction template.
//
// A tile spans the innermost kept dim and the innermost reduced dim, and lies in one of two ways:
//
//   along:  a row is a run of one output's terms, and is folded in STRANDS separate accumulators;
//   across: a row has one term for each of many outputs, and is folded into all of them at once.
//
// A tile is folded by itself before it joins the running totals, so long sums are blocked. When
// there are few outputs, their terms are also cut into parts for threads to share, and the parts
// are merged in order. The cuts depend on the shape alone: any number of threads gives the same
// bits.
#include "float_folds.h"
#include "kernels/common/finite.h"
#include "kernels/common/loops.h"
#include "kernels/math/arithmetic.h"

enum { STRANDS = 32 };

typedef struct {
    const void *reduction;
    int along;  // Whether a tile's rows, and not its columns, each fold into one output.
    int64_t outputs, terms;  // The sizes of the innermost kept dim and reduced dim.
    int64_t tile_outputs, tile_terms;
    int64_t total_terms;  // The number of terms in one output.
    int64_t parts;        // Into how many tasks the terms of one output are cut.
    int64_t tiles_per_task;
    Access result, operand;
    Walk kept, reduced;  // Dim 0 of each steps from tile to tile.
} ReductionPlan;

// Room for a tile's accumulators, of whatever type.
typedef struct {
    _Alignas(CACHE_LINE) char bytes[MAX_TILE_OUTPUTS * LARGEST_ITEM];
} Totals;

typedef void (*Fold)(void *totals, const char *tile, int64_t row_stride, int64_t rows,
                     int64_t columns);

typedef struct {
    void (*start)(void *totals, int64_t outputs);
    Fold along, across;
    void (*merge)(void *totals, const void *others, int64_t outputs);
    void (*finish)(void *results, const void *totals, int64_t outputs, int64_t terms);
} Reduction;

typedef struct {
    const ReductionPlan *plan;
    char *result;
    const char *operand;
    Totals *partials;  // For each tile of outputs, for each part.
} Job;

INLINE int64_t count_outputs(const ReductionPlan *plan, const Cursor *kept) {
    return smaller(plan->tile_outputs, plan->outputs - kept->index[0] * plan->tile_outputs);
}

static void fold_tiles(const Job *job, const Cursor *kept, Range tiles, Totals *totals) {
    const ReductionPlan *plan = job->plan;
    const Reduction *reduction = plan->reduction;
    const Access *access = &plan->operand;
    Fold fold = plan->along ? reduction->along : reduction->across;
    int64_t outputs = count_outputs(plan, kept);
    _Alignas(CACHE_LINE) char buffer[TILE_SIZE * LARGEST_ITEM];

    reduction->start(totals, outputs);
    Cursor reduced;
    seek(&reduced, &plan->reduced, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&reduced, &plan->reduced)) {
        int64_t terms =
            smaller(plan->tile_terms, plan->terms - reduced.index[0] * plan->tile_terms);
        int64_t rows = plan->along ? outputs : terms, columns = plan->along ? terms : outputs;
        const char *start = job->operand + kept->offset[1] + reduced.offset[1];
        if (access->convert) {
            load_tile(access, buffer, start, rows, columns);
            fold(totals, buffer, columns * access->buffer_itemsize, rows, columns);
        } else {
            fold(totals, start, access->row_stride, rows, columns);
        }
    }
}

static void write_results(const Job *job, const Cursor *kept, const Totals *totals) {
    const ReductionPlan *plan = job->plan;
    const Reduction *reduction = plan->reduction;
    int64_t outputs = count_outputs(plan, kept);
    Totals results;
    reduction->finish(&results, totals, outputs, plan->total_terms);
    store_tile(&plan->result, job->result + kept->offset[0], &results, 1, outputs);
}

static Status reduce_whole(const void *context, Range tiles) {
    const Job *job = context;
    const ReductionPlan *plan = job->plan;
    Cursor kept;
    seek(&kept, &plan->kept, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&kept, &plan->kept)) {
        Totals totals;
        fold_tiles(job, &kept, (Range){0, plan->reduced.count}, &totals);
        write_results(job, &kept, &totals);
    }
    return DONE;
}

static Status reduce_part(const void *context, Range one) {
    const Job *job = context;
    const ReductionPlan *plan = job->plan;
    Cursor kept;
    seek(&kept, &plan->kept, one.begin / plan->parts);
    Range tiles = piece(plan->reduced.count, plan->parts, one.begin % plan->parts);
    fold_tiles(job, &kept, tiles, &job->partials[one.begin]);
    return DONE;
}

static Status run_reduction(const ReductionPlan *plan, char *const *data) {
    const Reduction *reduction = plan->reduction;
    Job job = {plan, data[0], data[1], NULL};
    if (plan->parts == 1) {
        return parallel_for(plan->kept.count, plan->tiles_per_task, reduce_whole, &job);
    }

    int64_t tasks = plan->kept.count * plan->parts;
    job.partials = scratch(SCRATCH_KERNEL, tasks * sizeof(Totals));
    if (!job.partials) return OUT_OF_MEMORY;
    parallel_for(tasks, 1, reduce_part, &job);

    Cursor kept;
    seek(&kept, &plan->kept, 0);
    for (int64_t tile = 0; tile < plan->kept.count; tile++, advance(&kept, &plan->kept)) {
        Totals *parts = &job.partials[tile * plan->parts];
        for (int64_t part = 1; part < plan->parts; part++) {
            reduction->merge(parts, &parts[part], count_outputs(plan, &kept));
        }
        write_results(&job, &kept, parts);
    }
    return DONE;
}

enum {
    LONG_RUN = 32,    // This many terms fill the accumulators of a fold along them.
    FEW_OUTPUTS = 8,  // This many are too few to fill a vector in a fold across them.
    UNBUFFERED_TILE = 8192,
    ENOUGH_TASKS = 64,  // It is fixed, because the number of threads must not change a sum's order.
};

// Vectors follow the operand's memory, unless its runs are too short to fill them.
INLINE bool folds_along(const Loop *outputs, const Loop *terms) {
    if (outputs->size < FEW_OUTPUTS) return terms->size > outputs->size;
    return terms->size >= LONG_RUN && terms->strides[1] < outputs->strides[1];
}

static void choose_tiles(ReductionPlan *plan, bool is_buffered) {
    int64_t room = is_buffered ? TILE_SIZE : UNBUFFERED_TILE;
    plan->tile_outputs = smaller(plan->outputs, MAX_TILE_OUTPUTS);
    if (plan->along) {
        plan->tile_terms = smaller(plan->terms, room);
    } else {  // Blocks of about the square root keep both levels of a long sum short.
        int64_t block = larger(LONG_RUN, __builtin_sqrt(plan->terms));
        plan->tile_terms = smaller(smaller(plan->terms, block), __builtin_sqrt(room));
    }
    if (plan->along || is_buffered) {
        plan->tile_outputs = smaller(plan->tile_outputs, room / plan->tile_terms);
    }
}

static Status reduce_with(const Arguments *arguments, const Array *x, uint32_t dims,
                          const Export *const *variants) {
    Array result;
    unsqueeze_reduced(&result, tensor(arguments, 0), x, dims);
    DType computed = accumulator(result.dtype);
    if (!variants[computed]) return DECLINED;

    const Array *arrays[] = {&result, x};
    Loops kept, reduced;
    loops_over(&kept, x, ~dims, arrays, 2), coalesce(&kept, 1);
    loops_over(&reduced, x, dims, arrays, 2), coalesce(&reduced, 1);
    Loop outputs = take_loop(&kept, 0), terms = take_loop(&reduced, 0);

    ReductionPlan plan;
    plan.reduction = variants[computed]->address;
    plan.along = folds_along(&outputs, &terms);
    plan.outputs = outputs.size, plan.terms = terms.size;
    plan.total_terms = x->numel / result.numel;
    const Loop *rows = plan.along ? &outputs : &terms, *columns = plan.along ? &terms : &outputs;
    int64_t itemsize = itemsize_of(computed);
    bool is_buffered = x->dtype != computed || columns->strides[1] != itemsize;
    Converter load = converter(x->dtype, computed), store = converter(computed, result.dtype);
    if (!load || !store) return DECLINED;
    plan.result = (Access){store, 0, outputs.strides[0], itemsize};
    plan.operand =
        (Access){is_buffered ? load : NULL, rows->strides[1], columns->strides[1], itemsize};
    choose_tiles(&plan, is_buffered);

    outputs = over_tiles(outputs, plan.tile_outputs), terms = over_tiles(terms, plan.tile_terms);
    start_walk(&plan.kept), extend_walk(&plan.kept, &outputs, 1);
    start_walk(&plan.reduced), extend_walk(&plan.reduced, &terms, 1);
    if (!extend_walk(&plan.kept, kept.items, kept.count) ||
        !extend_walk(&plan.reduced, reduced.items, reduced.count)) {
        return DECLINED;
    }
    int64_t work = plan.tile_outputs * plan.total_terms;  // For one tile of outputs.
    int64_t parts = smaller(work / TASK_ELEMENTS, ENOUGH_TASKS / plan.kept.count);
    plan.parts = larger(1, smaller(plan.reduced.count, parts));
    plan.tiles_per_task = larger(1, TASK_ELEMENTS / work);
    return arguments->dry_run ? DONE : run_reduction(&plan, (char *[]){result.data, x->data});
}

// Tensors: result, x. Attributes: dims. The result may keep the dims or drop them.
static Status reduce(const Arguments *arguments) {
    uint32_t dims = dim_set(&arguments->attributes[0]);
    return reduce_with(arguments, tensor(arguments, 1), dims, arguments->variants);
}
EXPORT(reduce)

// Attributes: dims, ord. Its variants are those of norm1 and then those of norm2. Squares are
// summed in float64. Where those of a float64 leave its range the result is NaN, and the call is
// declined.
static Status vector_norm(const Arguments *arguments) {
    double ord = arguments->attributes[1].real;
    uint32_t dims = dim_set(&arguments->attributes[0]);
    const Array *result = tensor(arguments, 0);
    Array x;
    assign(&x, tensor(arguments, 1));
    if (ord == 2 && real_part(x.dtype) != x.dtype) dims |= 1u << x.ndim, view_as_real(&x);
    if (is_complex(x.dtype) || (ord != 1 && ord != 2) || !is_contiguous(result)) return DECLINED;
    Status status =
        reduce_with(arguments, &x, dims, arguments->variants + (ord == 2 ? DTYPE_COUNT : 0));
    bool is_checked = status == DONE && !arguments->dry_run && ord == 2 && x.dtype == FLOAT64;
    return is_checked && !is_finite(result) ? DECLINED : status;
}
EXPORT(vector_norm)

#define PART(name, part) JOIN(name##_##part, T)
#define FOR_FLOAT32(tuned, general) _Generic((T)0, float: tuned, complex64: tuned, default: general)

// Defines and exports "reduction_NAME_T". reduce_kernels.h says what the arguments mean.
#define TUNED_REDUCTION(name, float_along, float_across, Total, identity, term, combination,   \
                        result)                                                                \
    INLINE Total PART(name, term_of)(T x) { return (term); }                                   \
    INLINE Total PART(name, combine)(Total a, Total b) { return (combination); }               \
                                                                                               \
    static void PART(name, start)(void *totals, int64_t outputs) {                             \
        for (int64_t i = 0; i < outputs; i++) ((Total *)totals)[i] = (identity);               \
    }                                                                                          \
                                                                                               \
    static void PART(name, merge)(void *totals, const void *others, int64_t outputs) {         \
        Total *into = totals;                                                                  \
        for (int64_t i = 0; i < outputs; i++) {                                                \
            into[i] = PART(name, combine)(into[i], ((const Total *)others)[i]);                \
        }                                                                                      \
    }                                                                                          \
                                                                                               \
    INLINE void PART(name, absorb)(Total *restrict into, const T *xs, int64_t count) {         \
        _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; i++) {                          \
            into[i] = PART(name, combine)(into[i], PART(name, term_of)(xs[i]));                \
        }                                                                                      \
    }                                                                                          \
                                                                                               \
    static void PART(name, along)(void *totals, const char *tile, int64_t row_stride,          \
                                  int64_t rows, int64_t columns) {                             \
        for (int64_t row = 0; row < rows; row++) {                                             \
            const T *xs = (const T *)(tile + row * row_stride);                                \
            Total lanes[STRANDS];                                                              \
            PART(name, start)(lanes, STRANDS);                                                 \
            int64_t done = 0;                                                                  \
            for (; done + STRANDS <= columns; done += STRANDS) {                               \
                PART(name, absorb)(lanes, xs + done, STRANDS);                                 \
            }                                                                                  \
            PART(name, absorb)(lanes, xs + done, columns - done);                              \
            _Pragma("GCC unroll 8") for (int half = STRANDS / 2; half > 0; half /= 2) {        \
                PART(name, merge)(lanes, lanes + half, half);                                  \
            }                                                                                  \
            PART(name, merge)((Total *)totals + row, lanes, 1);                                \
        }                                                                                      \
    }                                                                                          \
                                                                                               \
    static void PART(name, across)(void *totals, const char *tile, int64_t row_stride,         \
                                   int64_t rows, int64_t columns) {                            \
        Total block[MAX_TILE_OUTPUTS];                                                         \
        PART(name, start)(block, columns);                                                     \
        for (int64_t row = 0; row < rows; row++) {                                             \
            PART(name, absorb)(block, (const T *)(tile + row * row_stride), columns);          \
        }                                                                                      \
        PART(name, merge)(totals, block, columns);                                             \
    }                                                                                          \
                                                                                               \
    static void PART(name, finish)(void *results, const void *totals, int64_t outputs,         \
                                   int64_t count) {                                            \
        for (int64_t i = 0; i < outputs; i++) {                                                \
            Total a = ((const Total *)totals)[i];                                              \
            ((T *)results)[i] = VALUE(result);                                                 \
        }                                                                                      \
    }                                                                                          \
                                                                                               \
    static const Reduction JOIN(reduction_##name, T) = {                                       \
        PART(name, start), FOR_FLOAT32(float_along, PART(name, along)),                        \
        FOR_FLOAT32(float_across, PART(name, across)), PART(name, merge), PART(name, finish)}; \
    EXPORT(JOIN(reduction_##name, T))

#define REDUCTION(name, ...) \
    TUNED_REDUCTION(name, PART(name, along), PART(name, across), __VA_ARGS__)

#define KERNELS "kernels/reductions/reduce_kernels.h"
#include "kernels/common/each_type.h"

#define COMPLEX_REDUCTIONS                                                                       \
    TUNED_REDUCTION(sum, pairs_along, pairs_across, complex128, 0, x, a + b, a)                  \
    TUNED_REDUCTION(mean, pairs_along, pairs_across, complex128, 0, x, a + b, a / (double)count) \
    REDUCTION(prod, complex128, 1, x, complex_product(a, b), a)

#define T complex64
COMPLEX_REDUCTIONS
#undef T
#define T complex128
COMPLEX_REDUCTIONS
