// Cuts a call into slices, which run one after the other. slices.h describes the interface. The
// cuts depend on the shapes and strides alone.
#include "slices.h"

#include "kernels/pointwise/pointwise.h"

enum {
    SLICE_ELEMENTS = 1 << 18,
    SHORTEST_RUN = 64,  // Elements. Cutting the innermost dim any finer would waste cache lines.
};

typedef struct {
    int dim;
    int64_t size, unit, slices;  // A slice starts at a multiple of `unit`.
} Cut;

// Returns the dim along which a tensor is cut, or -1.
static int dim_of(const Arguments *arguments, int position, char role, int dim) {
    const Array *array = tensor(arguments, position);
    if (!array || role == '-' || role == '+') return -1;
    if (role == 'c' || role == 'C') return dim == 1 ? 0 : -1;
    if (role == 'x') return dim;
    int own = dim + array->ndim - tensor(arguments, 0)->ndim;
    return own >= 0 && array->shape[own] > 1 ? own : -1;
}

// Chooses the outermost dim of the largest tensor that can be cut. Returns false if there is none.
static bool choose_cut(Cut *cut, const Arguments *arguments, Slicing slicing) {
    const Array *leader = NULL;
    int64_t repeated = 0;
    for (int i = 0; i < arguments->tensor_count; i++) {
        const Array *array = tensor(arguments, i);
        char role = slicing.roles[i];
        if (array && role == 'x' && (!leader || array->numel > leader->numel)) leader = array;
        if (array && (role == '-' || role == '+')) repeated += array->numel;
    }
    int64_t wanted = leader->numel / larger(SLICE_ELEMENTS, 4 * repeated);
    if (wanted < 2) return false;
    Order order = memory_order(leader);
    for (int place = leader->ndim - 1; place >= 0; place--) {
        int dim = cut->dim = order.dims[place];
        if (!(slicing.dims >> dim & 1)) continue;
        cut->size = leader->shape[dim];
        for (int i = 0; i < arguments->tensor_count; i++) {
            const Array *array = tensor(arguments, i);
            if (array && slicing.roles[i] == 'x') cut->size = smaller(cut->size, array->shape[dim]);
        }
        cut->unit = dim == 1 && slicing.group ? slicing.group : 1;
        if (leader->strides[dim] == 1) cut->unit *= divide_up(SHORTEST_RUN, cut->unit);
        cut->slices = smaller(wanted, cut->size / cut->unit);
        if (cut->slices > 1) return true;
    }
    return false;
}

static void take_slice(Array *slice, const Array *whole, int dim, int64_t size, Range range) {
    int64_t each = whole->shape[dim] / size;
    assign(slice, whole);
    slice->shape[dim] = length(range) * each, slice->numel = whole->numel / size * length(range);
    slice->data += range.begin * each * whole->strides[dim] * whole->itemsize;
}

// A summed result's total is followed in memory by the term of the latest slice.
static void add_term(const Array *term, bool is_first) {
#define ADD(T)                                                                       \
    for (T *from = (T *)term->data, *to = from - term->numel; to < (T *)term->data;) \
    *to++ += *from++
    if (is_first)
        memset(term->data - term->numel * term->itemsize, 0, term->numel * term->itemsize);
    if (term->dtype == FLOAT32) ADD(float);
    if (term->dtype == FLOAT64) ADD(double);
}

static Status run_slices(const Arguments *arguments, Slicing slicing, Cut cut, SliceEntry entry,
                         const void *context) {
    Arguments part = *arguments;
    Array arrays[MAX_STAGED];
    char *totals[MAX_STAGED] = {NULL};
    int dims[MAX_STAGED], count = arguments->tensor_count;
    Status status = DONE;
    for (int i = 0; i < count; i++) {
        const Array *given = tensor(arguments, i);
        char role = slicing.roles[i];
        dims[i] = dim_of(arguments, i, role, cut.dim);
        bool is_summed = given && dims[i] < 0 && (role == '+' || role == 'C');
        if (dims[i] >= 0 || is_summed) part.tensors[i].items = &arrays[i];
        if (!is_summed) continue;
        assign(&arrays[i], given);
        make_dense(&arrays[i], is_floating(given->dtype) ? accumulator(given->dtype) : FLOAT64,
                   memory_order(given));
        int64_t bytes = arrays[i].numel * arrays[i].itemsize;
        if (!(totals[i] = take_block(2 * bytes))) status = OUT_OF_MEMORY;
        arrays[i].data = totals[i] + bytes;
    }
    for (int64_t slice = 0; slice < cut.slices && status == DONE; slice++) {
        Range units = piece(cut.size / cut.unit, cut.slices, slice);
        Range range = {units.begin * cut.unit,
                       slice + 1 < cut.slices ? units.end * cut.unit : cut.size};
        for (int i = 0; i < count; i++) {
            if (dims[i] >= 0)
                take_slice(&arrays[i], tensor(arguments, i), dims[i], cut.size, range);
        }
        Slicing within = slicing;  // A slice that is still large is cut along another dim.
        within.dims &= ~(1u << cut.dim);
        status = run_in_slices(&part, within, entry, context);
        for (int i = 0; i < count && status == DONE; i++) {
            if (totals[i]) add_term(&arrays[i], slice == 0);
        }
    }
    for (int i = 0; i < count; i++) {
        arrays[i].data = totals[i];
        if (totals[i] && status == DONE)
            status = copy_array(tensor(arguments, i), &arrays[i], false);
        return_block(totals[i]);
    }
    return status;
}

Status run_in_slices(const Arguments *arguments, Slicing slicing, SliceEntry entry,
                     const void *context) {
    Cut cut;
    if (arguments->dry_run || !choose_cut(&cut, arguments, slicing))
        return entry(arguments, context);
    Arguments whole = *arguments;
    whole.may_be_sliced = true;
    Status status = entry(&whole, context);
    return status == TOO_LARGE ? run_slices(arguments, slicing, cut, entry, context) : status;
}
