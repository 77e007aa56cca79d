// Attention and its gradients, without the matrix of weights ever being stored. attention.py
// defines ELEMENT, the PASS, and the WIDTH of the results that a block sums.
//
// A block owns 64 queries, or in the last pass 64 keys, and meets the others 32 at a time. Their
// scores lie in registers, as the tensor cores leave them: four lanes share two rows. The softmax
// is online: sums are rescaled whenever a larger score turns up. The weights are never rounded to
// 16 bits, so only the products of two operands use tensor cores.
//
// The gradients take three passes, none with atomics: one for each query's statistics, one for the
// queries' gradient, and one for those of the keys and values.
#include "common/functions.cuh"
#include "linalg/tensor_cores.cuh"

using T = ELEMENT;
using W = Wide<T>;

enum Pass { FORWARD, STATISTICS, OF_QUERIES, OF_KEYS };
enum Role { QUERY, KEY, VALUE, GRAD, MASK, RESULT, SECOND_RESULT, ROLES };
enum MaskType { NO_MASK, BOOL_MASK, FLOAT32_MASK, ELEMENT_MASK };

constexpr int THREADS = 128, OWN = 64, OTHERS = 32, BATCH_DIMS = 4;
constexpr int DEPTH = 256 / sizeof(W);  // the features that are multiplied at a time
constexpr int RUN = 16 / sizeof(W);
constexpr bool TENSOR_CORES = has_tensor_cores<T>, OWNS_KEYS = PASS == OF_KEYS;

// What turns a query's scores into weights, and the weighted mean of the weights' gradients.
struct Statistics {
    W shift, factor, mean;
};

struct Arguments {
    void *results[OWNS_KEYS ? 2 : 1];
    const T *operands[MASK];
    const void *mask;
    const Statistics *statistics;
    float64 scale;
    int64 is_causal, mask_type, queries, keys, features, value_features;
    int64 batch[BATCH_DIMS];  // innermost first
    struct {
        int64 batch[BATCH_DIMS], row, column;
    } strides[ROLES];
};

struct alignas(16) Run {
    W items[RUN];
};

// Rows are padded by 16 bytes, which spreads them over the banks.
template <class Element, int ROWS, int COLUMNS>
struct alignas(16) Tile {
    static constexpr int PITCH = COLUMNS + 16 / sizeof(Element);
    Element at[ROWS][PITCH];

    Run run(int row, int column) const { return *reinterpret_cast<const Run *>(&at[row][column]); }
};

template <class Element>
struct Factors {
    Tile<Element, OWN, DEPTH> own;
    Tile<Element, OTHERS, DEPTH> others;
};

struct Shared {
    int64 starts[ROLES];  // of this block's matrices
    union {
        Factors<W> wide;
        Factors<T> narrow;
        struct {
            Tile<W, OWN, OTHERS> weights;
            Tile<W, OTHERS, WIDTH> rows;
        } mixing;
    };
};

using Scores = W[OTHERS / 8][4];
using Sums = W[2][WIDTH / 4];

W row_total(W x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

W row_maximum(W x) {
    x = fmax(x, __shfl_xor_sync(~0u, x, 1));
    return fmax(x, __shfl_xor_sync(~0u, x, 2));
}

struct Block {
    const Arguments &arguments;
    Shared &shared;
    // The first row and the first result column that this block owns.
    int64 top, left = int64(blockIdx.y) * WIDTH;
    int warp_top = threadIdx.x / 32 * 16, row = warp_top + threadIdx.x % 32 / 4;
    int quarter = threadIdx.x % 4;

    // Where `scores[j][i]` lies, and `sums[half][i]`.
    int own(int i) const { return row + i / 2 * 8; }
    int other(int j, int i) const { return j * 8 + quarter * 2 + i % 2; }
    int column(int i) const { return (i / RUN * 4 + quarter) * RUN + i % RUN; }

    int64 length(Role role) const {
        return role == QUERY || role == GRAD ? arguments.queries : arguments.keys;
    }
    int64 width(Role role) const {
        return role == QUERY || role == KEY ? arguments.features : arguments.value_features;
    }
    int64 offset(Role role, int64 row, int64 column) const {
        auto &strides = arguments.strides[role];
        return shared.starts[role] + row * strides.row + column * strides.column;
    }

    // Copies a piece of an operand, with zeros beyond its ends. A copy in the wide type is also
    // scaled.
    template <class Element, int ROWS, int COLUMNS>
    void bring(Tile<Element, ROWS, COLUMNS> &tile, Role role, int64 top, int64 left,
               W scale) const {
        constexpr int STEP = THREADS / COLUMNS;
        int first = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
        int rows = left + column < width(role) ? min(length(role) - top, int64(ROWS)) : 0;
        const T *from = arguments.operands[role] + offset(role, top + first, left + column);
#pragma unroll 8
        for (int i = 0; i < ROWS / STEP; i++, from += STEP * arguments.strides[role].row) {
            int row = first + i * STEP;
            T element = {};
            if (row < rows) element = *from;
            if constexpr (is_same<Element, W>) {
                tile.at[row][column] = load(&element) * scale;
            } else {
                tile.at[row][column] = element;
            }
        }
    }

    // Computes the dot products of two operands' rows. One has a row per query, the other per key.
    void multiply(Role by_query, Role by_key, int64 first, W scale, Scores &products) const {
        for (auto &four : products) four[0] = four[1] = four[2] = four[3] = 0;
        auto bring_both = [&](auto &factors, int64 feature) {
            __syncthreads();
            bring(factors.own, OWNS_KEYS ? by_key : by_query, top, feature, OWNS_KEYS ? 1 : scale);
            bring(factors.others, OWNS_KEYS ? by_query : by_key, first, feature,
                  OWNS_KEYS ? scale : 1);
            __syncthreads();
        };
#pragma unroll 1
        for (int64 feature = 0; feature < width(by_key); feature += DEPTH) {
            int depth = min(width(by_key) - feature, int64(DEPTH));
            if constexpr (TENSOR_CORES) {
                bring_both(shared.narrow, feature);
                add_narrow(shared.narrow, depth, products);
            } else {
                bring_both(shared.wide, feature);
                add_wide(shared.wide, depth, products);
            }
        }
        if (TENSOR_CORES) {
            for (auto &four : products) {
                for (W &product : four) product *= scale;
            }
        }
    }

    void add_narrow(const Factors<T> &factors, int depth, Scores &products) const {
#pragma unroll 1
        for (int step = 0; step < depth; step += 16) {
            Fragment<4> a;
            a.read(&factors.own.at[warp_top][step], factors.own.PITCH);
#pragma unroll
            for (int j = 0; j < OTHERS / 8; j++) {
                Fragment<2> b;
                b.read(&factors.others.at[j * 8][step], factors.others.PITCH);
                multiply_add<T>(a, b, products[j]);
            }
        }
    }

    void add_wide(const Factors<W> &factors, int depth, Scores &products) const {
#pragma unroll 1
        for (int step = 0; step < depth; step += RUN) {
            Run a[] = {factors.own.run(row, step), factors.own.run(row + 8, step)};
#pragma unroll
            for (int j = 0; j < OTHERS / 8; j++) {
                Run b[] = {factors.others.run(other(j, 0), step),
                           factors.others.run(other(j, 1), step)};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    for (int k = 0; k < RUN; k++)
                        products[j][i] += a[i / 2].items[k] * b[i % 2].items[k];
                }
            }
        }
    }

    W masked(W score, int64 query, int64 key) const {
        if (query >= arguments.queries || key >= arguments.keys) return lowest<W>();
        if (arguments.is_causal && key > query) return lowest<W>();
        if (arguments.mask_type == NO_MASK) return score;
        int64 at = offset(MASK, query, key);
        if (arguments.mask_type == BOOL_MASK) {
            return load(static_cast<const bool *>(arguments.mask) + at) ? score : lowest<W>();
        }
        if (arguments.mask_type == FLOAT32_MASK) {
            return score + static_cast<const float32 *>(arguments.mask)[at];
        }
        return score + load(static_cast<const T *>(arguments.mask) + at);
    }

    // Calls `visit(j, i, query, key)` for each of this thread's scores.
    template <class Visit>
    void for_each(int64 first, Visit visit) const {
#pragma unroll
        for (int n = 0; n < OTHERS / 2; n++) {
            int64 mine = top + own(n % 4), theirs = first + other(n / 4, n % 4);
            visit(n / 4, n % 4, OWNS_KEYS ? theirs : mine, OWNS_KEYS ? mine : theirs);
        }
    }

    void score(int64 first, Scores &scores) const {
        multiply(QUERY, KEY, first, arguments.scale, scores);
        for_each(first, [&](int j, int i, int64 query, int64 key) {
            scores[j][i] = masked(scores[j][i], query, key);
        });
    }

    // sums += weights @ the operand's rows from `first` on.
    void mix(const Scores &weights, Role role, int64 first, Sums &sums) const {
        if (left >= width(role)) return;
        auto &mixing = shared.mixing;
        __syncthreads();
        for_each(first, [&](int j, int i, int64, int64) {
            mixing.weights.at[own(i)][other(j, i)] = weights[j][i];
        });
        bring(mixing.rows, role, first, left, 1);
        __syncthreads();
        int count = min(length(role) - first, int64(OTHERS));
#pragma unroll 2
        for (int k = 0; k < count; k++) {
            W upper = mixing.weights.at[row][k], lower = mixing.weights.at[row + 8][k];
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i += RUN) {
                Run run = mixing.rows.run(k, column(i));
                for (int n = 0; n < RUN; n++) {
                    sums[0][i + n] += upper * run.items[n], sums[1][i + n] += lower * run.items[n];
                }
            }
        }
    }

    // The result has the width of the operand `like`.
    void write(Role role, Role like, const Sums &sums) const {
        int64 rows = OWNS_KEYS ? arguments.keys : arguments.queries;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int64 at = top + row + half * 8;
            T *to = static_cast<T *>(arguments.results[role - RESULT]) + offset(role, at, left);
            int columns = at < rows ? min(width(like) - left, int64(WIDTH)) : 0;
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) {
                if (column(i) < columns)
                    store(to + column(i) * arguments.strides[role].column, sums[half][i]);
            }
        }
    }

    // The range of keys that the block's queries can see, or of queries that can see its keys.
    int64 begin() const { return OWNS_KEYS && arguments.is_causal ? top : 0; }
    int64 end() const {
        if (OWNS_KEYS) return arguments.queries;
        return arguments.is_causal ? min(top + OWN, arguments.keys) : arguments.keys;
    }

    void softmax(int64 batch) const {
        W largest[] = {lowest<W>(), lowest<W>()}, shifts[2] = {}, totals[2] = {}, means[2] = {};
        Sums sums = {};
#pragma unroll 1
        for (int64 first = 0; first < end(); first += OTHERS) {
            Scores weights, of_weights;
            score(first, weights);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                W most = largest[half];
                for (auto &four : weights)
                    most = fmax(most, fmax(four[2 * half], four[2 * half + 1]));
                most = row_maximum(most);
                shifts[half] = most == lowest<W>() ? 0 : most;
                W decay = exp(largest[half] - shifts[half]);
                largest[half] = most, totals[half] *= decay, means[half] *= decay;
                for (W &sum : sums[half]) sum *= decay;
            }
            if (PASS == STATISTICS) multiply(GRAD, VALUE, first, 1, of_weights);
            for_each(first, [&](int j, int i, int64, int64 key) {
                W weight = weights[j][i] = exp(weights[j][i] - shifts[i / 2]);
                totals[i / 2] += weight;
                if (PASS == STATISTICS && key < arguments.keys)
                    means[i / 2] += weight * of_weights[j][i];
            });
            if (PASS == FORWARD) mix(weights, VALUE, first, sums);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            W total = row_total(totals[half]), factor = total == 0 ? 0 : 1 / total;
            for (W &sum : sums[half]) sum *= factor;
            if (PASS != STATISTICS) continue;
            Statistics found = {shifts[half], factor, row_total(means[half]) * factor};
            int64 query = top + row + half * 8;
            if (query < arguments.queries && quarter == 0) {
                static_cast<Statistics *>(arguments.results[0])[batch * arguments.queries + query] =
                    found;
            }
        }
        if (PASS == FORWARD) write(RESULT, VALUE, sums);
    }

    void gradients(int64 batch) const {
        const Statistics *statistics = arguments.statistics + batch * arguments.queries;
        Sums of_own = {}, of_values = {};
#pragma unroll 1
        for (int64 first = begin(); first < end(); first += OTHERS) {
            Scores weights, of_scores;
            score(first, weights);
            multiply(GRAD, VALUE, first, 1, of_scores);
            for_each(first, [&](int j, int i, int64 query, int64) {
                Statistics its = statistics[min(query, arguments.queries - 1)];
                W &weight = weights[j][i];
                bool is_hidden = weight == lowest<W>();
                weight = is_hidden ? 0 : exp(weight - its.shift) * its.factor;
                W slope = weight * (of_scores[j][i] - its.mean) * W(arguments.scale);
                of_scores[j][i] = is_hidden ? 0 : slope;
            });
            mix(of_scores, OWNS_KEYS ? QUERY : KEY, first, of_own);
            if (OWNS_KEYS) mix(weights, GRAD, first, of_values);
        }
        write(RESULT, KEY, of_own);
        if (OWNS_KEYS) write(SECOND_RESULT, VALUE, of_values);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ Shared shared;
    uint32 tiles = ((OWNS_KEYS ? arguments.keys : arguments.queries) + OWN - 1) / OWN;
    uint32 batch = blockIdx.x / tiles;
    if (threadIdx.x < ROLES) {
        int64 start = 0;
        uint32 rest = batch;
        for (int dim = 0; dim < BATCH_DIMS; dim++) {
            uint32 size = arguments.batch[dim];
            start += rest % size * arguments.strides[threadIdx.x].batch[dim];
            rest /= size;
        }
        shared.starts[threadIdx.x] = start;
    }
    __syncthreads();
    Block block{arguments, shared, int64(blockIdx.x % tiles) * OWN};
    if (PASS == FORWARD || PASS == STATISTICS) {
        block.softmax(batch);
    } else {
        block.gradients(batch);
    }
}
