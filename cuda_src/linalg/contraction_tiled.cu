// A contraction in tiles: GEMM, and convolution as an implicit GEMM. See contraction.cuh.
//
// A block of 256 threads owns TILE_ROWS x TILE_COLUMNS results, and takes DEPTH terms at a step.
// While it multiplies one step's operands out of shared memory, the next step's are on their way
// to registers. Addresses come from tables in shared memory, with a Place for each row, column and
// term, so that the loop does no division. The results leave through shared memory too, so that a
// warp writes neighbours whatever their layout.
#include "linalg/contraction.cuh"
#include "linalg/tensor_cores.cuh"

constexpr bool TENSOR_CORES = has_tensor_cores<T>;
constexpr int DEPTH = TENSOR_CORES ? 32 : 16;
constexpr int PACK = 16 / sizeof(T);
constexpr int BAND = TILE_ROWS < 64 ? TILE_ROWS : 64;  // The rows that are written out at a time.

using Bits =
    Either<sizeof(T) == 1, uint8, Either<sizeof(T) == 2, uint16, Word>::Type>::Type;  // of a T

template <class Element, int N>
struct alignas(N * sizeof(Element) < 16 ? N * sizeof(Element) : 16) Run {
    Element items[N];
};
using Pack = Run<Word, 16 / sizeof(Word)>;

// One step's tile of an operand. Its lines are the rows of `a`, or the columns of `b`. Tensor cores
// need a line's terms side by side, and the other cores need a term's lines. One pack of padding
// avoids bank conflicts in either order.
template <int LINES>
struct alignas(16) Tile {
    Bits bits[TENSOR_CORES ? LINES * (DEPTH + PACK) : DEPTH * (LINES + PACK)];

    Bits *at(int line, int term) {
        return bits + (TENSOR_CORES ? line * (DEPTH + PACK) + term : term * (LINES + PACK) + line);
    }
};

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
                Pack pack = read<Pack>(arguments, lines, terms, i);
                for (int j = 0; j < WORDS; j++) held[i * WORDS + j] = pack.items[j];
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
                Pack pack;
                for (int j = 0; j < WORDS; j++) pack.items[j] = held[i * WORDS + j];
                *reinterpret_cast<Pack *>(to + i * next) = pack;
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

using Band = Sum[BAND][TILE_COLUMNS + 1];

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
            auto run = *reinterpret_cast<const Run<T, RUN> *>(tile.at(line(thread, i), term));
            for (int j = 0; j < RUN; j++) values[i + j] = load(&run.items[j]);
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

// The warps form a rectangle of 2 x 4, which covers 32 x 32 results with one `mma` each.
struct TensorCoreSums {
    static constexpr int SIDE = 32, ROWS = TILE_ROWS / SIDE, COLUMNS = TILE_COLUMNS / SIDE;
    float32 sums[ROWS][COLUMNS][4] = {};
    int warp = threadIdx.x / WARP, group = threadIdx.x % WARP / 4, pair = threadIdx.x % 4 * 2;
    int first_row = warp / 4 * 16, first_column = warp % 4 * 8;

    void add(Tile<TILE_ROWS> &a, Tile<TILE_COLUMNS> &b) {
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            Fragment<2> right[COLUMNS];
#pragma unroll
            for (int j = 0; j < COLUMNS; j++) {
                right[j].read(b.at(j * SIDE + first_column, step), DEPTH + PACK);
            }
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                Fragment<4> left;
                left.read(a.at(i * SIDE + first_row, step), DEPTH + PACK);
#pragma unroll
                for (int j = 0; j < COLUMNS; j++) multiply_add<T>(left, right[j], sums[i][j]);
            }
        }
    }

    template <int NUMBER>
    void write(Band &band) const {
#pragma unroll
        for (int i = 0; i < BAND / SIDE; i++) {
#pragma unroll
            for (int j = 0; j < 4 * COLUMNS; j++) {
                int row = i * SIDE + first_row + group + j % 4 / 2 * 8;
                int column = j / 4 * SIDE + first_column + pair + j % 2;
                band[row][column] = sums[NUMBER * BAND / SIDE + i][j / 4][j % 4];
            }
        }
    }
};

struct Output {
    Index offset, in_bias;
};

struct Shared {
    Place rows[TILE_ROWS], columns[TILE_COLUMNS];
    Output row_outputs[TILE_ROWS], column_outputs[TILE_COLUMNS];
    union {
        struct {
            Tile<TILE_ROWS> a;
            Tile<TILE_COLUMNS> b;
            Place in_a[THREADS], in_b[THREADS];  // of the next few steps' terms
        } loop;
        Band band;
    };
};

// Recomputes a sum without the terms outside the image, whose zeros may have caused a NaN.
Sum without_outside(const Arguments &arguments, Place row, Place column, Index first, Index end) {
    Sum sum = 0;
#pragma unroll 1
    for (Index term = first; term < end && sum == sum; term++) {
        Position at = arguments.terms.locate(term);
        if (!arguments.is_inside(A, row, at.in(A))) continue;
        sum += Sum(load(arguments.a + Index(row.offset + at.offsets[A]))) *
               Sum(load(arguments.b + Index(column.offset + at.offsets[B])));
    }
    return sum;
}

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

    Index rows = arguments.rows.count, columns = arguments.columns.count;
    Index down = (rows + TILE_ROWS - 1) / TILE_ROWS;
    Index across = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    Index batch = blockIdx.x / across / down, part = blockIdx.y;
    Index top = blockIdx.x / across % down * TILE_ROWS, left = blockIdx.x % across * TILE_COLUMNS;
    Index first = part * arguments.terms_per_part;
    Index end = min(first + arguments.terms_per_part, arguments.terms.count);

    int thread = threadIdx.x;
    if (thread < TILE_ROWS) {
        Position from = arguments.batches.locate(batch, arguments.origin);
        Position at = arguments.rows.locate(top + thread, from);
        shared.rows[thread] = arguments.rows.place(A, top + thread, rows, from);
        shared.row_outputs[thread] = {at.offsets[RESULT], at.offsets[BIAS]};
    } else if (int i = thread - TILE_ROWS; i < TILE_COLUMNS) {
        Position from = arguments.batches.locate(batch, arguments.origin);
        Position at = arguments.columns.locate(left + i);
        shared.columns[i] = arguments.columns.place(B, left + i, columns, from);
        shared.column_outputs[i] = {at.offsets[RESULT], at.offsets[BIAS]};
    }

    Carrier<A, TILE_ROWS> a(arguments.a, arguments.readings[0]);
    Carrier<B, TILE_COLUMNS> b(arguments.b, arguments.readings[1]);
    Either<TENSOR_CORES, TensorCoreSums, RegisterSums>::Type sums;
    auto &loop = shared.loop;
#pragma unroll 1
    for (Index done = 0; first + done < end + DEPTH; done += DEPTH) {
        a.forget_steps(), b.forget_steps();
        if (done) a.deliver(loop.a), b.deliver(loop.b);
        int in_table = done % THREADS;
        if (in_table == 0) {
            loop.in_a[thread] = arguments.terms.place(A, first + done + thread, end);
            loop.in_b[thread] = arguments.terms.place(B, first + done + thread, end);
        }
        __syncthreads();
        if (first + done < end) {
            a.fetch(arguments, shared.rows, loop.in_a + in_table);
            b.fetch(arguments, shared.columns, loop.in_b + in_table);
        }
        if (done) sums.add(loop.a, loop.b);
        __syncthreads();
    }

    auto send = [&](int band_top) {
        __syncthreads();
        bool along_rows = arguments.result_along_rows && arguments.parts == 1;
#pragma unroll 1
        for (int i = thread; i < BAND * TILE_COLUMNS; i += THREADS) {
            int row = band_top + (along_rows ? i % BAND : i / TILE_COLUMNS);
            int column = along_rows ? i / BAND : i % TILE_COLUMNS;
            if (top + row >= rows || left + column >= columns) continue;
            Sum sum = shared.band[row - band_top][column];
            if (sum != sum && arguments.skips_outside) {
                sum = without_outside(arguments, shared.rows[row], shared.columns[column], first,
                                      end);
            }
            if (arguments.parts > 1) {
                arguments.leave_partial(part, batch, top + row, left + column, sum);
            } else {
                Output one = shared.row_outputs[row], other = shared.column_outputs[column];
                arguments.finish(one.offset + other.offset, one.in_bias + other.in_bias, sum);
            }
        }
    };
    sums.write<0>(shared.band);
    send(0);
    if constexpr (TILE_ROWS > BAND) {
        __syncthreads();
        sums.write<TILE_ROWS / BAND - 1>(shared.band);
        send(BAND);
    }
}
