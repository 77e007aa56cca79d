// A contraction in tiles, for any dtype and strides: GEMM, and convolution as an implicit GEMM.
//
// While a block multiplies one step's operands out of shared memory, the next step's are on their
// way to registers. Tensor cores get a line's terms side by side, and the other cores a term's
// lines.
#include "linalg/contraction_tiles.cuh"

using Bytes = Pack<Word, 16 / sizeof(Word)>;

// One thread's share of loading a tile from global memory.
template <Role ROLE, int LINES>
struct Carrier {
    static constexpr int ELEMENTS = LINES * DEPTH / THREADS, WORDS = 16 / sizeof(Word);
    static constexpr int PACKS = (ELEMENTS + PACK - 1) / PACK;

    const Bits *source;
    bool along_terms, in_packs;
    int line, term, line_step, term_step;  // its first element or pack, and the way to its next
    Word held[ELEMENTS > PACKS *WORDS ? ELEMENTS : PACKS * WORDS];

    Carrier(const T *operand, Reading reading)
        : source(reinterpret_cast<const Bits *>(operand)), along_terms(reading.along_terms) {
        in_packs = sizeof(T) > 1 && reading.in_packs && uint64(operand) % 16 == 0;
        int thread = threadIdx.x, width = in_packs ? PACK : 1;
        if (along_terms) {
            int across = DEPTH / width;
            line = thread / across, term = thread % across * width;
            line_step = THREADS / across, term_step = 0;
        } else if (TENSOR_CORES && in_packs) {  // the packs of one term would share a bank
            line = (thread / (2 * DEPTH) * 2 + thread % 2) * PACK, term = thread / 2 % DEPTH;
            line_step = THREADS / DEPTH * PACK, term_step = 0;
        } else {
            int across = LINES / width;
            line = thread % across * width, term = thread / across;
            line_step = 0, term_step = THREADS / across;
        }
    }

    // Stops the compiler from keeping an address for each element, which would take too many
    // registers.
    void forget_steps() { asm volatile("" : "+r"(line_step), "+r"(term_step)); }

    bool has_packs() const { return ELEMENTS >= PACK || (line < LINES && term < DEPTH); }

    template <class Item>
    Item read(const Arguments &arguments, const Place *lines, const Place *terms, int i) const {
        Place one = lines[line + i * line_step], other = terms[term + i * term_step];
        auto from = reinterpret_cast<const Item *>(source + Index(one.offset + other.offset));
        Item item = {};
        if (arguments.is_inside(ROLE, one, other)) item = *from;
        return item;
    }

    void fetch(const Arguments &arguments, const Place *lines, const Place *terms) {
        if (!in_packs) {
#pragma unroll
            for (int i = 0; i < ELEMENTS; i++) held[i] = read<Bits>(arguments, lines, terms, i);
        } else if (has_packs()) {
#pragma unroll
            for (int i = 0; i < PACKS; i++) {
                Bytes pack = read<Bytes>(arguments, lines, terms, i);
                for (int j = 0; j < WORDS; j++) held[i * WORDS + j] = pack.lanes[j];
            }
        }
    }

    void deliver(Tile<LINES> &tile) const {
        Bits *to = tile.at(line, term);
        int next = tile.at(line_step, term_step) - tile.at(0, 0);
        if (!in_packs) {
#pragma unroll
            for (int i = 0; i < ELEMENTS; i++) to[i * next] = held[i];
        } else if (has_packs() && along_terms == TENSOR_CORES) {
#pragma unroll
            for (int i = 0; i < PACKS; i++) {
                Bytes pack;
                for (int j = 0; j < WORDS; j++) pack.lanes[j] = held[i * WORDS + j];
                *reinterpret_cast<Bytes *>(to + i * next) = pack;
            }
        } else if (has_packs()) {
            constexpr int PER_WORD = PACK / WORDS, ACROSS = (TENSOR_CORES ? DEPTH : LINES) + PACK;
#pragma unroll
            for (int i = 0; i < PACKS * PACK; i++) {
                Word bits = held[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(T);
                to[i / PACK * next + i % PACK * ACROSS] = bits;
            }
        }
    }
};

// The threads form a square of 16 x 16, and each sums runs of up to four rows and columns.
struct RegisterSums {
    static constexpr int SIDE = 16, ROWS = TILE_ROWS / SIDE, COLUMNS = TILE_COLUMNS / SIDE;
    static constexpr int RUN = BAND / SIDE;
    Sum sums[ROWS][COLUMNS] = {};

    static int line(int thread, int i) { return (i / RUN * SIDE + thread) * RUN + i % RUN; }

    template <int N>
    static void read(Tile<N * SIDE> &tile, int thread, int term, Sum (&values)[N]) {
#pragma unroll
        for (int i = 0; i < N; i += RUN) {
            auto run = *reinterpret_cast<const Pack<T, RUN> *>(tile.at(line(thread, i), term));
            for (int j = 0; j < RUN; j++) values[i + j] = load(&run.lanes[j]);
        }
    }

    void add(Tile<TILE_ROWS> &a, Tile<TILE_COLUMNS> &b) {
#pragma unroll(is_floating<Sum> ? 2 : 1)
        for (int term = 0; term < DEPTH; term++) {
            Sum left[ROWS], right[COLUMNS];
            read(a, threadIdx.x / SIDE, term, left);
            read(b, threadIdx.x % SIDE, term, right);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                for (int j = 0; j < COLUMNS; j++) sums[i][j] += left[i] * right[j];
            }
        }
    }

    template <int NUMBER>
    void write(Band &band) const {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            Sum *row = band[line(threadIdx.x / SIDE, i)];
#pragma unroll
            for (int j = 0; j < COLUMNS; j++) {
                row[line(threadIdx.x % SIDE, j)] = sums[NUMBER * RUN + i][j];
            }
        }
    }
};

struct Shared {
    Tables tables;
    union {
        struct {
            Tile<TILE_ROWS> a;
            Tile<TILE_COLUMNS> b;
            Terms terms;
        } loop;
        Band band;
    };
};

// Two blocks share a multiprocessor, so that one computes while the other waits, wherever half of
// its registers are enough.
constexpr bool IS_LARGEST = TILE_ROWS * TILE_COLUMNS == 128 * 128;
constexpr bool IS_ROOMY =
    sizeof(Index) == 8 || (IS_LARGEST && (!is_same<T, float32> || __CUDA_ARCH__ >= 1000));
constexpr int BLOCKS = IS_ROOMY ? 1 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ Shared shared;
    if (arguments.is_second_launch) return arguments.add_partials();

    Block block(arguments, shared.tables);
    Carrier<A, TILE_ROWS> a(arguments.a, arguments.readings[0]);
    Carrier<B, TILE_COLUMNS> b(arguments.b, arguments.readings[1]);
    Either<TENSOR_CORES, TensorCoreSums, RegisterSums>::Type sums;
    auto &loop = shared.loop;
#pragma unroll 1
    for (Index done = 0; block.first + done < block.end + DEPTH; done += DEPTH) {
        a.forget_steps(), b.forget_steps();
        if (done) a.deliver(loop.a), b.deliver(loop.b);
        int in_table = done % THREADS;
        if (in_table == 0) block.locate_terms(loop.terms, done);
        __syncthreads();
        if (block.first + done < block.end) {
            a.fetch(arguments, shared.tables.rows, loop.terms.in_a + in_table);
            b.fetch(arguments, shared.tables.columns, loop.terms.in_b + in_table);
        }
        if (done) sums.add(loop.a, loop.b);
        __syncthreads();
    }
    block.write(sums, shared.band);
}
