// The product of a sparse matrix and a dense one.
//
// The entries are first grouped by row: CSR is used as it is, sorted COO only needs its rows
// counted, and anything else takes a counting sort. Threads then share the rows of the result. A
// strip of one row is summed in registers, in runs of RUN entries so that long rows stay accurate.
// An index that is out of range declines the call, so that the reference raises.
#include "kernels/common/simd.h"
#include "kernels/common/staging.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, RUN = 128 };

typedef enum { COO, CSR, CSC } Form;

typedef struct {
    Form form;
    int64_t height, depth, width, count;
    const int64_t *starts,
        *columns;  // Row `i` has the entries from `starts[i]` to `starts[i + 1]`.
    const float *values, *x;
    float *result;
} Product;

INLINE void multiply_strip(const Product *product, int64_t row, int64_t first, int vectors,
                           int last_lanes) {
    const int64_t *columns = product->columns, end = product->starts[row + 1];
    const int64_t width = product->width;
    const float *x = product->x + first;
    Vector totals[STRIP_VECTORS] = {{0}};
    for (int64_t run = product->starts[row]; run < end; run += RUN) {
        Vector sums[STRIP_VECTORS] = {{0}};
        for (int64_t entry = run, stop = smaller(run + RUN, end); entry < stop; entry++) {
            const float *from = x + columns[entry] * width;
            Vector value = splat(product->values[entry]);
            for (int v = 0; v < vectors - 1; v++) sums[v] += value * load(from + v * LANES);
            sums[vectors - 1] += value * load_first(from + (vectors - 1) * LANES, last_lanes);
        }
        for (int v = 0; v < vectors; v++) totals[v] += sums[v];
    }
    float *to = product->result + row * width + first;
    for (int v = 0; v < vectors - 1; v++) store(to + v * LANES, totals[v]);
    store_first(to + (vectors - 1) * LANES, totals[vectors - 1], last_lanes);
}

static Status multiply_rows(const void *context, Range rows) {
    const Product *product = context;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        int64_t first = 0;
        for (; first + STRIP <= product->width; first += STRIP) {
            multiply_strip(product, row, first, STRIP_VECTORS, LANES);
        }
        int rest = product->width - first, lanes = (rest + LANES - 1) % LANES + 1;
        switch (divide_up(rest, LANES)) {  // Constant counts keep the sums in registers.
            case 1:
                multiply_strip(product, row, first, 1, lanes);
                break;
            case 2:
                multiply_strip(product, row, first, 2, lanes);
                break;
            case 3:
                multiply_strip(product, row, first, 3, lanes);
                break;
            case 4:
                multiply_strip(product, row, first, 4, lanes);
                break;
        }
    }
    return DONE;
}

static bool is_within(const int64_t *indices, int64_t count, int64_t size) {
    int64_t outside = 0;
    for (int64_t i = 0; i < count; i++) outside |= (uint64_t)indices[i] >= (uint64_t)size;
    return !outside;
}

static bool is_sorted(const int64_t *indices, int64_t count) {
    int64_t falls = 0;
    for (int64_t i = 1; i < count; i++) falls |= indices[i] < indices[i - 1];
    return !falls;
}

static bool is_valid(const int64_t *indices, bool is_compressed, int64_t size, int64_t count) {
    if (!is_compressed) return is_within(indices, count, size);
    return indices[0] == 0 && indices[size] == count && is_sorted(indices, size + 1);
}

// Groups the entries by row, using `memory`, and points the product at the outcome.
static void group_by_row(Product *product, const int64_t *rows, int64_t *memory) {
    int64_t count = product->count, height = product->height, *starts = memory;
    // Row `i` is counted at `i + 2`. Placing the entries then moves its start from `i + 1` to `i`.
    memset(starts, 0, (height + 2) * sizeof *starts);
    for (int64_t entry = 0; entry < count; entry++) starts[rows[entry] + 2]++;
    for (int64_t row = 2; row < height + 2; row++) starts[row] += starts[row - 1];
    product->starts = starts + 1;
    if (product->form == COO && is_sorted(rows, count)) return;

    int64_t *columns = starts + height + 2, line = 0;
    float *values = (float *)(columns + count);
    for (int64_t entry = 0; entry < count; entry++) {
        while (product->form == CSC && product->columns[line + 1] <= entry) line++;
        int64_t place = starts[rows[entry] + 1]++;
        columns[place] = product->form == CSC ? line : product->columns[entry];
        values[place] = product->values[entry];
    }
    product->starts = starts, product->columns = columns, product->values = values;
}

static Status multiply(const void *plan, char *const *data) {
    Product product = *(const Product *)plan;
    const int64_t *rows = product.starts = (const int64_t *)data[1];
    product.result = (float *)data[0], product.columns = (const int64_t *)data[2];
    product.values = (const float *)data[3], product.x = (const float *)data[4];
    if (!is_valid(rows, product.form == CSR, product.height, product.count) ||
        !is_valid(product.columns, product.form == CSC, product.depth, product.count)) {
        return DECLINED;
    }
    int64_t *memory = NULL;
    if (product.form != CSR) {
        memory = take_block((product.height + 2 + 2 * product.count) * sizeof *memory);
        if (!memory) return DECLINED;
        group_by_row(&product, rows, memory);
    }
    int64_t row_cost = (product.count / product.height + 1) * larger(product.width, LANES);
    Status status = parallel_for(product.height, grain_for(row_cost), multiply_rows, &product);
    return_block(memory);
    return status;
}

// Tensors: the result, rows, columns, values, the dense matrix. Attributes: the height, the form.
static Status spmm(const Arguments *arguments) {
    Staging staging;
    start_staging(&staging, arguments);
    const Array *result = stage_contiguous_real(&staging, tensor(arguments, 0), WRITTEN);
    const Array *rows = stage_contiguous(&staging, tensor(arguments, 1), READ, INT64);
    const Array *columns = stage_contiguous(&staging, tensor(arguments, 2), READ, INT64);
    const Array *values = stage_contiguous_real(&staging, tensor(arguments, 3), READ);
    const Array *x = stage_contiguous_real(&staging, tensor(arguments, 4), READ);
    const Attribute *name = &arguments->attributes[1];
    Product product = {
        .form = is_string(name, "coo")   ? COO
                : is_string(name, "csr") ? CSR
                                         : CSC,
        .height = result->shape[0],
        .depth = x->shape[0],
        .width = x->shape[1],
        .count = values->numel,
    };
    if (rows->numel != (product.form == CSR ? product.height + 1 : product.count) ||
        columns->numel != (product.form == CSC ? product.depth + 1 : product.count)) {
        return DECLINED;
    }
    return run_staged(&staging, multiply, &product);
}
EXPORT(spmm)
