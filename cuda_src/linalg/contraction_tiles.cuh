// What the two tiled contractions share. See contraction.cuh.
//
// A block of 256 threads owns TILE_ROWS x TILE_COLUMNS results, and takes DEPTH terms at a step.
// Addresses come from tables in shared memory, with a Place for each row, column and term, so that
// the loop does no division. The results leave through shared memory too, so that a warp writes
// neighbours whatever their layout.
#pragma once

#include "linalg/contraction.cuh"
#include "linalg/tensor_cores.cuh"

constexpr bool TENSOR_CORES = has_tensor_cores<T>;
constexpr int DEPTH = TENSOR_CORES ? 32 : 16;
constexpr int PACK = 16 / sizeof(T);
constexpr int BAND = TILE_ROWS < 64 ? TILE_ROWS : 64;  // The rows that are written out at a time.

using Bits =
    Either<sizeof(T) == 1, uint8, Either<sizeof(T) == 2, uint16, Word>::Type>::Type;  // of a T
using Band = Sum[BAND][TILE_COLUMNS + 1];

// One step's tile of an operand. Its lines are the rows of `a`, or the columns of `b`. Either a
// line's terms lie side by side, or a term's lines. One pack of padding avoids bank conflicts.
template <int LINES, bool ALONG_TERMS = TENSOR_CORES>
struct alignas(16) Tile {
    static constexpr int PITCH = (ALONG_TERMS ? DEPTH : LINES) + PACK;
    Bits bits[(ALONG_TERMS ? LINES : DEPTH) * PITCH];

    Bits *at(int line, int term) {
        return bits + (ALONG_TERMS ? line * PITCH + term : term * PITCH + line);
    }
    Fragment fragment(int line, int term) {
        return Fragment::read<!ALONG_TERMS>(at(line, term), PITCH);
    }
};

// The warps form a rectangle of 2 x 4. Each has every other group of 16 rows, and every fourth of
// 16 columns, or of 8 in the smallest tile.
struct TensorCoreSums {
    static constexpr int ROWS = TILE_ROWS / 32, COLUMNS = TILE_COLUMNS / 32;
    float32 sums[ROWS][COLUMNS][4] = {};
    int warp = threadIdx.x / WARP, group = threadIdx.x % WARP / 4, pair = threadIdx.x % 4 * 2;

    // Where the 16 x 8 results `sums[i][j]` start.
    int top(int i) const { return i * 32 + warp / 4 * 16; }
    int left(int j) const {
        return COLUMNS == 1 ? warp % 4 * 8 : j / 2 * 64 + warp % 4 * 16 + j % 2 * 8;
    }

    template <class TileOfA, class TileOfB>
    void add(TileOfA &a, TileOfB &b) {
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            Fragment right[(COLUMNS + 1) / 2];
#pragma unroll
            for (int j = 0; j < COLUMNS; j += 2) right[j / 2] = b.fragment(left(j) & ~8, step);
            if (COLUMNS == 1 && warp % 2)
                right->pairs[0] = right->pairs[1], right->pairs[2] = right->pairs[3];
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                Fragment rows = a.fragment(top(i), step);
#pragma unroll
                for (int j = 0; j < COLUMNS; j++)
                    multiply_add<T>(rows, right[j / 2], j % 2, sums[i][j]);
            }
        }
    }

    template <int NUMBER>
    void write(Band &band) const {
#pragma unroll
        for (int i = 0; i < BAND / 32; i++) {
#pragma unroll
            for (int n = 0; n < 4 * COLUMNS; n++) {
                int row = top(i) + group + n % 4 / 2 * 8, column = left(n / 4) + pair + n % 2;
                band[row][column] = sums[NUMBER * BAND / 32 + i][n / 4][n % 4];
            }
        }
    }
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

struct Output {
    Index offset, in_bias;
};

struct Tables {
    Place rows[TILE_ROWS], columns[TILE_COLUMNS];
    Output row_outputs[TILE_ROWS], column_outputs[TILE_COLUMNS];
};

// The places of the terms of the next few steps.
struct Terms {
    Place in_a[THREADS], in_b[THREADS];
};

// The block's results, and the terms from `first` to `end` that it sums for them.
struct Block {
    const Arguments &arguments;
    Tables &tables;
    Index batch, top, left, first, end;

    // It fills the tables, which may be read after the next barrier.
    Block(const Arguments &arguments, Tables &tables) : arguments(arguments), tables(tables) {
        Index down = (arguments.rows.count + TILE_ROWS - 1) / TILE_ROWS;
        Index across = (arguments.columns.count + TILE_COLUMNS - 1) / TILE_COLUMNS;
        batch = blockIdx.x / across / down;
        top = blockIdx.x / across % down * TILE_ROWS, left = blockIdx.x % across * TILE_COLUMNS;
        first = blockIdx.y * arguments.terms_per_part;
        end = min(first + arguments.terms_per_part, arguments.terms.count);

        Position from = arguments.batches.locate(batch, arguments.origin);
        if (int i = threadIdx.x; i < TILE_ROWS) {
            Position at = arguments.rows.locate(top + i, from);
            tables.rows[i] = arguments.rows.place(A, top + i, arguments.rows.count, from);
            tables.row_outputs[i] = {at.offsets[RESULT], at.offsets[BIAS]};
        } else if (i -= TILE_ROWS; i < TILE_COLUMNS) {
            Position at = arguments.columns.locate(left + i);
            tables.columns[i] = arguments.columns.place(B, left + i, arguments.columns.count, from);
            tables.column_outputs[i] = {at.offsets[RESULT], at.offsets[BIAS]};
        }
    }

    void locate_terms(Terms &terms, Index done) const {
        terms.in_a[threadIdx.x] = arguments.terms.place(A, first + done + threadIdx.x, end);
        terms.in_b[threadIdx.x] = arguments.terms.place(B, first + done + threadIdx.x, end);
    }

    bool has(int row, int column) const {
        return top + row < arguments.rows.count && left + column < arguments.columns.count;
    }

    template <class Sums>
    void write(const Sums &sums, Band &band) const {
        sums.template write<0>(band);
        send(band, 0);
        if constexpr (TILE_ROWS > BAND) {
            __syncthreads();
            sums.template write<TILE_ROWS / BAND - 1>(band);
            send(band, BAND);
        }
    }

    void send(const Band &band, int band_top) const {
        __syncthreads();
        bool along_rows = arguments.result_along_rows && arguments.parts == 1;
#pragma unroll 1
        for (int i = threadIdx.x; i < BAND * TILE_COLUMNS; i += THREADS) {
            int row = band_top + (along_rows ? i % BAND : i / TILE_COLUMNS);
            int column = along_rows ? i / BAND : i % TILE_COLUMNS;
            if (!has(row, column)) continue;
            Sum sum = band[row - band_top][column];
            if (sum != sum && arguments.skips_outside) {
                sum = without_outside(arguments, tables.rows[row], tables.columns[column], first,
                                      end);
            }
            if (arguments.parts > 1) {
                arguments.leave_partial(blockIdx.y, batch, top + row, left + column, sum);
            } else {
                Output one = tables.row_outputs[row], other = tables.column_outputs[column];
                arguments.finish(one.offset + other.offset, one.in_bias + other.in_bias, sum);
            }
        }
    }
};
