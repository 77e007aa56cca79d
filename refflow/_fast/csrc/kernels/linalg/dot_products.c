// Matrix products in which each element is one dot product of two contiguous runs.
//
// This serves integers, complex matrices times vectors, and a single long dot product, none of
// which gains from the packed panels of gemm.c. A long run is cut into parts that depend on its
// length alone, so that threads can share it.
#include "dot_products.h"

#include "kernels/common/dtypes.h"
#include "kernels/common/simd.h"
#include "kernels/common/staging.h"

enum { STRANDS = 32, PART = 1 << 13, ROWS_AT_ONCE = 16 };

// Adds the dot product of two runs to a total, which has 16 bytes.
typedef void (*Dot)(void *total, const void *a, const void *b, int64_t count);

#define REAL_DOT(T, Strand, Total, read)                                                     \
    static void dot_##T(void *total, const void *first, const void *second, int64_t count) { \
        const T *a = first, *b = second;                                                     \
        Strand strands[STRANDS] = {0};                                                       \
        int64_t i = 0;                                                                       \
        for (; i + STRANDS <= count; i += STRANDS) {                                         \
            for (int j = 0; j < STRANDS; j++)                                                \
                strands[j] += (Strand)read(a[i + j]) * read(b[i + j]);                       \
        }                                                                                    \
        Total sum = 0;                                                                       \
        for (; i < count; i++) sum += (Total)read(a[i]) * read(b[i]);                        \
        _Pragma("GCC unroll 8") for (int half = STRANDS / 2; half > 0; half /= 2) {          \
            for (int j = 0; j < half; j++) strands[j] += strands[j + half];                  \
        }                                                                                    \
        *(Total *)total += sum + strands[0];                                                 \
    }

// Integers may be added in any order, so the compiler vectorises a plain loop.
#define INTEGER_DOT(T, Strand)                                                        \
    static void dot_##T(void *total, const void *a, const void *b, int64_t count) {   \
        Strand sum = 0;                                                               \
        for (int64_t i = 0; i < count; i++) sum += (Strand)((T *)a)[i] * ((T *)b)[i]; \
        *(int64 *)total += sum;                                                       \
    }

// The even strands of `same` have re re and the odd ones im im. Those of `crossed` have re im and
// im re. `sign` is -1 to conjugate the first run.
#define COMPLEX_DOT(T, Part)                                                                    \
    INLINE void signed_dot_##T(double *total, const Part *a, const Part *b, int64_t count,      \
                               int sign) {                                                      \
        typedef Part Parts                                                                      \
            __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Part)), may_alias));       \
        enum { WIDTH = VECTOR_BYTES / sizeof(Part), CHAINS = 4 };                               \
        Parts same[CHAINS] = {0}, crossed[CHAINS] = {0};                                        \
        int64_t i = 0;                                                                          \
        for (; i + CHAINS * WIDTH <= 2 * count; i += CHAINS * WIDTH) {                          \
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {                             \
                Parts x = ((const Parts *)(a + i))[chain], y = ((const Parts *)(b + i))[chain], \
                      swapped;                                                                  \
                UNROLLED for (int lane = 0; lane < WIDTH; lane++) swapped[lane] = y[lane ^ 1];  \
                same[chain] += x * y, crossed[chain] += x * swapped;                            \
            }                                                                                   \
        }                                                                                       \
        same[0] = (same[0] + same[1]) + (same[2] + same[3]);                                    \
        crossed[0] = (crossed[0] + crossed[1]) + (crossed[2] + crossed[3]);                     \
        double re_re = 0, im_im = 0, re_im = 0, im_re = 0;                                      \
        for (int lane = 0; i && lane < WIDTH; lane += 2) {                                      \
            re_re += same[0][lane], im_im += same[0][lane + 1];                                 \
            re_im += crossed[0][lane], im_re += crossed[0][lane + 1];                           \
        }                                                                                       \
        for (; i < 2 * count; i += 2) {                                                         \
            re_re += (double)a[i] * b[i], im_im += (double)a[i + 1] * b[i + 1];                 \
            re_im += (double)a[i] * b[i + 1], im_re += (double)a[i + 1] * b[i];                 \
        }                                                                                       \
        total[0] += re_re - sign * im_im, total[1] += re_im + sign * im_re;                     \
    }                                                                                           \
    static void dot_##T(void *total, const void *a, const void *b, int64_t count) {             \
        signed_dot_##T(total, a, b, count, 1);                                                  \
    }                                                                                           \
    static void dot_conjugate_first_##T(void *total, const void *a, const void *b,              \
                                        int64_t count) {                                        \
        signed_dot_##T(total, a, b, count, -1);                                                 \
    }                                                                                           \
    static void dot_conjugate_second_##T(void *total, const void *a, const void *b,             \
                                         int64_t count) {                                       \
        dot_conjugate_first_##T(total, b, a, count);                                            \
    }

REAL_DOT(float16, float32, float64, widen_float16)
REAL_DOT(bfloat16, float32, float64, widen_bfloat16)
REAL_DOT(float32, float32, float64, )
REAL_DOT(float64, float64, float64, )
INTEGER_DOT(uint8, int16)  // Only the low bits matter, so it serves int8 too.
INTEGER_DOT(int16, int16)
INTEGER_DOT(int32, int32)
INTEGER_DOT(int64, int64)
COMPLEX_DOT(complex64, float32)
COMPLEX_DOT(complex128, float64)

typedef union {
    int64 integer;
    double parts[2];
} Total;

enum { C, A, B, BIAS, ARRAYS };

typedef struct {
    Dot dot;
    DType total_dtype;
    Converter read_bias, write;
    int64_t depth, itemsize;
    Loop rows, columns;
    Walk batch;
} DotPlan;

INLINE void add_total(const DotPlan *plan, Total *total, Total other) {
    if (plan->total_dtype == INT64) {
        total->integer += other.integer;
    } else {
        total->parts[0] += other.parts[0], total->parts[1] += other.parts[1];
    }
}

typedef struct {
    const DotPlan *plan;
    const char *a, *b;
    Total *totals;
} LongDot;

static Status multiply_parts(const void *context, Range parts) {
    const LongDot *job = context;
    for (int64_t part = parts.begin; part < parts.end; part++) {
        int64_t offset = part * PART * job->plan->itemsize;
        job->totals[part] = (Total){.parts = {0, 0}};
        job->plan->dot(&job->totals[part], job->a + offset, job->b + offset,
                       smaller(PART, job->plan->depth - part * PART));
    }
    return DONE;
}

static Status add_long_dot(const DotPlan *plan, Total *total, const char *a, const char *b) {
    int64_t parts = divide_up(plan->depth, PART);
    LongDot job = {plan, a, b, scratch(SCRATCH_KERNEL, parts * sizeof(Total))};
    if (!job.totals) return OUT_OF_MEMORY;
    parallel_for(parts, grain_for(PART), multiply_parts, &job);
    for (int64_t part = 0; part < parts; part++) add_total(plan, total, job.totals[part]);
    return DONE;
}

// A task is a few rows of one matrix, which stay in the cache while the columns go by.
static Status multiply_rows(const void *context, Range tasks) {
    const Call *call = context;
    const DotPlan *plan = call->plan;
    int64_t each = divide_up(plan->rows.size, ROWS_AT_ONCE);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        Cursor cursor;
        seek(&cursor, &plan->batch, task / each);
        int64_t first = task % each * ROWS_AT_ONCE;
        int64_t rows = smaller(ROWS_AT_ONCE, plan->rows.size - first);
        const int64_t *down = plan->rows.strides;
        for (int64_t column = 0; column < plan->columns.size; column++) {
            char *at[ARRAYS];
            for (int i = 0; i < ARRAYS; i++) {
                at[i] = call->data[i] + cursor.offset[i] + first * down[i] +
                        column * plan->columns.strides[i];
            }
            Total totals[ROWS_AT_ONCE];
            memset(totals, 0, sizeof totals);
            if (call->data[BIAS])
                plan->read_bias((char *)totals, 0, sizeof(Total), at[BIAS], 0, down[BIAS], 1, rows);
            for (int64_t row = 0; row < rows; row++) {
                if (plan->depth <= PART) {
                    plan->dot(&totals[row], at[A] + row * down[A], at[B], plan->depth);
                } else if (add_long_dot(plan, &totals[row], at[A] + row * down[A], at[B]) != DONE) {
                    return OUT_OF_MEMORY;
                }
            }
            plan->write(at[C], 0, down[C], (char *)totals, 0, sizeof(Total), 1, rows);
        }
    }
    return DONE;
}

static Status multiply_all(const void *untyped, char *const *data) {
    const DotPlan *plan = untyped;
    int64_t tasks = plan->batch.count * divide_up(plan->rows.size, ROWS_AT_ONCE);
    int64_t work = smaller(plan->rows.size, ROWS_AT_ONCE) * plan->columns.size * (plan->depth + 16);
    return parallel_for(tasks, grain_for(work), multiply_rows, &(Call){plan, data});
}

Status multiply_by_dots(const Arguments *arguments, const Array *c, const Array *a, const Array *b,
                        const Array *bias) {
    static const Dot dots[DTYPE_COUNT] = {
        [UINT8] = dot_uint8,         [INT8] = dot_uint8,           [INT16] = dot_int16,
        [INT32] = dot_int32,         [INT64] = dot_int64,          [FLOAT16] = dot_float16,
        [BFLOAT16] = dot_bfloat16,   [FLOAT32] = dot_float32,      [FLOAT64] = dot_float64,
        [COMPLEX64] = dot_complex64, [COMPLEX128] = dot_complex128};
    // Bytes that are used many times are widened once.
    bool is_reused = smaller(c->shape[c->ndim - 2], c->shape[c->ndim - 1]) > 1;
    DType dtype = is_reused && (c->dtype == UINT8 || c->dtype == INT8) ? INT16 : c->dtype;
    DotPlan plan = {dots[dtype], is_complex(dtype)    ? COMPLEX128
                                 : is_floating(dtype) ? FLOAT64
                                                      : INT64};
    plan.read_bias = converter(c->dtype, plan.total_dtype);
    plan.write = converter(plan.total_dtype, c->dtype);
    if (!plan.dot || a->dtype != c->dtype || b->dtype != c->dtype) return DECLINED;

    Array stored;
    if (a->is_conjugate) {
        plan.dot =
            dtype == COMPLEX64 ? dot_conjugate_first_complex64 : dot_conjugate_first_complex128;
        assign(&stored, a), stored.is_conjugate = false, a = &stored;
    } else if (b->is_conjugate) {
        plan.dot =
            dtype == COMPLEX64 ? dot_conjugate_second_complex64 : dot_conjugate_second_complex128;
        assign(&stored, b), stored.is_conjugate = false, b = &stored;
    }

    // Only an operand whose runs are not contiguous is copied.
    Order along_rows = row_major(a->ndim), down_columns = with_innermost(b->ndim, b->ndim - 2);
    plan.depth = a->shape[a->ndim - 1], plan.itemsize = itemsize_of(dtype);
    bool a_is_dense = a->dtype == dtype && (plan.depth == 1 || a->strides[a->ndim - 1] == 1);
    bool b_is_dense = b->dtype == dtype && (plan.depth == 1 || b->strides[b->ndim - 2] == 1);
    Staging staging;
    start_staging(&staging, arguments);
    const Array *arrays[ARRAYS];
    arrays[C] = stage(&staging, c, WRITTEN, c->dtype, NULL);
    arrays[A] = stage(&staging, a, READ, dtype, a_is_dense ? NULL : &along_rows);
    arrays[B] = stage(&staging, b, READ, dtype, b_is_dense ? NULL : &down_columns);
    arrays[BIAS] = stage(&staging, bias, READ, c->dtype, NULL);

    plan.rows = loop_over(c, c->ndim - 2, arrays, ARRAYS), plan.rows.strides[B] = 0;
    plan.columns = loop_over(c, c->ndim - 1, arrays, ARRAYS), plan.columns.strides[A] = 0;
    Loops batch;
    loops_over(&batch, c, (1u << (c->ndim - 2)) - 1, arrays, ARRAYS);
    start_walk(&plan.batch);
    if (!extend_walk(&plan.batch, batch.items, batch.count)) return DECLINED;
    return run_staged(&staging, multiply_all, &plan);
}
