// Evenly spaced numbers, for `arange` and `linspace`. They are computed a run at a time in int64 or
// float64, and converted to the result's dtype.
#include "kernels/common/dtypes.h"
#include "kernels/common/loops.h"

// Writes (first + i) step. The count is an int, which every instruction set can convert.
static __attribute__((noinline)) void list_multiples(float64 *results, int count, double first,
                                                     double step) {
    for (int i = 0; i < count; i++) results[i] = (first + i) * step;
}

typedef struct {
    const Arguments *arguments;
    void (*list)(const Attribute *attributes, void *results, Range range);
    DType listed;
} Sequence;

static Status write_runs(const void *context, Range range) {
    const Sequence *job = context;
    const Array *result = tensor(job->arguments, 0);
    Converter convert = result->dtype == job->listed ? NULL : converter(job->listed, result->dtype);
    for (int64_t at = range.begin; at < range.end; at += TILE_SIZE) {
        Range run = {at, smaller(at + TILE_SIZE, range.end)};
        char *to = result->data + at * result->itemsize;
        float64 buffer[TILE_SIZE];
        job->list(job->arguments->attributes, convert ? (char *)buffer : to, run);
        if (convert)
            convert(to, 0, result->itemsize, (char *)buffer, 0, sizeof *buffer, 1, length(run));
    }
    return DONE;
}

static Status write_sequence(Sequence job) {
    const Array *result = tensor(job.arguments, 0);
    if (!is_contiguous(result) || !converter(job.listed, result->dtype)) return DECLINED;
    return job.arguments->dry_run ? DONE
                                  : parallel_for(result->numel, grain_for(2), write_runs, &job);
}

static void count_integers(const Attribute *unused, void *results, Range range) {
    for (int64_t i = 0; i < length(range); i++) ((int64 *)results)[i] = range.begin + i;
}

static void count_reals(const Attribute *unused, void *results, Range range) {
    list_multiples(results, length(range), range.begin, 1);
}

// Tensors: the result.
static Status iota(const Arguments *arguments) {
    bool is_real = is_floating(tensor(arguments, 0)->dtype);
    return write_sequence(
        (Sequence){arguments, is_real ? count_reals : count_integers, is_real ? FLOAT64 : INT64});
}
EXPORT(iota)

// The products are stored before they are added, so that they are rounded as the reference's are.
static void space_evenly(const Attribute *attributes, void *untyped, Range range) {
    float64 *results = untyped;
    int64_t steps = attributes[1].integer, count = length(range);
    int64_t early = smaller(larger(larger(steps / 2, 1) - range.begin, 0), count);
    double first = attributes[2].real, last = attributes[3].real, step = attributes[4].real;
    list_multiples(results, early, range.begin, step);
    list_multiples(results + early, count - early, range.begin + early - (steps - 1), step);
    for (int64_t i = 0; i < early; i++) results[i] += first;
    for (int64_t i = early; i < count; i++) results[i] = last - (0 - results[i]);
}

// Tensors: the result. Attributes: its layout, steps, first, last, step.
static Status evenly_spaced(const Arguments *arguments) {
    return write_sequence((Sequence){arguments, space_evenly, FLOAT64});
}
EXPORT(evenly_spaced)
