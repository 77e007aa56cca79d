// The matrix product, C = A B + addend.
//
//   for each block of columns, for each block of the depth:
//       pack that block of B into panels, PANEL_WIDTH columns wide          (stays in L2)
//       for each strip of TILE_ROWS rows of A                               (stays in L1)
//           for each panel: one TILE_ROWS x PANEL_WIDTH tile of C           (stays in registers)
//
// A is read where it lies, one number at a time, so a layer's weights are never packed: they stream
// from memory once, a strip ahead of their use. Only an A whose rows are not dense is copied.
//
// A few columns beyond the last whole panel would waste most of a tile. They are computed as dot
// products instead, with the vectors lying along the depth. That covers the 49th pixel of a 7x7
// map, and all of a matrix-vector product.
//
// The order of each element's additions depends on the shape alone, not on the number of threads.
#include "gemm.h"

#include "kernels/common/lanes.h"
#include "kernels/common/transpose.h"

#if REAL_BYTES == 4
#include "half_operands.h"
#endif

enum {
    // The numbers in a block of packed B, which fill under half of a small L2 cache.
    BLOCK_FLOATS = 224 * 1024 / REAL_BYTES,
    WIDE_BLOCK_DEPTH = 288,
    NARROW_BLOCK_DEPTH = 576,
    COPIED_ROWS = 8 * TILE_ROWS,
    FEW_ROWS = TILE_ROWS,
    STREAMS = 8,
    COLUMNS_AHEAD = 16,
    DOT_COLUMNS = 2,
    MAX_DOT_COLUMNS = PANEL_WIDTH / 2 + 1,
    LINE_FLOATS = CACHE_LINE / sizeof(Real),
    STEPS = LINE_FLOATS / 2,  // How far the micro-kernel is unrolled.
    MIN_TASK_PRODUCTS = 1 << 18,
    TASKS_PER_THREAD = 8,  // With this many, an uneven split costs little.
};

// Copies any matrix into one with dense rows.
static void copy_matrix(Real *to, int64_t to_stride, Matrix from, int64_t rows, int64_t columns) {
    int64_t done_rows = 0, done_columns = 0;
    if (from.row_stride == 1) {
        done_rows = rows - rows % 4;
        done_columns = columns - columns % LANES;
        for (int64_t column = 0; column < done_columns; column += LANES) {
            // When the columns are short runs, the hardware does not prefetch them.
            for (int64_t row = 0; rows <= COPIED_ROWS && row < rows; row += LINE_FLOATS) {
                for (int i = 0; i < LANES; i++) {
                    __builtin_prefetch(submatrix(from, row, column + COLUMNS_AHEAD + i).data);
                }
            }
            for (int64_t row = 0; row < done_rows; row += 4) {
                Vector four[4];
                read_four(four, submatrix(from, row, column).data, from.column_stride);
                for (int i = 0; i < 4; i++) store(to + (row + i) * to_stride + column, four[i]);
            }
        }
    } else if (from.column_stride == 1) {
        for (int64_t row = 0; row < rows; row++) {
            memcpy(to + row * to_stride, submatrix(from, row, 0).data, columns * sizeof(Real));
        }
        return;
    }
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = row < done_rows ? done_columns : 0; column < columns; column++) {
            to[row * to_stride + column] = *submatrix(from, row, column).data;
        }
    }
}

void pack_matrix(Panels panels, Matrix block, int64_t rows, int64_t columns) {
    int64_t whole = columns / PANEL_WIDTH, rest = columns % PANEL_WIDTH;
    if (block.column_stride != 1) {
        for (int64_t panel = 0; panel * PANEL_WIDTH < columns; panel++) {
            Real *to = panels.data + panel * panels.panel_stride;
            if (panel == whole) memset(to, 0, rows * panels.row_stride * sizeof(Real));
            copy_matrix(to, panels.row_stride, submatrix(block, 0, panel * PANEL_WIDTH), rows,
                        panel == whole ? rest : PANEL_WIDTH);
        }
        return;
    }
    enum { ROWS_AHEAD = 4 };  // Rows are too short for the hardware to prefetch them.
    for (int64_t row = 0; row < rows; row++) {
        const Real *from = block.data + row * block.row_stride;
        Real *to = panels.data + row * panels.row_stride;
        for (int64_t panel = 0; panel < whole; panel++) {
            __builtin_prefetch(from + ROWS_AHEAD * block.row_stride);
            store(to, load(from));
            store(to + LANES, load(from + LANES));
            from += PANEL_WIDTH;
            to += panels.panel_stride;
        }
        if (rest) {
            store(to, load_first(from, rest));
            store(to + LANES, load_first(from + LANES, rest - LANES));
        }
    }
}

// A strip of A, and where its products go.
typedef struct {
    const Real *a;
    int64_t a_stride, depth;
    Matrix c, addend;
} Strip;

INLINE void write_element(const Strip *strip, int row, int64_t column, Real sum) {
    if (strip->addend.data) sum += *submatrix(strip->addend, row, column).data;
    *submatrix(strip->c, row, column).data = sum;
}

// Writes a tile that is cut short, and whose rows are dense in C.
static void write_short_rows(Matrix c, Matrix addend, Vector sums[][2], int rows, int width) {
    for (int row = 0; row < rows; row++) {
        for (int done = 0; done < width; done += LANES) {
            int count = smaller(LANES, width - done);
            Vector sum = sums[row][done / LANES];
            const Real *from = submatrix(addend, row, done).data;
            if (from) sum += addend.column_stride ? load_first(from, count) : splat(*from);
            store_lanes(submatrix(c, row, done).data, sum, count);
        }
    }
}

// Writes a tile whose rows are not dense in C.
static void write_elements(const Strip *strip, Real sums[][PANEL_WIDTH], int rows, int64_t column,
                           int width) {
    for (int row = 0; row < rows; row++) {
        for (int i = 0; i < width; i++) write_element(strip, row, column + i, sums[row][i]);
    }
}

// Adds the products of a column of A and a row of a panel.
INLINE void add_outer_product(Vector sums[][2], int rows, const Real *a, int64_t a_stride,
                              const Real *b) {
    Vector left = load(b), right = load(b + LANES);
    UNROLLED for (int row = 0; row < rows; row++) {
        Vector factor = splat(a[row * a_stride]);
        sums[row][0] += factor * left;
        sums[row][1] += factor * right;
    }
}

// The micro-kernel. `rows` is a constant wherever this is inlined, so `sums` lives in registers.
// Meanwhile it fetches two rows of the next strip, from `ahead`.
INLINE void multiply_tile(const Strip *strip, int rows, const Real *panel, int64_t column,
                          int width, const Real *ahead) {
    const Real *a = strip->a;
    int64_t a_stride = strip->a_stride, depth = strip->depth;
    Matrix c = submatrix(strip->c, 0, column), addend = submatrix(strip->addend, 0, column);
    Vector sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = splat(0);
        __builtin_prefetch(c.data + row * c.row_stride + PANEL_WIDTH - 1, 1);
    }

    int64_t k = 0;
    for (; k + STEPS <= depth; k += STEPS) {
        __builtin_prefetch(ahead + k + (k & STEPS ? a_stride : 0));
        UNROLLED for (int step = 0; step < STEPS; step++) {
            add_outer_product(sums, rows, a + k + step, a_stride, panel + (k + step) * PANEL_WIDTH);
        }
    }
    for (; k < depth; k++) add_outer_product(sums, rows, a + k, a_stride, panel + k * PANEL_WIDTH);

    if (c.column_stride != 1 || (addend.data && addend.column_stride > 1)) {
        Real spilled[TILE_ROWS][PANEL_WIDTH];
        UNROLLED for (int row = 0; row < rows; row++) {
            store(spilled[row], sums[row][0]);
            store(spilled[row] + LANES, sums[row][1]);
        }
        write_elements(strip, spilled, rows, column, width);
        return;
    }
    if (width < PANEL_WIDTH) {
        Vector spilled[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) spilled[row][0] = sums[row][0],
                                                      spilled[row][1] = sums[row][1];
        return write_short_rows(c, addend, spilled, rows, width);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            Vector sum = sums[row][half];
            if (addend.data) {
                const Real *from = submatrix(addend, row, half * LANES).data;
                sum += addend.column_stride ? load(from) : splat(*from);
            }
            store(c.data + row * c.row_stride + half * LANES, sum);
        }
    }
}

INLINE void multiply_plain_tile(Real *c, int64_t c_stride, Matrix a, const Real *b,
                                int64_t b_stride, int rows, int64_t depth, bool adds) {
    Vector sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    const Real *column = a.data;
    _Pragma("GCC unroll 2") for (int64_t k = depth; k > 0; k--) {
        add_outer_product(sums, rows, column, a.row_stride, b);
        b += b_stride;
        column += a.column_stride;
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            Real *to = c + row * c_stride + half * LANES;
            store(to, adds ? sums[row][half] + load(to) : sums[row][half]);
        }
    }
}

// The rows are shared evenly among the tiles, since a tile with few rows would stall on its own
// sums.
void multiply_panel(Real *c, int64_t c_stride, Matrix a, const Real *b, int64_t b_stride,
                    int64_t rows, int64_t depth, bool adds) {
    while (rows > 0) {
        int taken =
            rows > 2 * TILE_ROWS + 2 ? TILE_ROWS : divide_up(rows, divide_up(rows, TILE_ROWS));
#define CASE(count)                                                           \
    case count:                                                               \
        multiply_plain_tile(c, c_stride, a, b, b_stride, count, depth, adds); \
        break;
        switch (taken) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(TILE_ROWS) }
        rows -= taken;
        c += taken * c_stride;
        a.data += taken * a.row_stride;
    }
}

// Dot products of the strip's rows with `width` columns of B, which lie dense one after the other.
INLINE void multiply_dots(const Strip *strip, int rows, const Real *b, int64_t column, int width) {
    int64_t depth = strip->depth, k = 0;
    Vector sums[TILE_ROWS][DOT_COLUMNS] = {0};
    for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (int row = 0; row < rows; row++) {
            Vector a = load(strip->a + row * strip->a_stride + k);
            UNROLLED for (int i = 0; i < width; i++) sums[row][i] += a * load(b + i * depth + k);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int i = 0; i < width; i++) {
            if (k < depth) {
                Vector a = load_first(strip->a + row * strip->a_stride + k, depth - k);
                sums[row][i] += a * load_first(b + i * depth + k, depth - k);
            }
            write_element(strip, row, column + i, sum_lanes(sums[row][i]));
        }
    }
}

// A block of B, ready for use.
typedef struct {
    Panels panels;
    int64_t tiled_columns;
    const Real *dotted;
    int64_t dotted_columns;
} Block;

INLINE void multiply_rows(const Strip *strip, int rows, const Block *block) {
    for (int64_t panel = 0; panel * PANEL_WIDTH < block->tiled_columns; panel++) {
        int64_t column = panel * PANEL_WIDTH;
        const Real *ahead = strip->a + (TILE_ROWS + smaller(2 * panel, 4)) * strip->a_stride;
        multiply_tile(strip, rows, block->panels.data + panel * block->panels.panel_stride, column,
                      smaller(PANEL_WIDTH, block->tiled_columns - column), ahead);
    }
    for (int64_t i = 0; i < block->dotted_columns; i += DOT_COLUMNS) {
        const Real *b = block->dotted + i * strip->depth;
        if (i + DOT_COLUMNS <= block->dotted_columns) {
            multiply_dots(strip, rows, b, block->tiled_columns + i, DOT_COLUMNS);
        } else {
            multiply_dots(strip, rows, b, block->tiled_columns + i, 1);
        }
    }
}

// Dispatches on the number of rows, so that it is a constant: 6, or 4, 2 and 1 for the remainder.
static void multiply_strips(Strip strip, int64_t rows, const Block *block) {
    while (rows > 0) {
        int taken = rows >= TILE_ROWS ? TILE_ROWS : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
        if (taken == TILE_ROWS) {
            multiply_rows(&strip, TILE_ROWS, block);
        } else if (taken == 4) {
            multiply_rows(&strip, 4, block);
        } else if (taken == 2) {
            multiply_rows(&strip, 2, block);
        } else {
            multiply_rows(&strip, 1, block);
        }
        rows -= taken;
        strip.a += taken * strip.a_stride;
        strip.c = submatrix(strip.c, taken, 0);
        strip.addend = submatrix(strip.addend, taken, 0);
    }
}

// Returns a block of an operand. That of a 16-bit one is widened, and has no data if memory is
// short.
static Matrix block_of(Matrix matrix, const HalfMatrix *half, Range rows, Range columns) {
#if REAL_BYTES == 4
    if (half->data) {
        Real *memory =
            scratch(SCRATCH_KERNEL, widened_size(length(rows), length(columns)) * sizeof(Real));
        return memory ? widen_block(memory, half, rows, columns) : (Matrix){NULL};
    }
#endif
    return submatrix(matrix, rows.begin, columns.begin);
}

static Status prepare_block(const Product *product, Range depth, Range columns, Block *block) {
    int64_t count = length(columns), rest = count % PANEL_WIDTH;
    bool dots_pay = rest <= MAX_DOT_COLUMNS && length(depth) >= 2 * LANES;
    int64_t dotted_columns = dots_pay ? rest : 0, tiled_columns = count - dotted_columns;

    // The spare row keeps panels from falling into the same cache sets.
    int64_t panel_stride = (length(depth) + 1) * PANEL_WIDTH;
    int64_t panel_floats = divide_up(count, PANEL_WIDTH) * panel_stride;
    Real *memory =
        scratch(SCRATCH_PACKED_B, (panel_floats + dotted_columns * length(depth)) * sizeof(Real));
    if (!memory) return OUT_OF_MEMORY;
    Panels panels = {memory, panel_stride, PANEL_WIDTH};

    Matrix dotted;  // Transposed: a column of B is a row here.
    if (product->pack_b) {
        Status status = product->pack_b(product, panels, depth, columns);
        if (status != DONE) return status;
        dotted = (Matrix){memory + panel_floats - panel_stride, 1, PANEL_WIDTH};
    } else {
        Matrix b = block_of(product->b, &product->half_b, depth, columns);
        if (!b.data) return OUT_OF_MEMORY;
        if (tiled_columns) pack_matrix(panels, b, length(depth), tiled_columns);
        dotted = (Matrix){submatrix(b, 0, tiled_columns).data, b.column_stride, b.row_stride};
    }
    copy_matrix(memory + panel_floats, length(depth), dotted, dotted_columns, length(depth));
    *block = (Block){panels, tiled_columns, memory + panel_floats, dotted_columns};
    return DONE;
}

static Status multiply_block(const Product *product, Range rows, Range depth, Range columns) {
    Block block;
    Status status = prepare_block(product, depth, columns, &block);
    if (status != DONE) return status;

    bool dense_rows = product->a.column_stride == 1;
    int64_t step = !dense_rows ? COPIED_ROWS : product->half_a.data ? 2 * TILE_ROWS : length(rows);
    for (int64_t row = rows.begin; row < rows.end; row += step) {
        int64_t count = smaller(step, rows.end - row);
        Matrix a = block_of(product->a, &product->half_a, (Range){row, row + count}, depth);
        if (!a.data) return OUT_OF_MEMORY;
        Matrix c = submatrix(product->c, row, columns.begin);
        Matrix addend = depth.begin ? c : submatrix(product->addend, row, columns.begin);
        Strip strip = {a.data, a.row_stride, length(depth), c, addend};
        if (!dense_rows) {
            strip.a_stride = length(depth) + LINE_FLOATS;
            Real *copied = scratch(SCRATCH_PACKED_A, count * strip.a_stride * sizeof(Real));
            if (!copied) return OUT_OF_MEMORY;
            copy_matrix(copied, strip.a_stride, a, count, length(depth));
            strip.a = copied;
        }
        multiply_strips(strip, count, &block);
    }
    return DONE;
}

// One of `parts` pieces of [0, count) that begin on multiples of `unit`. The last takes the rest.
static Range aligned_piece(int64_t count, int64_t unit, int64_t parts, int64_t part) {
    Range units = piece(count / unit, parts, part);
    return (Range){units.begin * unit, part + 1 == parts ? count : units.end * unit};
}

// The fewer the columns, the deeper a block can be, and the longer the runs in which A is read.
static int64_t count_depth_blocks(int64_t columns, int64_t depth) {
    if (columns <= MAX_DOT_COLUMNS) return divide_up(depth, MAX_BLOCK_DEPTH);
    bool narrow = columns * NARROW_BLOCK_DEPTH <= BLOCK_FLOATS;
    return divide_up(depth, narrow ? NARROW_BLOCK_DEPTH : WIDE_BLOCK_DEPTH);
}

static int64_t count_column_blocks(int64_t columns, int64_t block_depth) {
    int64_t most_columns = smaller(BLOCK_FLOATS / block_depth, MAX_BLOCK_COLUMNS - PANEL_WIDTH);
    int64_t most_panels = larger(1, most_columns / PANEL_WIDTH);
    return larger(1, divide_up(columns / PANEL_WIDTH, most_panels));
}

// Multiplies one row of A by STREAMS rows of B, with its factors held in registers.
static void add_streams(Real *sums, Matrix a, Matrix b, int64_t width, bool adds) {
    Vector factors[STREAMS];
    UNROLLED for (int k = 0; k < STREAMS; k++) factors[k] = splat(a.data[k * a.column_stride]);
    for (int64_t column = 0; column < width; column += LANES) {
        Vector sum = splat(0);
        UNROLLED for (int k = 0; k < STREAMS; k++) {
            sum += factors[k] * load(b.data + k * b.row_stride + column);
        }
        store(sums + column, adds ? sum + load(sums + column) : sum);
    }
}

// With only a few rows of A, each element of B is used too seldom to be worth packing. B is read in
// place, a few whole rows at a time, so that the hardware prefetches them.
static void multiply_unpacked(const Product *product, Range rows, Range columns) {
    enum { STRIDE = MAX_BLOCK_COLUMNS + LINE_FLOATS };
    _Alignas(CACHE_LINE) Real sums[FEW_ROWS * STRIDE], last[STREAMS * PANEL_WIDTH];
    for (int64_t begin = columns.begin; begin < columns.end; begin += MAX_BLOCK_COLUMNS) {
        int64_t width = smaller(MAX_BLOCK_COLUMNS, columns.end - begin);
        for (int64_t k = 0; k < product->depth; k += STREAMS) {
            int64_t depth = smaller(STREAMS, product->depth - k);
            Matrix a = submatrix(product->a, rows.begin, k);
            int64_t column = 0;
            if (product->rows == 1 && depth == STREAMS) {
                column = width / PANEL_WIDTH * PANEL_WIDTH;
                add_streams(sums, a, submatrix(product->b, k, begin), column, k > 0);
            }
            for (; column < width; column += PANEL_WIDTH) {
                Matrix b = submatrix(product->b, k, begin + column);
                if (width - column < PANEL_WIDTH) {
                    pack_matrix((Panels){last, 0, PANEL_WIDTH}, b, depth, width - column);
                    b = (Matrix){last, PANEL_WIDTH, 1};
                }
                multiply_panel(sums + column, STRIDE, a, b.data, b.row_stride, length(rows), depth,
                               k > 0);
            }
        }
        Strip strip = {.c = submatrix(product->c, rows.begin, begin),
                       .addend = submatrix(product->addend, rows.begin, begin)};
        for (int row = 0; row < length(rows); row++) {
            for (int64_t i = 0; i < width; i++)
                write_element(&strip, row, i, sums[row * STRIDE + i]);
        }
    }
}

Status multiply(const Product *product, Range rows, Range columns) {
#if REAL_BYTES == 4
    if (multiply_by_streaming(product, rows)) return DONE;
#endif
    bool is_plain = !product->pack_b && !product->half_a.data && !product->half_b.data;
    if (product->rows <= FEW_ROWS && product->columns >= 4 * PANEL_WIDTH && is_plain &&
        product->b.column_stride == 1) {
        multiply_unpacked(product, rows, columns);
        return DONE;
    }
    int64_t depth_blocks = count_depth_blocks(product->columns, product->depth);
    int64_t block_depth = divide_up(product->depth, depth_blocks);
    int64_t column_blocks = count_column_blocks(length(columns), block_depth);
    for (int64_t column_block = 0; column_block < column_blocks; column_block++) {
        Range part = aligned_piece(length(columns), PANEL_WIDTH, column_blocks, column_block);
        Range block_columns = {columns.begin + part.begin, columns.begin + part.end};
        for (int64_t begin = 0; begin < product->depth; begin += block_depth) {
            Range depth = {begin, smaller(begin + block_depth, product->depth)};
            Status status = multiply_block(product, rows, depth, block_columns);
            if (status != DONE) return status;
        }
    }
    return DONE;
}

typedef struct {
    int64_t rows, columns, row_parts, column_parts;
    ComputePart compute;
    const Call *call;
} Split;

static Status compute_parts(const void *context, Range tasks) {
    const Split *split = context;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t row_part = task % split->row_parts;
        int64_t column_part = task / split->row_parts % split->column_parts;
        int64_t index = task / split->row_parts / split->column_parts;
        Range rows = aligned_piece(split->rows, TILE_ROWS, split->row_parts, row_part);
        Range columns =
            aligned_piece(split->columns, PANEL_WIDTH, split->column_parts, column_part);
        Status status = split->compute(split->call, index, rows, columns);
        if (status != DONE) return status;
    }
    return DONE;
}

// A task is a block of columns. When those are too few to keep all threads equally busy, the longer
// side is cut further: cutting rows packs B again, and cutting columns reads A again.
Status multiply_in_parallel(int64_t count, int64_t rows, int64_t columns, int64_t depth,
                            ComputePart compute, const Call *call) {
    int64_t block_depth = divide_up(depth, count_depth_blocks(columns, depth));
    Split split = {rows, columns, 1, count_column_blocks(columns, block_depth), compute, call};
    int64_t threads = get_num_threads();
    // A narrow product is bound by reading A, and takes as long as one a panel wide.
    double products = (double)larger(rows, FEW_ROWS) * larger(columns, PANEL_WIDTH / 2) * depth;
    for (;;) {
        int64_t parts = split.row_parts * split.column_parts, tasks = count * parts;
        bool balanced = tasks % threads == 0 || tasks >= TASKS_PER_THREAD * threads;
        bool more_rows = split.row_parts < rows / TILE_ROWS;
        bool more_columns = split.column_parts < columns / PANEL_WIDTH;
        bool worth_cutting = products / parts >= 2 * MIN_TASK_PRODUCTS;
        if (balanced || !worth_cutting || !(more_rows || more_columns)) {
            int64_t grain = 1 + (int64_t)(MIN_TASK_PRODUCTS / (products / parts));
            return parallel_for(tasks, grain, compute_parts, &split);
        }
        bool rows_longer = rows / split.row_parts > columns / split.column_parts;
        if (more_rows && (rows_longer || !more_columns)) {
            split.row_parts++;
        } else {
            split.column_parts++;
        }
    }
}
