// Operands of a float32 product that stay in 16 bits. They are widened a block at a time while they
// are packed, or in registers when the other operand is only a few vectors.
#pragma once

#include "gemm.h"
#include "kernels/common/dtypes.h"
#include "kernels/common/loops.h"

INLINE Vector load_halves(const uint16_t *from, DType dtype) {
#if VECTOR_BYTES == 64
    __m256i halves = _mm256_loadu_si256((const void *)from);
    if (dtype == FLOAT16) return _mm512_cvtph_ps(halves);
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
#elif VECTOR_BYTES == 32
    __m128i halves = _mm_loadu_si128((const void *)from);
    if (dtype == FLOAT16) return _mm256_cvtph_ps(halves);
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
#elif defined(NEON)
    if (dtype == FLOAT16) return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
    return (Vector)vshll_n_u16(vld1_u16(from), 16);
#else
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#define WIDENED(lane) widen_float16(from[lane])
    if (dtype == FLOAT16) return (Vector){LIST_LANES(WIDENED)};
    return (Vector)(__builtin_convertvector(*(const Halves *)from, IntVector) << 16);
#endif
}

// Widens a block into `memory`, in the order in which it lies, and returns it as a matrix.
static Matrix widen_block(float *memory, const HalfMatrix *from, Range rows, Range columns) {
    bool is_by_rows = from->column_stride == 1;
    int64_t runs = length(is_by_rows ? rows : columns), run = length(is_by_rows ? columns : rows);
    int64_t stride = is_by_rows ? from->row_stride : from->column_stride, pitch = run + LANES;
    const uint16_t *line =
        from->data + rows.begin * from->row_stride + columns.begin * from->column_stride;
    for (float *to = memory; to < memory + runs * pitch; to += pitch, line += stride) {
        int64_t i = 0;
        for (; i + LANES <= run; i += LANES) {
            __builtin_prefetch(line + 2 * stride + i);
            store(to + i, from->dtype == FLOAT16 ? load_halves(line + i, FLOAT16)
                                                 : load_halves(line + i, BFLOAT16));
        }
        for (; i < run; i++)
            to[i] = (from->dtype == FLOAT16 ? widen_float16 : widen_bfloat16)(line[i]);
    }
    return is_by_rows ? (Matrix){memory, pitch, 1} : (Matrix){memory, 1, pitch};
}

// How many floats `widen_block` needs.
INLINE int64_t widened_size(int64_t rows, int64_t columns) {
    return (rows + LANES) * (columns + LANES);
}

enum { STREAMED_ROWS = 4, STREAMED_COLUMNS = 2, HALVES_AHEAD = 1024 };

// Multiplies STREAMED_ROWS rows of A, which lie `gap` rows apart, by a few columns of B. So each is
// a long run of memory from one call to the next, which is how the processor prefetches best.
INLINE void stream_rows(const Product *product, int64_t row, int64_t gap, int rows, int64_t column,
                        int columns, DType dtype) {
    const HalfMatrix *a = &product->half_a;
    const uint16_t *first = a->data + row * a->row_stride;
    const float *b = product->b.data + column * product->b.column_stride;
    int64_t depth = product->depth, k = 0, step = gap * a->row_stride;
    Vector sums[STREAMED_ROWS][STREAMED_COLUMNS][2] = {0};
    for (; k + 2 * LANES <= depth; k += 2 * LANES) {
        UNROLLED for (int i = 0; i < rows; i++) {
            __builtin_prefetch(first + i * step + k + HALVES_AHEAD);
            UNROLLED for (int half = 0; half < 2; half++) {
                Vector weights = load_halves(first + i * step + k + half * LANES, dtype);
                UNROLLED for (int j = 0; j < columns; j++) {
                    sums[i][j][half] +=
                        weights * load(b + j * product->b.column_stride + k + half * LANES);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < columns; j++) {
            float sum = sum_lanes(sums[i][j][0] + sums[i][j][1]);
            for (int64_t at = k; at < depth; at++) {
                uint16_t weight = first[i * step + at];
                sum += (dtype == FLOAT16 ? widen_float16(weight) : widen_bfloat16(weight)) *
                       b[j * product->b.column_stride + at];
                __asm__ volatile("");  // Too short to be worth vectorising.
            }
            if (product->addend.data)
                sum += *submatrix(product->addend, row + i * gap, column + j).data;
            *submatrix(product->c, row + i * gap, column + j).data = sum;
        }
    }
}

INLINE void stream_columns(const Product *product, int64_t row, int64_t gap, int rows,
                           DType dtype) {
    int64_t column = 0;
    for (; column + STREAMED_COLUMNS <= product->columns; column += STREAMED_COLUMNS) {
        stream_rows(product, row, gap, rows, column, STREAMED_COLUMNS, dtype);
    }
    if (column < product->columns) stream_rows(product, row, gap, rows, column, 1, dtype);
}

INLINE void stream_matrix(const Product *product, Range rows, DType dtype) {
    int64_t gap = length(rows) / STREAMED_ROWS;
    for (int64_t row = rows.begin; row < rows.begin + gap; row++) {
        stream_columns(product, row, gap, STREAMED_ROWS, dtype);
    }
    for (int64_t row = rows.begin + gap * STREAMED_ROWS; row < rows.end; row++) {
        stream_columns(product, row, 0, 1, dtype);
    }
}

// Computes some rows of C, if the product is bound by reading a 16-bit A, as in decoding.
static bool multiply_by_streaming(const Product *product, Range rows) {
    if (!product->half_a.data || product->half_a.column_stride != 1 || product->half_b.data ||
        product->b.row_stride != 1 || product->columns > smaller(8, PANEL_WIDTH)) {
        return false;
    }
    product->half_a.dtype == FLOAT16 ? stream_matrix(product, rows, FLOAT16)
                                     : stream_matrix(product, rows, BFLOAT16);
    return true;
}
