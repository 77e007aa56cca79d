// Attention and its gradients. The scores of a head never exist whole:
//
//   for each head: pack its keys and values into panels
//       for each block of queries: their scores, their softmax, their mix of the values
//
// Under a causal mask a block stops at the last key that it sees. The backward pass computes each
// block's weights again, and adds the block's share to the gradients of the keys and the values.
#include "kernels/common/lanes.h"
#include "kernels/common/slices.h"
#include "kernels/linalg/gemm.h"
#include "kernels/math/functions.h"

enum { QUERIES = 8 * TILE_ROWS, FEW_QUERIES = 4, KEYS_AT_ONCE = 32 };

// The strides, in elements, of a matrix in each head. The heads are indexed by two dims.
typedef struct {
    int64_t outer, inner, row, column;
} HeadStrides;

typedef struct {
    int64_t outer, inner, queries, keys, width, value_width;
    int64_t parts;  // The number of parts of a head in the forward pass.
    Real scale;
    bool causal;
    int mask_itemsize;  // 0 for no mask, 1 for bools, and otherwise that of a `Real`.
    HeadStrides result, query, key, value, mask, gradients[3];
} AttentionPlan;

typedef struct {
    const AttentionPlan *plan;
    Matrix query, key, value;
    const char *mask;
    int64_t stride;  // Of a row of scores.
} Head;

INLINE int64_t whole_panels(int64_t columns) {
    return divide_up(columns, PANEL_WIDTH) * PANEL_WIDTH;
}

INLINE int64_t offset_of(const AttentionPlan *plan, const HeadStrides *strides, int64_t head) {
    return head / plan->inner * strides->outer + head % plan->inner * strides->inner;
}

static Matrix matrix_of(const AttentionPlan *plan, const HeadStrides *strides, char *data,
                        int64_t head) {
    return (Matrix){(Real *)data + offset_of(plan, strides, head), strides->row, strides->column};
}

// `operands` are the query, the key, the value and, if there is one, the mask.
static Head head_of(const AttentionPlan *plan, char *const *operands, int64_t head) {
    int64_t mask_offset = offset_of(plan, &plan->mask, head) * plan->mask_itemsize;
    return (Head){plan,
                  matrix_of(plan, &plan->query, operands[0], head),
                  matrix_of(plan, &plan->key, operands[1], head),
                  matrix_of(plan, &plan->value, operands[2], head),
                  plan->mask_itemsize ? operands[3] + mask_offset : NULL,
                  whole_panels(plan->keys) + PANEL_WIDTH};
}

// Takes room from `memory` for a matrix whose rows are whole panels.
INLINE Real *take_matrix(Real **memory, int64_t rows, int64_t columns) {
    Real *taken = *memory;
    *memory += rows * whole_panels(columns);
    return taken;
}

static Panels packed(Real **memory, Matrix matrix, int64_t rows, int64_t columns) {
    Panels panels = {take_matrix(memory, rows, columns), rows * PANEL_WIDTH, PANEL_WIDTH};
    pack_matrix(panels, matrix, rows, columns);
    return panels;
}

static void multiply_panels(Real *c, int64_t c_stride, Matrix a, Panels b, int64_t rows,
                            int64_t columns, int64_t depth, bool adds) {
    for (int64_t panel = 0; panel * PANEL_WIDTH < columns; panel++) {
        multiply_panel(c + panel * PANEL_WIDTH, c_stride, a, b.data + panel * b.panel_stride,
                       b.row_stride, rows, depth, adds);
    }
}

static void unpack(Matrix to, const Real *from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++, from += whole_panels(columns)) {
        Real *line = submatrix(to, row, 0).data;
        if (to.column_stride == 1) {
            memcpy(line, from, columns * sizeof(Real));
        } else {
            for (int64_t i = 0; i < columns; i++) line[i * to.column_stride] = from[i];
        }
    }
}

INLINE int64_t keys_seen(const AttentionPlan *plan, int64_t queries) {
    return plan->causal ? smaller(plan->keys, queries) : plan->keys;
}

INLINE Real dot(const Real *a, const Real *b, int64_t count) {
    Vector sum = splat(0);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sum += load(a + i) * load(b + i);
    if (i < count) sum += load_first(a + i, count - i) * load_first(b + i, count - i);
    return sum_lanes(sum);
}

static void apply_mask(const Head *head, Real *restrict scores, int64_t query, int64_t keys) {
    const AttentionPlan *plan = head->plan;
    const char *row = head->mask + query * plan->mask.row * plan->mask_itemsize;
    int64_t step = plan->mask.column;
    if (plan->mask_itemsize == 1) {
        for (int64_t i = 0; i < keys; i++) scores[i] = row[i * step] ? scores[i] : -INFINITY;
    } else {
        for (int64_t i = 0; i < keys; i++) scores[i] += ((const Real *)row)[i * step];
    }
}

// Turns a query's dot products into its weights, with zeros up to `width`.
static void weigh(const Head *head, Real *restrict row, int64_t query, int64_t width) {
    int64_t keys = keys_seen(head->plan, query + 1), padded = divide_up(keys, LANES) * LANES;
    Real scale = head->plan->scale;
    for (int64_t i = 0; i < padded; i += LANES) store(row + i, load(row + i) * scale);
    if (head->mask) apply_mask(head, row, query, keys);
    for (int64_t i = keys; i < padded; i++) row[i] = -INFINITY;

    Vector peaks = splat(-INFINITY), sums = splat(0);
    IntVector is_undefined = {0};
    for (int64_t i = 0; i < padded; i += LANES) {
        is_undefined |= ~(load(row + i) < INFINITY);
        peaks = vector_at_least(peaks, load(row + i));
    }
    for (int64_t i = padded; i < width; i += LANES) store(row + i, splat(0));
    if (in_any_lane(is_undefined)) {  // Even then, masked keys get no weight.
        for (int64_t i = 0; i < padded; i++) row[i] = row[i] == -INFINITY ? 0 : NAN;
        return;
    }
    Real largest = largest_lane(peaks), shift = largest == -INFINITY ? 0 : largest;
    for (int64_t i = 0; i < padded; i += LANES) {
        Vector weight = vector_decay(load(row + i) - shift);
        store(row + i, weight), sums += weight;
    }
    Real sum = sum_lanes(sums), share = sum == 0 ? 0 : 1 / sum;  // All keys may be masked.
    for (int64_t i = 0; i < padded; i += LANES) store(row + i, load(row + i) * share);
}

// For a few queries the keys are not worth packing, and each score is a dot product.
static void compute_weights(const Head *head, Real *weights, Panels keys, Range queries) {
    int64_t seen = keys_seen(head->plan, queries.end), width = head->plan->width;
    Matrix block = submatrix(head->query, queries.begin, 0);
    if (keys.data) {
        multiply_panels(weights, head->stride, block, keys, length(queries), seen, width, false);
    }
    for (int64_t key = 0; !keys.data && key < whole_panels(seen); key++) {
        const Real *other = submatrix(head->key, key, 0).data;
        for (int64_t i = 0; i < length(queries); i++) {
            weights[i * head->stride + key] =
                key < seen ? dot(submatrix(block, i, 0).data, other, width) : 0;
        }
    }
    for (int64_t i = 0; i < length(queries); i++)
        weigh(head, weights + i * head->stride, queries.begin + i, whole_panels(seen));
}

// Returns enough working memory for either pass.
static Real *working_memory(const AttentionPlan *plan) {
    int64_t widths = whole_panels(plan->width) + whole_panels(plan->value_width);
    int64_t keys = whole_panels(plan->keys) + PANEL_WIDTH;
    return scratch(SCRATCH_KERNEL,
                   (3 * (keys + QUERIES) * widths + 2 * QUERIES * keys) * sizeof(Real));
}

// When there are few heads, each is cut into parts, and every part packs the head's keys.
static int64_t parts_per_head(const AttentionPlan *plan) {
    int64_t threads = get_num_threads(), heads = plan->outer * plan->inner;
    return threads == 1 ? 1
                        : smaller(divide_up(4 * threads, heads), divide_up(plan->queries, QUERIES));
}

static Status forward_heads(const void *context, Range tasks) {
    const Call *call = context;
    const AttentionPlan *plan = call->plan;
    int64_t parts = plan->parts, width = plan->value_width;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        Real *memory = working_memory(plan);
        if (!memory) return OUT_OF_MEMORY;
        Head head = head_of(plan, call->data + 1, task / parts);
        Matrix result = matrix_of(plan, &plan->result, call->data[0], task / parts);
        bool are_few = plan->queries <= FEW_QUERIES;
        Panels keys = {NULL}, values = {head.value.data, PANEL_WIDTH, head.value.row_stride};
        if (!are_few || head.query.column_stride != 1 || head.key.column_stride != 1) {
            keys = packed(&memory, transposed(head.key), plan->width, plan->keys);
        }
        if (!are_few || head.value.column_stride != 1 || width % PANEL_WIDTH) {
            values = packed(&memory, head.value, plan->keys, width);
        }
        Real *weights = take_matrix(&memory, QUERIES, head.stride),
             *mixed = take_matrix(&memory, QUERIES, width);
        for (int64_t first = task % parts * QUERIES; first < plan->queries;
             first += parts * QUERIES) {
            Range queries = {first, smaller(first + QUERIES, plan->queries)};
            compute_weights(&head, weights, keys, queries);
            // Values that are read in place stay in the cache while a few keys' panels go by.
            int64_t seen = keys_seen(plan, queries.end);
            int64_t step = values.data == head.value.data ? KEYS_AT_ONCE : seen;
            for (int64_t key = 0; key < seen; key += step) {
                Panels some = values;
                some.data += key * values.row_stride;
                multiply_panels(mixed, whole_panels(width), (Matrix){weights + key, head.stride, 1},
                                some, length(queries), width, smaller(step, seen - key), key > 0);
            }
            unpack(submatrix(result, first, 0), mixed, length(queries), width);
        }
    }
    return DONE;
}

static int64_t grain_of(const AttentionPlan *plan) {
    return grain_for(larger(plan->queries, LANES) * plan->keys * plan->width / LANES);
}

// Data: result, query, key, value, mask.
static Status forward(const void *untyped, char *const *data) {
    const AttentionPlan *plan = untyped;
    return parallel_for(plan->outer * plan->inner * plan->parts, grain_of(plan), forward_heads,
                        &(Call){plan, data});
}

// Turns the gradient of a query's weights into that of its dot products.
static void through_softmax(Real *restrict grad_scores, const Real *weights, int64_t keys,
                            Real scale) {
    Real mean = dot(grad_scores, weights, keys);
    for (int64_t i = 0; i < keys; i++)
        grad_scores[i] = weights[i] * (grad_scores[i] - mean) * scale;
    if (isfinite(mean)) return;
    for (int64_t i = 0; i < keys; i++)
        grad_scores[i] = weights[i] == 0 ? 0 : grad_scores[i];  // Hidden keys.
}

static Status backward_heads(const void *context, Range heads) {
    const Call *call = context;
    const AttentionPlan *plan = call->plan;
    int64_t width = plan->width, value_width = plan->value_width;
    for (int64_t index = heads.begin; index < heads.end; index++) {
        Real *memory = working_memory(plan);
        if (!memory) return OUT_OF_MEMORY;
        Head head = head_of(plan, call->data + 4, index);
        Matrix grad = matrix_of(plan, &plan->result, call->data[3], index), results[3];
        for (int i = 0; i < 3; i++)
            results[i] = matrix_of(plan, &plan->gradients[i], call->data[i], index);

        Panels keys_across = packed(&memory, transposed(head.key), width, plan->keys);
        Panels values_across = packed(&memory, transposed(head.value), value_width, plan->keys);
        Panels keys = packed(&memory, head.key, plan->keys, width);
        Real *weights = take_matrix(&memory, QUERIES, head.stride),
             *grad_scores = take_matrix(&memory, QUERIES, head.stride);
        Real *grad_queries = take_matrix(&memory, QUERIES, width),
             *grad_keys = take_matrix(&memory, plan->keys, width);
        Real *grad_values = take_matrix(&memory, plan->keys, value_width);
        memset(grad_keys, 0, (memory - grad_keys) * sizeof(Real));

        for (int64_t first = 0; first < plan->queries; first += QUERIES) {
            Range queries = {first, smaller(first + QUERIES, plan->queries)};
            int64_t count = length(queries), seen = keys_seen(plan, queries.end);
            Real *spare = memory;
            Matrix by_weight = {weights, head.stride, 1}, by_slope = {grad_scores, head.stride, 1};
            compute_weights(&head, weights, keys_across, queries);
            multiply_panels(grad_scores, head.stride, submatrix(grad, first, 0), values_across,
                            count, seen, value_width, false);
            for (int64_t i = 0; i < count; i++) {
                through_softmax(grad_scores + i * head.stride, weights + i * head.stride, seen,
                                plan->scale);
            }
            multiply_panels(grad_queries, whole_panels(width), by_slope, keys, count, width, seen,
                            false);
            unpack(submatrix(results[0], first, 0), grad_queries, count, width);
            multiply_panels(grad_keys, whole_panels(width), transposed(by_slope),
                            packed(&spare, submatrix(head.query, first, 0), count, width), seen,
                            width, count, true);
            multiply_panels(grad_values, whole_panels(value_width), transposed(by_weight),
                            packed(&spare, submatrix(grad, first, 0), count, value_width), seen,
                            value_width, count, true);
        }
        unpack(results[1], grad_keys, plan->keys, width);
        unpack(results[2], grad_values, plan->keys, value_width);
    }
    return DONE;
}

// Data: the gradients of the query, the key and the value; that of the result; then as above.
static Status backward(const void *untyped, char *const *data) {
    const AttentionPlan *plan = untyped;
    return parallel_for(plan->outer * plan->inner, grain_of(plan), backward_heads,
                        &(Call){plan, data});
}

// For an array that broadcasts to four dims.
static HeadStrides strides_of(const Array *array) {
    int64_t strides[4];
    for (int dim = 0; dim < 4; dim++)
        strides[dim] = broadcast_stride(array, dim, 4) / array->itemsize;
    return (HeadStrides){strides[0], strides[1], strides[2], strides[3]};
}

// The tensors start with `gradients` gradients, followed by the result or its gradient. Attributes:
// scale, is_causal.
static Status run_attention(const Arguments *arguments, int gradients, Kernel kernel) {
    Staging staging;
    start_staging(&staging, arguments);
    const Array *staged[MAX_STAGED];
    for (int i = 0; i < gradients + 4; i++) {
        staged[i] = stage_real(&staging, tensor(arguments, i),
                               i < larger(gradients, 1) ? WRITTEN : READ, NULL);
    }
    const Array *mask = tensor(arguments, gradients + 4);
    mask = mask && mask->dtype == BOOL ? stage(&staging, mask, READ, BOOL, NULL)
                                       : stage_real(&staging, mask, READ, NULL);
    const Array *result = staged[gradients], *query = staged[gradients + 1],
                *key = staged[gradients + 2], *value = staged[gradients + 3];
    int ndim = result->ndim;
    if (ndim > 4) return DECLINED;

    AttentionPlan plan = {
        .outer = ndim > 3 ? result->shape[ndim - 4] : 1,
        .inner = ndim > 2 ? result->shape[ndim - 3] : 1,
        .queries = query->shape[query->ndim - 2],
        .keys = key->shape[key->ndim - 2],
        .width = query->shape[query->ndim - 1],
        .value_width = value->shape[value->ndim - 1],
        .scale = arguments->attributes[0].real,
        .causal = arguments->attributes[1].integer,
        .result = strides_of(result),
        .query = strides_of(query),
        .key = strides_of(key),
        .value = strides_of(value),
    };
    if (mask) plan.mask = strides_of(mask), plan.mask_itemsize = mask->itemsize;
    for (int i = 0; i < gradients; i++) plan.gradients[i] = strides_of(staged[i]);
    plan.parts = parts_per_head(&plan);
    return run_staged(&staging, kernel, &plan);
}

static Status attention(const Arguments *arguments) { return run_attention(arguments, 0, forward); }
EXPORT_SLICED(attention, "xbbbb", dims_before(tensor(arguments, 0)->ndim - 2))

static Status attention_backward(const Arguments *arguments) {
    return run_attention(arguments, 3, backward);
}
EXPORT_SLICED(attention_backward, "xxxxbbbb", dims_before(tensor(arguments, 0)->ndim - 2))
