// The pointwise template.
//
// The two innermost dims are cut into tiles, and threads share runs of tiles. A kernel is a single
// loop over dense arrays. A tile that is dense and has the loop's dtype is used where it lies; any
// other (strided, broadcast, 16-bit) passes through a buffer that stays in the L1 cache.
#include "arithmetic.h"
#include "walk.h"

typedef struct {
    int64_t rows, columns;
} TileShape;

// Tiles at the far edges are cut short.
INLINE TileShape tile_shape(const PointwisePlan *plan, const Cursor *cursor) {
    return (TileShape){
        smaller(plan->tile_rows, plan->rows - cursor->index[1] * plan->tile_rows),
        smaller(plan->tile_columns, plan->columns - cursor->index[0] * plan->tile_columns),
    };
}

static Status compute_tiles(const void *context, Range tiles) {
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    _Alignas(CACHE_LINE) char buffers[MAX_OPERANDS][TILE_SIZE * sizeof(int64_t)];
    const char *buffered[MAX_OPERANDS] = {NULL};  // Which tile each buffer holds.
    TileShape previous = {0, 0};

    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        TileShape shape = tile_shape(plan, &cursor);
        bool same_shape = shape.rows == previous.rows && shape.columns == previous.columns;
        previous = shape;

        char *dense[MAX_OPERANDS];
        for (int array = 0; array < plan->arrays; array++) {
            const Access *access = &plan->access[array];
            char *start = call->data[array] + cursor.offset[array];
            dense[array] = access->convert ? buffers[array] : start;
            // A broadcast operand offers the same tile again and again.
            if (array > 0 && access->convert && !(same_shape && buffered[array] == start)) {
                load_tile(access, buffers[array], start, shape.rows, shape.columns);
                buffered[array] = start;
            }
        }
        plan->loop(dense, shape.rows * shape.columns, plan->constants);
        if (plan->access[0].convert) {
            char *result = call->data[0] + cursor.offset[0];
            store_tile(&plan->access[0], result, buffers[0], shape.rows, shape.columns);
        }
    }
    return DONE;
}

// A tile longer than a buffer is one row, along which each buffered operand is a single number. A
// short run of that number serves the whole row.
static Status compute_long_rows(const void *context, Range tiles) {
    enum { RUN = 256 };
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    _Alignas(CACHE_LINE) char buffers[MAX_OPERANDS][RUN * sizeof(int64_t)];
    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        int64_t columns = tile_shape(plan, &cursor).columns, steps[MAX_OPERANDS] = {0};
        char *dense[MAX_OPERANDS] = {NULL};
        bool is_buffered = false;
        for (int array = 0; array < plan->arrays; array++) {
            const Access *access = &plan->access[array];
            char *start = call->data[array] + cursor.offset[array];
            dense[array] = access->convert ? buffers[array] : start;
            steps[array] = RUN * access->column_stride;
            if (access->convert)
                load_tile(access, buffers[array], start, 1, RUN), is_buffered = true;
        }
        int64_t run = is_buffered ? RUN : columns;
        for (int64_t done = 0; done < columns; done += run) {
            plan->loop(dense, smaller(run, columns - done), plan->constants);
            for (int array = 0; array < MAX_OPERANDS; array++) dense[array] += steps[array];
        }
    }
    return DONE;
}

static Status pointwise(const void *untyped, char *const *data) {
    const PointwisePlan *plan = untyped;
    Task task = plan->tile_columns > TILE_SIZE ? compute_long_rows : compute_tiles;
    return parallel_for(plan->tiles.count, plan->tiles_per_task, task, &(Call){plan, data});
}
EXPORT(pointwise)

// The whole call is one tile that needs no buffer.
static Status pointwise_dense(const void *untyped, char *const *data) {
    const PointwisePlan *plan = untyped;
    plan->loop(data, plan->rows * plan->columns, plan->constants);
    return DONE;
}
EXPORT(pointwise_dense)

// A copy has no loop: the result's converter goes straight from the operand to the result.
static Status copy_tiles(const void *context, Range tiles) {
    const Call *call = context;
    const PointwisePlan *plan = call->plan;
    const Access *to = &plan->access[0], *from = &plan->access[1];
    Cursor cursor;
    seek(&cursor, &plan->tiles, tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, advance(&cursor, &plan->tiles)) {
        TileShape shape = tile_shape(plan, &cursor);
        to->convert(call->data[0] + cursor.offset[0], to->row_stride, to->column_stride,
                    call->data[1] + cursor.offset[1], from->row_stride, from->column_stride,
                    shape.rows, shape.columns);
    }
    return DONE;
}

static Status copy(const void *untyped, char *const *data) {
    const PointwisePlan *plan = untyped;
    return parallel_for(plan->tiles.count, plan->tiles_per_task, copy_tiles, &(Call){plan, data});
}
EXPORT(copy)

static Status copy_some_pieces(const void *context, Range pieces) {
    const Call *call = context;
    const PiecesPlan *plan = call->plan;
    for (int64_t at = pieces.begin; at < pieces.end; at++) {
        const Piece *piece = &plan->pieces[at];
        copy(piece->copy, (char *[]){call->data[0] + piece->to, call->data[1 + at] + piece->from});
    }
    return DONE;
}

// Copies each operand to its own place in the result.
static Status copy_pieces(const void *untyped, char *const *data) {
    const PiecesPlan *plan = untyped;
    return parallel_for(plan->count, plan->per_task, copy_some_pieces, &(Call){plan, data});
}
EXPORT(copy_pieces)

// Defines and exports the loop "pointwise_NAME_T". Its signature has a letter for the result and
// for each operand: T for the loop's type, B for bool. The result may be exactly an operand.
#define LOOP(name, signature, Result, First, expression)                                    \
    static void JOIN(pointwise_##name, T)(char *const *data, int64_t count,                 \
                                          const double *constants) {                        \
        enum { OPERANDS = sizeof signature - 2 };                                           \
        Result *results = (Result *)data[0];                                                \
        const First *xs = (const First *)data[1];                                           \
        const T *ys = (const T *)data[OPERANDS > 1 ? 2 : 1];                                \
        const T *zs = (const T *)data[OPERANDS > 2 ? 3 : 1];                                \
        const T *ws = (const T *)data[OPERANDS > 3 ? 4 : 1];                                \
        _Pragma("GCC ivdep") _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i++) {  \
            First x = VALUE(xs[i]);                                                         \
            __attribute__((unused)) T y = VALUE(ys[i]), z = VALUE(zs[i]), w = VALUE(ws[i]); \
            results[i] = VALUE(expression);                                                 \
        }                                                                                   \
    }                                                                                       \
    EXPORT_AS(STRING(JOIN(pointwise_##name, T)), signature, JOIN(pointwise_##name, T))

#define UNARY(name, expression) LOOP(name, "TT", T, T, expression)
#define BINARY(name, expression) LOOP(name, "TTT", T, T, expression)
#define TERNARY(name, expression) LOOP(name, "TTTT", T, T, expression)
#define QUATERNARY(name, expression) LOOP(name, "TTTTT", T, T, expression)
#define PREDICATE(name, expression) LOOP(name, "BT", boolean, T, expression)
#define COMPARISON(name, expression) LOOP(name, "BTT", boolean, T, expression)
#define SELECTION(name, expression) LOOP(name, "TBTT", T, boolean, expression)

#define KERNELS "pointwise_kernels.h"
#include "each_type.h"
