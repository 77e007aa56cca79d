// Weighted sums of slices along one dim of a dense array, and the transpose of that.
//
// Both first list the terms of each slice of the result. The vectors lie along the slices. Where
// the slices are too short for that, ROWS rows are transposed into a buffer, summed, and transposed
// back.
#include "resample.h"

#include "kernels/common/simd.h"
#include "kernels/common/slices.h"

enum { LARGE_PARTIAL = 1 << 19 };  // Elements of the sums over some of a window's dims.
enum { ROWS = 16, BLOCK = 4, MOST_WINDOW_TAPS = 1 << 24 };  // The last is of all outputs together.

// The plan for an array of outer x size x inner elements, with a fixed number of taps per output.
typedef struct {
    int64_t inputs, outputs, taps;
    bool transposed;
    // A window whose taps all have weight 1. If it is NULL, two tables list the taps.
    const Axis *window;
    const Array *sources, *weights;
    int64_t outer, inner;
} ResamplingPlan;

typedef struct {
    int32_t source;
    Real weight;
} Term;

typedef struct {
    const int64_t *starts;  // Where each result's terms start, followed by the end of the last.
    const Term *terms;
    int64_t sources, results, inner;
    const Real *from;
    Real *to;
} Resampling;

INLINE void sum_vectors(Real *to, const Real *from, int64_t inner, const Term *first,
                        const Term *end, const int vectors) {
    Vector sums[BLOCK] = {0};
    for (const Term *term = first; term < end; term++) {
        const Real *source = from + term->source * inner;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) sums[v] += term->weight * load(source + v * LANES);
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) store(to + v * LANES, sums[v]);
}

// `inner` is at least LANES. The last vector overlaps the one before.
INLINE void sum_slice(const Resampling *job, int64_t result, Real *to, const Real *from,
                      int64_t inner) {
    const Term *first = job->terms + job->starts[result];
    const Term *end = job->terms + job->starts[result + 1];
    int64_t i = 0;
    if (end - first == 2) {  // As in all linear resizing.
        const Real *a = from + first[0].source * inner, *b = from + first[1].source * inner;
        Vector of_a = splat(first[0].weight), of_b = splat(first[1].weight);
        for (; i + LANES <= inner; i += LANES) {
            Vector sum = splat(0) + of_a * load(a + i);
            store(to + i, sum + of_b * load(b + i));
        }
    }
    for (; i + BLOCK * LANES <= inner; i += BLOCK * LANES) {
        sum_vectors(to + i, from + i, inner, first, end, BLOCK);
    }
    if (LANES < ROWS && i + 2 * LANES <= inner) {
        sum_vectors(to + i, from + i, inner, first, end, 2);
        i += 2 * LANES;
    }
    for (; i < inner; i += LANES) {
        int64_t at = smaller(i, inner - LANES);
        sum_vectors(to + at, from + at, inner, first, end, 1);
    }
}

static Status resample_slices(const void *context, Range slices) {
    const Resampling *job = context;
    int64_t inner = job->inner, result = slices.begin % job->results;
    const Real *from = job->from + slices.begin / job->results * job->sources * inner;
    for (int64_t slice = slices.begin; slice < slices.end; slice++, result++) {
        if (result == job->results) result = 0, from += job->sources * inner;
        sum_slice(job, result, job->to + slice * inner, from, inner);
    }
    return DONE;
}

INLINE void transpose(Real *to, int64_t to_stride, const Real *from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
    if (rows < 4 || columns < 4) {
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = 0; j < columns; j++) to[j * to_stride + i] = from[i * from_stride + j];
        }
        return;
    }
    for (int64_t row = 0; row < rows; row += 4) {
        for (int64_t column = 0; column < columns; column += 4) {
            int64_t i = smaller(row, rows - 4), j = smaller(column, columns - 4);
            transpose_4x4(to + j * to_stride + i, to_stride, from + i * from_stride + j,
                          from_stride);
        }
    }
}

static Status resample_rows(const void *context, Range rows) {
    const Resampling *job = context;
    int64_t inner = job->inner, read = job->sources * inner, written = job->results * inner;
    Real *from = scratch(SCRATCH_PACKED_A, (read + written) * ROWS * sizeof(Real));
    if (!from) return OUT_OF_MEMORY;
    Real *to = from + read * ROWS;
    for (int64_t row = rows.begin; row < rows.end; row += ROWS) {
        int64_t count = smaller(ROWS, rows.end - row);
        if (count < ROWS) memset(from, 0, read * ROWS * sizeof(Real));  // Subnormals are slow.
        transpose(from, ROWS, job->from + row * read, read, count, read);
        for (int64_t result = 0; inner == 1 && result < job->results; result++) {
            sum_slice(job, result, to + result * ROWS, from, ROWS);
        }
        for (int64_t result = 0; inner > 1 && result < job->results; result++) {
            sum_slice(job, result, to + result * inner * ROWS, from, inner * ROWS);
        }
        transpose(job->to + row * written, written, to, ROWS, written, count);
    }
    return DONE;
}

// Handles rows that are too few to be worth transposing.
static Status resample_elements(const void *context, Range slices) {
    const Resampling *job = context;
    int64_t inner = job->inner, result = slices.begin % job->results;
    const Real *from = job->from + slices.begin / job->results * job->sources * inner;
    for (int64_t slice = slices.begin; slice < slices.end; slice++, result++) {
        if (result == job->results) result = 0, from += job->sources * inner;
        for (int64_t i = 0; i < inner; i++) {
            Real sum = 0;
            for (int64_t at = job->starts[result]; at < job->starts[result + 1]; at++) {
                sum += job->terms[at].weight * from[job->terms[at].source * inner + i];
            }
            job->to[slice * inner + i] = sum;
        }
    }
    return DONE;
}

INLINE uint64_t source_of(const ResamplingPlan *plan, const int64_t *table, int64_t output,
                          int64_t tap) {
    return table ? table[output * plan->taps + tap] : input_position(plan->window, output, tap);
}

// Data: result, operand, and the sources and the weights or NULL. A source outside the inputs marks
// an unused tap.
static Status run_resampling(const void *untyped, char *const *data) {
    const ResamplingPlan *plan = untyped;
    const int64_t *sources = (const int64_t *)data[2];
    const Real *weights = (const Real *)data[3];
    const bool transposed = plan->transposed;
    const uint64_t inputs = plan->inputs;
    int64_t results = transposed ? plan->inputs : plan->outputs, taps = plan->taps;
    size_t bytes = (results + 2) * sizeof(int64_t) + plan->outputs * taps * sizeof(Term);
    int64_t *starts = scratch(SCRATCH_KERNEL, bytes);
    if (!starts) return OUT_OF_MEMORY;
    Term *terms = (Term *)(starts + results + 2);

    // This is a counting sort. The counts are stored two places ahead, and the cursors one.
    memset(starts, 0, (results + 2) * sizeof *starts);
    for (int64_t output = 0; output < plan->outputs; output++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            uint64_t input = source_of(plan, sources, output, tap);
            if (input < inputs) starts[(transposed ? (int64_t)input : output) + 2]++;
        }
    }
    for (int64_t result = 0; result < results; result++) starts[result + 2] += starts[result + 1];
    for (int64_t output = 0, at = 0; output < plan->outputs; output++) {
        for (int64_t tap = 0; tap < taps; tap++, at++) {
            int64_t input = source_of(plan, sources, output, tap);
            if ((uint64_t)input >= inputs) continue;
            Term term = {transposed ? output : input, weights ? weights[at] : 1};
            terms[starts[(transposed ? input : output) + 1]++] = term;
        }
    }

    Resampling job = {starts,         terms,       transposed ? plan->outputs : plan->inputs,
                      results,        plan->inner, (Real *)data[1],
                      (Real *)data[0]};
    int64_t work = divide_up(starts[results] + results, results) * plan->inner;  // Of a slice.
    if (plan->inner < LANES && plan->outer >= ROWS / 2) {
        int64_t grain = divide_up(grain_for(work * results), ROWS) * ROWS;
        return parallel_for(plan->outer, grain, resample_rows, &job);
    }
    Task task = plan->inner < LANES ? resample_elements : resample_slices;
    return parallel_for(plan->outer * results, grain_for(work), task, &job);
}

// Completes the plan and runs it.
static Status resample_along(const Arguments *arguments, const Array *result, const Array *operand,
                             int dim, ResamplingPlan *plan) {
    if (larger(plan->inputs, plan->outputs) > INT32_MAX) return DECLINED;
    Order order = memory_order(result->numel > operand->numel ? result : operand);
    plan->inner = 1;
    for (int place = 0; order.dims[place] != dim; place++)
        plan->inner *= result->shape[order.dims[place]];
    plan->outer = result->numel / plan->inner / result->shape[dim];
    Staging staging;
    start_staging(&staging, arguments);
    stage_real(&staging, result, WRITTEN, &order);
    stage_real(&staging, operand, READ, &order);
    stage_contiguous(&staging, plan->sources, READ, INT64);
    stage_contiguous_real(&staging, plan->weights, READ);
    return run_staged(&staging, run_resampling, plan);
}

Status resample_by_tables(const Arguments *arguments, const Array *sources, const Array *weights,
                          bool transposed) {
    const Array *result = tensor(arguments, 0), *operand = tensor(arguments, 1);
    if (weights->numel != sources->numel) return DECLINED;
    int dim = arguments->attributes[0].integer;
    ResamplingPlan plan = {(transposed ? result : operand)->shape[dim],
                           sources->shape[0],
                           sources->shape[1],
                           transposed,
                           NULL,
                           sources,
                           weights};
    return resample_along(arguments, result, operand, dim, &plan);
}

// Tensors: result, operand, sources, weights.
static Status resample(const Arguments *arguments) {
    return resample_by_tables(arguments, tensor(arguments, 2), tensor(arguments, 3), false);
}
EXPORT_SLICED(resample, "xx--", ~(1u << arguments->attributes->integer))

static Status resample_backward(const Arguments *arguments) {
    return resample_by_tables(arguments, tensor(arguments, 2), tensor(arguments, 3), true);
}
EXPORT_SLICED(resample_backward, "xx--", ~(1u << arguments->attributes->integer))

// Sums over the window's dims after the first `done`. A sum starts with the outermost dim, so that
// the innermost, which is slowest, has the least to do. The transpose goes in the opposite order.
static Status resample_remaining(const Arguments *arguments, bool transposed, const Array *operand,
                                 int done) {
    const Attribute *window = &arguments->attributes[0];
    const Array *result = tensor(arguments, 0);
    int rank = rank_of(window), own = transposed ? rank - 1 - done : done,
        dim = result->ndim - rank + own;
    Axis axis =
        transposed ? axis_of(window, own, result, operand) : axis_of(window, own, operand, result);
    if (!has_short_reach(&axis, 1) || axis.output * axis.size > MOST_WINDOW_TAPS) return DECLINED;
    ResamplingPlan plan = {axis.input, axis.output, axis.size, transposed, &axis};
    if (done == rank - 1) return resample_along(arguments, result, operand, dim, &plan);

    Array partial;
    assign(&partial, operand), partial.shape[dim] = result->shape[dim];
    make_dense(&partial, REAL_DTYPE, memory_order(operand));
    if (arguments->may_be_sliced && partial.numel > LARGE_PARTIAL) return TOO_LARGE;
    if (!arguments->dry_run && !(partial.data = take_block(partial.numel * partial.itemsize)))
        return OUT_OF_MEMORY;
    Status status = resample_along(arguments, &partial, operand, dim, &plan);
    if (status == DONE) status = resample_remaining(arguments, transposed, &partial, done + 1);
    return_block(partial.data);
    return status;
}

Status resample_windows(const Arguments *arguments, bool transposed) {
    const Array *operand = tensor(arguments, 1);
    if (!is_real_for(arguments, operand)) return DECLINED;
    return resample_remaining(arguments, transposed, operand, 0);
}
