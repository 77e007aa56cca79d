// Attention and its gradients, without the matrix of weights ever being stored. attention.py
// defines these:
//
//   ELEMENT, PASS
//   WARPS, OTHERS     a block owns 16 queries for each warp, or in the last pass 16 keys, and meets
//                     the others OTHERS at a time. The next ones arrive while it does
//   WIDTH             the features, rounded up
//   SUM_WIDTH         the columns of a result that one block sums. blockIdx.z says which
//   HAS_DROPOUT
//   HAS_PARTS         whether the keys are dealt to gridDim.y blocks, because the queries are few
//
// The softmax is online: sums are rescaled whenever a larger score turns up. The gradients take two
// passes, neither with atomics: one for the queries, and one for the keys and values.
#include "common/arrivals.cuh"
#include "nn/attention_tiles.cuh"
#include "random/philox.cuh"

enum Pass { FORWARD, OF_QUERIES, OF_KEYS };
enum Role { RESULT, SECOND_RESULT, QUERY, KEY, VALUE, GRAD, MASK, ROLES };
enum MaskType { NO_MASK, BOOL_MASK, FLOAT32_MASK, ELEMENT_MASK };

constexpr bool OWNS_KEYS = PASS == OF_KEYS;

// What turns a query's scores into weights, and the weighted mean of the weights' gradients.
struct Statistics {
    W shift, factor, mean;
};

struct Arguments {
    T *arrays[ROLES];  // SECOND_RESULT is the logsumexp, the statistics or the values' gradient
    void *given;       // the second result of the pass before, or room for the parts
    uint32 *arrivals;
    uint64 seed, numbers;  // The seed is a pointer unless it has a bit in `numbers`.
    float64 scale, dropout_p;
    int32 is_causal, mask_type, has_packs, heads, group, queries, keys, features, value_features;
    int32 keys_per_part;
    struct {
        int64 batch, head, row, column;
    } strides[ROLES];
};

constexpr int SEED_POSITION = ROLES + 2;

struct Shared {
    Tile<OWN> own[PASS == FORWARD ? 1 : 2];  // queries and gradients, or keys and values
    Tile<OTHERS> others[2][2];               // the other two, for this step and the next
    Statistics statistics[2][OTHERS];
    Weights passage;  // last, since it has no room unless it is used
};

// A 16-bit result does not need the last digits of float32's exp.
inline W exponential(W x) { return sizeof(T) == 2 ? __expf(x) : exp(x); }

// An online softmax for a thread's two lines, and the weighted sums so far.
struct Softmax {
    W largest[2] = {lowest<W>(), lowest<W>()}, totals[2] = {};
    Sums sums = {};

    // Takes account of a score that may be the largest so far, and returns the new shift.
    W rescale(int half, W most) {
        most = fmax(most, largest[half]);
        W shift = most == lowest<W>() ? 0 : most, decay = exponential(largest[half] - shift);
        largest[half] = most, totals[half] *= decay;
        for (auto &four : sums) four[2 * half] *= decay, four[2 * half + 1] *= decay;
        return shift;
    }
};

struct Block {
    const Arguments &arguments;
    Shared &shared;
    int batch, own_head, top, left = blockIdx.z * SUM_WIDTH;
    bool in_packs;

    static bool is_by_key(Role role) {
        return role == KEY || role == VALUE || (OWNS_KEYS && role <= SECOND_RESULT);
    }
    int length(Role role) const { return is_by_key(role) ? arguments.keys : arguments.queries; }
    int width(Role role) const {
        bool is_value = role == VALUE || role == GRAD || role == SECOND_RESULT;
        return is_value || (role == RESULT && PASS == FORWARD) ? arguments.value_features
                                                               : arguments.features;
    }
    int64 start(Role role, int head) const {
        return batch * arguments.strides[role].batch + head * arguments.strides[role].head;
    }
    int64 query_number(int head, int query) const {
        return (int64(batch) * arguments.heads + head) * arguments.queries + query;
    }

    // Starts to copy lines of an operand, with zeros beyond its ends.
    template <int LINES>
    void bring(Tile<LINES> &tile, Role role, int head, int first) const {
        auto &strides = arguments.strides[role];
        const T *from = arguments.arrays[role] + start(role, head) + first * strides.row;
        int lines = length(role) - first, columns = width(role);
        if (in_packs) {
#pragma unroll(TENSOR_CORES ? 4 : 1)
            for (int n = 0; n < LINES * WIDTH / PACK; n += THREADS) {
                uint32 pack = n + threadIdx.x;
                int line = pack / (WIDTH / PACK), column = pack % (WIDTH / PACK) * PACK;
                bool exists = line < lines && column < columns;
                if (LINES * WIDTH / PACK % THREADS == 0 || line < LINES) {
                    start_copy(&tile.at[line][column],
                               from + (exists ? line * strides.row + column : 0), exists);
                }
            }
            return;
        }
#pragma unroll 1
        for (uint32 n = threadIdx.x; n < LINES * WIDTH; n += THREADS) {
            int line = n / WIDTH, column = n % WIDTH;
            bool exists = line < lines && column < columns;
            tile.at[line][column] =
                exists ? from[line * strides.row + column * strides.column] : T{};
        }
    }

    // Calls `work(step)` for each step, once what `fetch(step)` asked for has arrived.
    template <class Fetch, class Work>
    void sweep(int steps, Fetch fetch, Work work) const {
#pragma unroll 1
        for (int step = -1; step < steps; step++) {
            if (step + 1 < steps) fetch(step + 1);
            if (step >= 0) work(step);
            commit_copies();
            await_copies();
        }
    }

    // Calls `work(first key, keys, values)` for those keys from `begin` to `end` that are visible.
    template <class Work>
    void sweep_keys(int begin, int end, Work work) const {
        end = min(end, arguments.is_causal ? min(top + OWN, arguments.keys) : arguments.keys);
        auto fetch = [&](int step) {
            int head = own_head / arguments.group;
            bring(shared.others[step % 2][0], KEY, head, begin + step * OTHERS);
            bring(shared.others[step % 2][1], VALUE, head, begin + step * OTHERS);
        };
        sweep(max(end - begin + OTHERS - 1, 0) / OTHERS, fetch, [&](int step) {
            work(begin + step * OTHERS, shared.others[step % 2][0], shared.others[step % 2][1]);
        });
    }

    // Computes the scores of the other lines from `first` on. Those that are hidden are -inf.
    void score(int head, int first, const Tile<OTHERS> &others, Scores &scores) const {
        multiply(shared.own[0], others, scores);
        auto query = [&](int j, int i) {
            return OWNS_KEYS ? first + other_line(j, i) : top + own_line(i);
        };
        auto key = [&](int j, int i) {
            return OWNS_KEYS ? top + own_line(i) : first + other_line(j, i);
        };
        for_each(scores, [&](int j, int i) { scores[j][i] *= W(arguments.scale); });
        if (arguments.mask_type != NO_MASK) {
            for_each(scores, [&](int j, int i) {
                int row = min(query(j, i), arguments.queries - 1);
                int column = min(key(j, i), arguments.keys - 1);
                scores[j][i] = masked(scores[j][i], head, row, column);
            });
        }
        int first_query = OWNS_KEYS ? first : top,
            last_key = (OWNS_KEYS ? top + OWN : first + OTHERS) - 1;
        if (first + OTHERS > length(OWNS_KEYS ? QUERY : KEY) ||
            (arguments.is_causal && last_key > first_query)) {
            for_each(scores, [&](int j, int i) {
                bool exists = first + other_line(j, i) < length(OWNS_KEYS ? QUERY : KEY);
                if (!exists || (arguments.is_causal && key(j, i) > query(j, i)))
                    scores[j][i] = lowest<W>();
            });
        }
    }

    W masked(W score, int head, int query, int key) const {
        auto &strides = arguments.strides[MASK];
        int64 at = start(MASK, head) + query * strides.row + key * strides.column;
        const T *mask = arguments.arrays[MASK];
        if (arguments.mask_type == BOOL_MASK) {
            return load(reinterpret_cast<const bool *>(mask) + at) ? score : lowest<W>();
        }
        if (is_same<T, float32> || arguments.mask_type == ELEMENT_MASK)
            return score + load(mask + at);
        return score + reinterpret_cast<const float32 *>(mask)[at];
    }

    // Bit 4j + i says whether dropout keeps `scores[j][i]`. One counter serves two queries and two
    // keys that lie 8 apart, all of which one thread has in every pass.
    uint32 kept(int head, int first) const {
        if (!HAS_DROPOUT) return ~0u;
        uint64 seed = arguments.seed;
        if (!(arguments.numbers >> SEED_POSITION & 1)) seed = *reinterpret_cast<uint64 *>(seed);
        auto pair_of = [](uint32 line) { return line / 16 * 8 + line % 8; };
        int64 down = (arguments.queries + 15) / 16 * 8, across = (arguments.keys + 15) / 16 * 8;
        uint32 bits = 0, least = least_kept(arguments.dropout_p), own = pair_of(top + own_line(0));
#pragma unroll 2
        for (int n = 0; n < OTHERS / 8; n++) {
            uint32 other = pair_of(first + other_line(n & ~1, n & 1));
            int64 row = (int64(batch) * arguments.heads + head) * down + (OWNS_KEYS ? other : own);
            Words words = Words::philox(row * across + (OWNS_KEYS ? own : other), seed);
#pragma unroll
            for (int word = 0; word < 4; word++) {
                int mine = OWNS_KEYS ? word % 2 : word / 2,
                    theirs = OWNS_KEYS ? word / 2 : word % 2;
                bits |= uint32(words.each[word] >= least)
                        << (4 * ((n & ~1) + theirs) + 2 * mine + (n & 1));
            }
        }
        return bits;
    }

    void drop(uint32 kept, Scores &x) const {
        if (!HAS_DROPOUT) return;
        W scale = 1 / (1 - arguments.dropout_p);
        for_each(x, [&](int j, int i) { x[j][i] *= kept >> (4 * j + i) & 1 ? scale : 0; });
    }

    void write(Role role, const Sums &sums) const {
        auto &strides = arguments.strides[role];
        for_each(sums, [&](int j, int i) {
            int line = top + own_line(i), column = left + sum_column(j, i);
            if (i % 2 || line >= length(role) || column >= width(role)) return;
            T *to = arguments.arrays[role] + start(role, own_head) + line * strides.row;
            Pack<T, 2> two;
            store(two.lanes, sums[j][i]), store(two.lanes + 1, sums[j][i + 1]);
            if (in_packs) {
                *reinterpret_cast<Pack<T, 2> *>(to + column) = two;
            } else {
                to[column * strides.column] = two.lanes[0];
                if (column + 1 < width(role)) to[(column + 1) * strides.column] = two.lanes[1];
            }
        });
    }

    // Leaves this block's softmax. The last block to do so merges them all, and returns true.
    bool merge_parts(Softmax &own) const {
        constexpr int WORDS = sizeof(Softmax) / sizeof(W);
        int number = blockIdx.z * gridDim.x + blockIdx.x;
        auto place = [&](int part)->volatile W * {
            return static_cast<W *>(arguments.given) +
                   int64(number * gridDim.y + part) * WORDS * THREADS + threadIdx.x;
        };
        volatile W *to = place(blockIdx.y);
        for (int half = 0; half < 2; half++)
            to[half * THREADS] = own.largest[half], to[(2 + half) * THREADS] = own.totals[half];
        for_each(own.sums, [&](int j, int i) { to[(4 + 4 * j + i) * THREADS] = own.sums[j][i]; });
        if (!is_last_to_arrive(arguments.arrivals + number)) return false;
        own = {};
#pragma unroll 1
        for (int part = 0; part < gridDim.y; part++) {
            volatile W *from = place(part);
            W factors[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                W largest = from[half * THREADS];
                factors[half] = exponential(largest - own.rescale(half, largest));
                own.totals[half] += from[(2 + half) * THREADS] * factors[half];
            }
            for_each(own.sums, [&](int j, int i) {
                own.sums[j][i] += from[(4 + 4 * j + i) * THREADS] * factors[i / 2];
            });
        }
        return true;
    }

    void forward() const {
        Softmax softmax;
        int begin = blockIdx.y * arguments.keys_per_part;
        bring(shared.own[0], QUERY, own_head, top);
        sweep_keys(
            begin, begin + arguments.keys_per_part, [&](int first, auto &keys, auto &values) {
                Scores weights;
                score(own_head, first, keys, weights);
                W most[] = {lowest<W>(), lowest<W>()};
                for_each(weights,
                         [&](int j, int i) { most[i / 2] = fmax(most[i / 2], weights[j][i]); });
                W shifts[] = {softmax.rescale(0, line_maximum(most[0])),
                              softmax.rescale(1, line_maximum(most[1]))};
                for_each(weights, [&](int j, int i) {
                    softmax.totals[i / 2] += weights[j][i] =
                        exponential(weights[j][i] - shifts[i / 2]);
                });
                drop(kept(own_head, first), weights);
                mix(weights, values, left, shared.passage, softmax.sums);
            });
        if (HAS_PARTS && !merge_parts(softmax)) return;
        W factors[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            W total = line_total(softmax.totals[half]);
            factors[half] = total == 0 ? 0 : 1 / total;
            if (int query = top + own_line(2 * half); writes_for(query)) {
                reinterpret_cast<W *>(
                    arguments.arrays[SECOND_RESULT])[query_number(own_head, query)] =
                    softmax.largest[half] + log(total);
            }
        }
        for_each(softmax.sums, [&](int j, int i) { softmax.sums[j][i] *= factors[i / 2]; });
        write(RESULT, softmax.sums);
    }

    bool writes_for(int query) const {
        return query < arguments.queries && threadIdx.x % 4 == 0 && left == 0;
    }

    // Turns a score into a weight, and that weight's gradient into the score's.
    void differentiate(Statistics its, W &score, W &slope) const {
        bool is_hidden = score == lowest<W>();
        score = is_hidden ? 0 : exponential(score - its.shift) * its.factor;
        slope = is_hidden ? 0 : score * (slope - its.mean) * W(arguments.scale);
    }

    // A first sweep finds the statistics. The mean also equals the dot product of the result and
    // its gradient, but the result has been rounded.
    void of_queries() const {
        Statistics its[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int query = min(top + own_line(2 * half), arguments.queries - 1);
            W shift = static_cast<const W *>(arguments.given)[query_number(own_head, query)];
            its[half] = {shift == lowest<W>() ? 0 : shift, 0, 0};
        }
        bring(shared.own[0], QUERY, own_head, top);
        bring(shared.own[PASS != FORWARD], GRAD, own_head, top);
        Sums sums = {};
#pragma unroll 1
        for (int round = 0; round < 2; round++) {
            sweep_keys(0, arguments.keys, [&](int first, auto &keys, auto &values) {
                Scores weights, slopes;
                score(own_head, first, keys, weights);
                multiply(shared.own[PASS != FORWARD], values, slopes);
                drop(kept(own_head, first), slopes);
                if (round == 0) {
                    for_each(weights, [&](int j, int i) {
                        W weight = exponential(weights[j][i] - its[i / 2].shift);
                        its[i / 2].factor += weight;
                        if (first + other_line(j, i) < arguments.keys)
                            its[i / 2].mean += weight * slopes[j][i];
                    });
                } else {
                    for_each(weights, [&](int j, int i) {
                        differentiate(its[i / 2], weights[j][i], slopes[j][i]);
                    });
                    mix(slopes, keys, left, shared.passage, sums);
                }
            });
            if (round == 1) break;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                W total = line_total(its[half].factor);
                its[half].factor = total == 0 ? 0 : 1 / total;
                its[half].mean = line_total(its[half].mean) * its[half].factor;
                if (int query = top + own_line(2 * half); writes_for(query)) {
                    reinterpret_cast<Statistics *>(
                        arguments.arrays[SECOND_RESULT])[query_number(own_head, query)] = its[half];
                }
            }
        }
        write(RESULT, sums);
    }

    // The block meets the queries of every head that shares its keys.
    void of_keys() const {
        int begin = arguments.is_causal ? top : 0;
        int steps = max(arguments.queries - begin + OTHERS - 1, 0) / OTHERS;
        auto head_at = [&](int step) { return own_head * arguments.group + step / steps; };
        auto first_at = [&](int step) { return begin + step % steps * OTHERS; };
        auto fetch = [&](int step) {
            int head = head_at(step), first = first_at(step);
            bring(shared.others[step % 2][0], QUERY, head, first);
            bring(shared.others[step % 2][1], GRAD, head, first);
            for (int line = threadIdx.x; line < OTHERS; line += THREADS) {
                int64 number = query_number(head, min(first + line, arguments.queries - 1));
                shared.statistics[step % 2][line] =
                    static_cast<const Statistics *>(arguments.given)[number];
            }
        };
        bring(shared.own[0], KEY, own_head, top);
        bring(shared.own[PASS != FORWARD], VALUE, own_head, top);
        Sums of_keys = {}, of_values = {};
        sweep(steps * arguments.group, fetch, [&](int step) {
            auto &queries = shared.others[step % 2][0], &grads = shared.others[step % 2][1];
            Scores weights, slopes;
            score(head_at(step), first_at(step), queries, weights);
            multiply(shared.own[PASS != FORWARD], grads, slopes);
            uint32 bits = kept(head_at(step), first_at(step));
            drop(bits, slopes);
            for_each(weights, [&](int j, int i) {
                differentiate(shared.statistics[step % 2][other_line(j, i)], weights[j][i],
                              slopes[j][i]);
            });
            drop(bits, weights);
            mix(slopes, queries, left, shared.passage, of_keys);
            mix(weights, grads, left, shared.passage, of_values);
        });
        write(RESULT, of_keys);
        write(SECOND_RESULT, of_values);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    extern __shared__ __align__(16) char memory[];
    uint32 tiles = ((OWNS_KEYS ? arguments.keys : arguments.queries) + OWN - 1) / OWN;
    uint32 heads = OWNS_KEYS ? arguments.heads / arguments.group : arguments.heads;
    // Under a causal mask the last queries have the most to do, so they start first.
    uint32 tile = OWNS_KEYS ? blockIdx.x % tiles : tiles - 1 - blockIdx.x % tiles;
    Block block{arguments, *reinterpret_cast<Shared *>(memory), int(blockIdx.x / tiles / heads),
                int(blockIdx.x / tiles % heads), int(tile * OWN)};
    uint64 addresses = 0;
    for (int role = 0; role < MASK; role++) {
        if (role != SECOND_RESULT || OWNS_KEYS) addresses |= uint64(arguments.arrays[role]);
    }
    block.in_packs = arguments.has_packs && addresses % 16 == 0;
    if (PASS == FORWARD) block.forward();
    if (PASS == OF_QUERIES) block.of_queries();
    if (PASS == OF_KEYS) block.of_keys();
}
