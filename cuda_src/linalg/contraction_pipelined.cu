// A contraction of 16-bit floats on tensor cores, for operands that lie in aligned packs.
//
// The tiles of the next STAGES - 1 steps are on their way to shared memory while a block multiplies
// one, and never pass through registers. They keep the order that they have in memory, which
// A_ALONG_TERMS and B_ALONG_TERMS give, since `ldmatrix` can transpose them for free.
#include "linalg/contraction_tiles.cuh"

struct Shared {
    Tables tables;
    union {
        struct {
            Tile<TILE_ROWS, A_ALONG_TERMS> a[STAGES];
            Tile<TILE_COLUMNS, B_ALONG_TERMS> b[STAGES];
            Terms terms;
        } loop;
        Band band;
    };
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <Role ROLE, int LINES, bool ALONG_TERMS>
void fetch(const Arguments &arguments, const Place *lines, const Place *terms,
           Tile<LINES, ALONG_TERMS> &tile) {
    constexpr int ACROSS = (ALONG_TERMS ? DEPTH : LINES) / PACK;
    const T *source = ROLE == A ? arguments.a : arguments.b;
#pragma unroll
    for (int n = 0; n < LINES * DEPTH / PACK; n += THREADS) {
        int far = n / ACROSS + threadIdx.x / ACROSS, near = threadIdx.x % ACROSS * PACK;
        int line = ALONG_TERMS ? far : near, term = ALONG_TERMS ? near : far;
        Place one = lines[line], other = terms[term];
        bool exists = arguments.is_inside(ROLE, one, other);
        start_copy(tile.at(line, term), source + (exists ? Index(one.offset + other.offset) : 0),
                   exists);
    }
}

// Writes straight from the registers, where neighbouring columns are neighbours in the result.
void write_pairs(const Block &block, const TensorCoreSums &own) {
    const Arguments &arguments = block.arguments;
#pragma unroll
    for (int n = 0; n < 2 * own.ROWS * own.COLUMNS; n++) {
        int j = n / (2 * own.ROWS), i = n / 2 % own.ROWS, half = n % 2;
        int row = own.top(i) + own.group + 8 * half, column = own.left(j) + own.pair;
        if (!block.has(row, column)) continue;
        Output one = block.tables.row_outputs[row];
        const Output *others = block.tables.column_outputs + column;
        Pack<T, 2> two;
#pragma unroll
        for (int k = 0; k < 2; k++) {
            Sum sum = own.sums[i][j][2 * half + k];
            if (arguments.has_bias)
                sum += load(arguments.bias + Index(one.in_bias + others[k].in_bias));
            store(two.lanes + k, sum);
        }
        T *to = static_cast<T *>(arguments.result) + Index(one.offset + others->offset);
        *reinterpret_cast<Pack<T, 2> *>(to) = two;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL(const __grid_constant__ Arguments arguments) {
    extern __shared__ __align__(16) char memory[];
    if (arguments.is_second_launch) return arguments.add_partials();

    Shared &shared = *reinterpret_cast<Shared *>(memory);
    Block block(arguments, shared.tables);
    TensorCoreSums sums;
    auto &loop = shared.loop;
    int steps = (block.end - block.first + DEPTH - 1) / DEPTH;
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps + STAGES - 1; step++) {
        int in_table = step * DEPTH % THREADS;
        if (in_table == 0) {
            __syncthreads();
            block.locate_terms(loop.terms, step * DEPTH);
        }
        await_copies<STAGES - 2>();
        if (step < steps) {
            fetch<A>(arguments, shared.tables.rows, loop.terms.in_a + in_table, loop.a[stage]);
            fetch<B>(arguments, shared.tables.columns, loop.terms.in_b + in_table, loop.b[stage]);
        }
        commit_copies();
        stage = stage == STAGES - 1 ? 0 : stage + 1;
        if (step >= STAGES - 1) sums.add(loop.a[stage], loop.b[stage]);
    }
    if constexpr (WRITES_PAIRS) {
        write_pairs(block, sums);
    } else {
        __syncthreads();
        block.write(sums, shared.band);
    }
}
