// Padding, as copies of slabs, and the gradient of padding from the edges, as sums of them.
#include "kernels/common/slices.h"
#include "kernels/pointwise/pointwise.h"

// Tensors: result, x, the padding value. The first attribute says where `x` starts. For each dim in
// turn, it fills the slabs before and after `x`, and continues with what lies between them.
static Status constant_pad(const Arguments *arguments) {
    const Array *x = tensor(arguments, 1), *value = tensor(arguments, 2);
    if (x->ndim > MAX_DIMS - 2 || !converter(x->dtype, x->dtype)) return DECLINED;
    if (arguments->dry_run) return DONE;
    Array inside, slab;
    assign(&inside, tensor(arguments, 0));
    for (int dim = 0; dim < x->ndim; dim++) {
        int64_t before = arguments->attributes[0].items[dim],
                step = inside.strides[dim] * inside.itemsize;
        int64_t after = inside.shape[dim] - before - x->shape[dim];
        assign(&slab, &inside);
        if ((slab.shape[dim] = before)) copy_array(&slab, value, false);
        slab.data += (before + x->shape[dim]) * step;
        if ((slab.shape[dim] = after)) copy_array(&slab, value, false);
        inside.data += before * step, inside.shape[dim] = x->shape[dim];
    }
    return copy_array(&inside, x, false);
}
EXPORT(constant_pad)

// Padding from the edges has the attributes mode and widths, which are in pairs from the last dim
// on.

INLINE Range widths_of(const Arguments *arguments, int ndim, int dim) {
    const int64_t *pair = arguments->attributes[1].items + 2 * (ndim - 1 - dim);
    return (Range){pair[0], pair[1]};
}

INLINE int first_padded_dim(const Arguments *arguments) {
    return tensor(arguments, 0)->ndim - arguments->attributes[1].count / 2;
}

static bool only_grows(const Arguments *arguments) {
    const Attribute *widths = &arguments->attributes[1];
    for (int i = 0; i < widths->count; i++) {
        if (widths->items[i] < 0) return false;
    }
    return true;
}

// A run of positions along a dim, which are `step` apart.
typedef struct {
    int64_t first, count, step;
} Run;

static void select_run(Array *part, const Array *whole, int dim, Run run) {
    assign(part, whole);
    part->data += run.first * whole->strides[dim] * whole->itemsize;
    part->numel = whole->numel / whole->shape[dim] * run.count;
    part->shape[dim] = run.count, part->strides[dim] *= run.step;
}

// The positions of the unpadded dim that the padding before or after it repeats.
static Run sources_of(const Attribute *mode, int64_t size, int64_t width, bool is_after) {
    if (is_string(mode, "reflect")) return (Run){is_after ? size - 2 : width, width, -1};
    if (is_string(mode, "replicate")) return (Run){is_after ? size - 1 : 0, width, 0};
    return (Run){is_after ? 0 : size - width, width, 1};
}

// Tensors: result, x. It copies `x`, and then extends the part that is filled by a dim at a time.
static Status edge_pad(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    if (!only_grows(arguments) || !converter(x->dtype, x->dtype)) return DECLINED;
    if (arguments->dry_run) return DONE;
    Array filled, to, from;
    assign(&filled, result);
    for (int dim = first_padded_dim(arguments); dim < x->ndim; dim++) {
        assign(&from, &filled);
        select_run(&filled, &from, dim,
                   (Run){widths_of(arguments, x->ndim, dim).begin, x->shape[dim], 1});
    }
    copy_array(&filled, x, false);
    for (int dim = x->ndim - 1; dim >= first_padded_dim(arguments); dim--) {
        Range widths = widths_of(arguments, x->ndim, dim);
        for (int is_after = 0; is_after < 2; is_after++) {
            int64_t width = is_after ? widths.end : widths.begin;
            select_run(&to, &filled, dim, (Run){is_after ? x->shape[dim] : -width, width, 1});
            select_run(&from, &filled, dim,
                       sources_of(arguments->attributes, x->shape[dim], width, is_after));
            if (width) copy_array(&to, &from, false);
        }
        assign(&from, &filled);
        select_run(&filled, &from, dim, (Run){-widths.begin, result->shape[dim], 1});
    }
    return DONE;
}
EXPORT(edge_pad)

// Sends each part of `grad` to the part of `sums` that it repeats, for the dims from `dim` on. The
// interior comes first, and is copied instead of added.
static Status fold_edges(const Arguments *arguments, const Array *sums, const Array *grad, int dim,
                         bool adds) {
    if (dim == sums->ndim) {
        return adds ? apply_loop(arguments, (const Array *[]){sums, sums, grad}, 3)
                    : copy_array(sums, grad, false);
    }
    Range widths = widths_of(arguments, sums->ndim, dim);
    int64_t size = sums->shape[dim];
    Array to, from;
    select_run(&from, grad, dim, (Run){widths.begin, size, 1});
    Status status = fold_edges(arguments, sums, &from, dim + 1, adds);
    for (int is_after = 0; is_after < 2; is_after++) {
        int64_t width = is_after ? widths.end : widths.begin;
        Run sources = sources_of(arguments->attributes, size, width, is_after);
        Run padding = {is_after ? widths.begin + size : 0, width, 1};
        if (sources.step < 0) {  // A result's strides must be positive.
            sources = (Run){sources.first - width + 1, width, 1};
            padding = (Run){padding.first + width - 1, width, -1};
        }
        if (sources.step == 0) sources.count = padding.count = 1;  // No two terms may collide.
        for (int64_t done = 0; done < width && status == DONE;
             done += padding.count, padding.first++) {
            select_run(&to, sums, dim, sources), select_run(&from, grad, dim, padding);
            status = fold_edges(arguments, &to, &from, dim + 1, true);
        }
    }
    return status;
}

typedef struct {
    const Arguments *arguments;
    const Array *sums;
} Folding;

static Status fold_staged(const void *plan, char *const *data) {
    const Folding *job = plan;
    return fold_edges(job->arguments, job->sums, tensor(job->arguments, 1),
                      first_padded_dim(job->arguments), false);
}

// 16-bit floats are added up in float32.
static Status fold_slice(const Arguments *arguments, const void *unused) {
    const Array *result = tensor(arguments, 0);
    Staging staging;
    start_staging(&staging, arguments);
    Folding job = {arguments, stage(&staging, result, WRITTEN, accumulator(result->dtype), NULL)};
    return run_staged(&staging, fold_staged, &job);
}

// Tensors: the input's gradient, the result's. The variants are the loops of `add`.
static Status edge_pad_backward(const Arguments *arguments) {
    if (!only_grows(arguments) || tensor(arguments, 0)->dtype == COMPLEX32) return DECLINED;
    return run_in_slices(arguments, (Slicing){"xx", dims_before(first_padded_dim(arguments))},
                         fold_slice, NULL);
}
EXPORT(edge_pad_backward)
