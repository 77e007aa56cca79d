// A `Converter` for every pair of real dtypes, and the commonest with complex ones, exported as
// "FROM_to_TO".
//
// These are the only loops that know about strides and mixed dtypes. The pointwise and reduction
// templates use them to bring awkward tiles into dense buffers, and `copy` is made of them alone.
#include "dtypes.h"
#include "loops.h"
#include "transpose.h"

// Reads a stored element as a C number.
#define READ_boolean(x) ((x) != 0)
#define READ_uint8(x) (x)
#define READ_int8(x) (x)
#define READ_int16(x) (x)
#define READ_int32(x) (x)
#define READ_int64(x) (x)
#define READ_float16(x) widen_float16(x)
#define READ_bfloat16(x) widen_bfloat16(x)
#define READ_float32(x) (x)
#define READ_float64(x) (x)
#define READ_complex64(x) (x)
#define READ_complex128(x) (x)

// Stores a C number. A float is cast to a small integer through a wide one, so that it wraps.
#define WRITE_boolean(x) ((x) != 0)
#define WRITE_uint8(x) (int64)(x)
#define WRITE_int8(x) (int32)(x)
#define WRITE_int16(x) (int32)(x)
#define WRITE_int32(x) (x)
#define WRITE_int64(x) (x)
#define WRITE_float16(x) narrow_to_float16(x)
#define WRITE_bfloat16(x) narrow_to_bfloat16(x)
#define WRITE_float32(x) (x)
#define WRITE_float64(x) (x)
#define WRITE_complex64(x) (x)
#define WRITE_complex128(x) (x)

// Fast paths for some pairs of types. Each converts some leading elements, and returns their count.

#define IS(From, To, Source, Target) (!strcmp(#From "_" #To, #Source "_" #Target))

INLINE int64_t widen_halves(float *to, const float16 *from, int64_t count) {
    int64_t done = 0;
#ifdef __F16C__
    for (; done + 8 <= count; done += 8) {
        __builtin_prefetch(from + done + TILE_SIZE);
        _mm256_storeu_ps(to + done, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + done))));
    }
#endif
    return done;
}

INLINE int64_t narrow_to_halves(float16 *to, const float *from, int64_t count) {
    int64_t done = 0;
#ifdef __F16C__
    for (; done + 8 <= count; done += 8) {
        __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + done), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((void *)(to + done), halves);
    }
#endif
    return done;
}

INLINE int64_t widen_brain_floats(float *to, const bfloat16 *from, int64_t count) {
    int64_t done = 0;
#ifdef __AVX2__
    for (; done + 8 <= count; done += 8) {
        __builtin_prefetch(from + done + TILE_SIZE);
        __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(from + done)));
        _mm256_storeu_si256((void *)(to + done), _mm256_slli_epi32(bits, 16));
    }
#endif
    return done;
}

// Stops before a NaN, which this rounding might turn into a number.
INLINE int64_t narrow_to_brain_floats(bfloat16 *to, const float *from, int64_t count) {
    int64_t done = 0;
#ifdef __AVX2__
    typedef uint32_t Bits __attribute__((vector_size(32)));
    for (; done + 16 <= count; done += 16) {
        __m256 first = _mm256_loadu_ps(from + done), second = _mm256_loadu_ps(from + done + 8);
        if (_mm256_movemask_ps(_mm256_cmp_ps(first, second, _CMP_UNORD_Q))) break;
        Bits low = (Bits)first, high = (Bits)second;
        low = (low + 0x7fff + ((low >> 16) & 1)) >> 16;
        high = (high + 0x7fff + ((high >> 16) & 1)) >> 16;
        __m256i quarters = _mm256_packus_epi32((__m256i)low, (__m256i)high);
        _mm256_storeu_si256((void *)(to + done), _mm256_permute4x64_epi64(quarters, 0xd8));
    }
#endif
    return done;
}

enum { STAGE = 64 };

// Transposes a square whose rows have 16 bytes, by interleaving its halves log2(side) times.
#define TRANSPOSE_SQUARE(T, side, LOW, HIGH)                                                   \
    INLINE void transpose_##T(char *to, int64_t to_row, const char *from, int64_t from_row) {  \
        typedef T Row __attribute__((vector_size(16), aligned(1), may_alias));                 \
        Row rows[side], mixed[side];                                                           \
        UNROLLED for (int i = 0; i < side; i++) rows[i] = *(const Row *)(from + i * from_row); \
        UNROLLED for (int done = 1; done < side; done *= 2) {                                  \
            UNROLLED for (int i = 0; i < side / 2; i++) {                                      \
                mixed[2 * i] = SHUFFLE(Row, rows[i], rows[i + side / 2], LOW);                 \
                mixed[2 * i + 1] = SHUFFLE(Row, rows[i], rows[i + side / 2], HIGH);            \
            }                                                                                  \
            UNROLLED for (int i = 0; i < side; i++) rows[i] = mixed[i];                        \
        }                                                                                      \
        UNROLLED for (int i = 0; i < side; i++) * (Row *)(to + i * to_row) = rows[i];          \
    }

#define PAIR_OF_16(lane) lane, lane + 16
#define PAIR_OF_8(lane) lane, lane + 8
TRANSPOSE_SQUARE(int8, 16, EIGHT_LANES(PAIR_OF_16, 0), EIGHT_LANES(PAIR_OF_16, 8))
TRANSPOSE_SQUARE(int16, 8, FOUR_LANES(PAIR_OF_8, 0), FOUR_LANES(PAIR_OF_8, 4))

// Copies a transposed tile. It goes through a dense buffer, because the cache lines of either side
// may all map to the same few cache sets.
INLINE void transpose(char *to, int64_t to_row, const char *from, int64_t from_column, int64_t rows,
                      int64_t columns, int size) {
    _Alignas(CACHE_LINE) char stage[STAGE * STAGE * sizeof(int64)];
    int64_t column = 0;
    for (int side = 16 / size; size <= 2 && rows >= side && column + side <= columns;
         column += side) {
        for (int64_t next = 0; next < rows; next += side) {
            int64_t row = smaller(next, rows - side);  // The last square overlaps the one before.
            (size == 1 ? transpose_int8 : transpose_int16)(
                stage + (row * STAGE + column) * size, STAGE * size,
                from + column * from_column + row * size, from_column);
        }
    }
    for (; size == 4 && column + 4 <= columns; column += 4) {
        const char *source = from + column * from_column;
        float *target = (float *)stage + column;
        int64_t row = 0;
        for (; row + 4 <= rows; row += 4) {
            transpose_4x4(target + row * STAGE, STAGE, (const float *)source + row,
                          from_column / 4);
        }
        for (; row < rows; row++) {
            for (int i = 0; i < 4; i++)
                memcpy(target + row * STAGE + i, source + i * from_column + row * 4, 4);
        }
    }
    for (; size == 8 && rows % 2 == 0 && from_column % 8 == 0 && column + 2 <= columns;
         column += 2) {
        for (int64_t row = 0; row < rows; row += 2) {
            transpose_2x2(stage + (row * STAGE + column) * 8, STAGE,
                          from + column * from_column + row * 8, from_column / 8);
        }
    }
    for (; column < columns; column++) {
        _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; row++) {
            memcpy(stage + (row * STAGE + column) * size, from + column * from_column + row * size,
                   size);
            __asm__ volatile("");
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        if (columns == STAGE) {
            for (int done = 0; done < STAGE * size; done += sizeof(Vector)) {
                store((float *)(to + row * to_row + done),
                      load((float *)(stage + row * STAGE * size + done)));
            }
        } else {
            memcpy(to + row * to_row, stage + row * STAGE * size, columns * size);
        }
    }
}

enum { LOW_TILE = 16 };

// Transposes into a few rows, whose cache lines do not compete. It returns how many columns it did.
static int64_t transpose_strip(char *to, int64_t to_row, const char *from, int64_t from_column,
                               int64_t rows, int64_t columns, int size) {
    int64_t done = 0;
    for (; size == 4 && done + LANES <= columns; done += LANES) {
        for (int i = 0; i < LANES; i++)
            __builtin_prefetch(from + (done + i) * from_column + CACHE_LINE);
        for (int64_t row = 0; row < rows; row += 4) {
            Vector four[4];
            read_four(four, (const float *)(from + done * from_column) + row, from_column / 4);
            for (int i = 0; i < 4; i++) store((float *)(to + (row + i) * to_row) + done, four[i]);
        }
    }
    for (; size == 8 && done + 2 <= columns; done += 2) {
        for (int64_t row = 0; row < rows; row += 2) {
            transpose_2x2(to + row * to_row + done * 8, to_row / 8,
                          from + done * from_column + row * 8, from_column / 8);
        }
    }
    return done;
}

enum { WORTH_PREFETCHING = 4096, READ_AHEAD = 2048 };  // In bytes.

// Moves at least 32 bytes. For copies larger than the cache, this is faster than the string
// instruction that memmove uses.
INLINE void move_bytes(char *to, const char *from, int64_t count, bool prefetches) {
    typedef char Bytes
        __attribute__((vector_size(sizeof(Vector) < 32 ? 16 : 32), aligned(1), may_alias));
    int64_t done = 0;
    for (; done + CACHE_LINE <= count; done += CACHE_LINE) {
        if (prefetches) {
            __builtin_prefetch(from + done + READ_AHEAD);
            __builtin_prefetch(to + done + READ_AHEAD, 1);
        }
        for (int at = 0; at < CACHE_LINE; at += sizeof(Bytes)) {
            *(Bytes *)(to + done + at) = *(const Bytes *)(from + done + at);
        }
    }
    for (; done < count; done += sizeof(Bytes)) {
        int64_t at = smaller(done, count - sizeof(Bytes));  // The last overlaps the one before.
        *(Bytes *)(to + at) = *(const Bytes *)(from + at);
    }
}

// Moves rows of `size` to 2 `size` bytes each, as a head and a tail that may overlap.
INLINE void move_short_rows(char *to, int64_t to_row, const char *from, int64_t from_row,
                            int64_t rows, int64_t bytes, int size) {
    for (; rows > 0; rows--, to += to_row, from += from_row) {
        char head[32], tail[32];
        memcpy(head, from, size), memcpy(tail, from + bytes - size, size);
        memcpy(to, head, size), memcpy(to + bytes - size, tail, size);
    }
}

// Moves contiguous rows of at least two bytes.
static __attribute__((noinline)) void move_rows(char *to, int64_t to_row, const char *from,
                                                int64_t from_row, int64_t rows, int64_t bytes) {
    if (bytes < 4) return move_short_rows(to, to_row, from, from_row, rows, bytes, 2);
    if (bytes < 8) return move_short_rows(to, to_row, from, from_row, rows, bytes, 4);
    if (bytes < 16) return move_short_rows(to, to_row, from, from_row, rows, bytes, 8);
    if (bytes <= 32) return move_short_rows(to, to_row, from, from_row, rows, bytes, 16);
    for (; rows > 0; rows--, to += to_row, from += from_row) {
        move_bytes(to, from, bytes, bytes >= WORTH_PREFETCHING);
    }
}

enum { NARROW_TILE = 6 };

INLINE void swap(int64_t *a, int64_t *b) {
    int64_t first = *a;
    *a = *b, *b = first;
}

// A tile may be converted onto itself, but never onto a shifted copy of itself.
#define CONVERTER(From, To)                                                                       \
    static void From##_to_##To(char *to, int64_t to_row, int64_t to_column, const char *from,     \
                               int64_t from_row, int64_t from_column, int64_t rows,               \
                               int64_t columns) {                                                 \
        bool is_move = !strcmp(#From, #To);                                                       \
        if (is_move && to_column == sizeof(To) && from_row == sizeof(To) &&                       \
            from_column > from_row && rows == LOW_TILE && from_column % sizeof(To) == 0) {        \
            int64_t done =                                                                        \
                transpose_strip(to, to_row, from, from_column, rows, columns, sizeof(To));        \
            to += done * to_column, from += done * from_column, columns -= done;                  \
        }                                                                                         \
        if (is_move && sizeof(To) <= 8 && to_column == sizeof(To) && from_row == sizeof(To) &&    \
            from_column > from_row && rows > 1 && rows <= STAGE && columns >= 8 &&                \
            (columns <= STAGE || rows >= 4)) {                                                    \
            for (int64_t done = 0; done < columns; done += STAGE) {                               \
                transpose(to + done * to_column, to_row, from + done * from_column, from_column,  \
                          rows, smaller(STAGE, columns - done), sizeof(To));                      \
            }                                                                                     \
            return;                                                                               \
        }                                                                                         \
        if (is_move && columns > 1 && to_column == sizeof(To) && from_column == sizeof(To)) {     \
            return move_rows(to, to_row, from, from_row, rows, columns * sizeof(To));             \
        }                                                                                         \
        if (columns <= NARROW_TILE && rows > columns) { /* The longer loop goes inside. */        \
            swap(&rows, &columns), swap(&to_row, &to_column), swap(&from_row, &from_column);      \
        }                                                                                         \
        for (int64_t row = 0; row < rows; row++, to += to_row, from += from_row) {                \
            To *target = (To *)to;                                                                \
            const From *source = (const From *)from;                                              \
            if (to_column == sizeof(To) && from_column == sizeof(From)) {                         \
                int64_t done = 0;                                                                 \
                if (IS(From, To, float16, float32))                                               \
                    done = widen_halves((void *)to, (void *)from, columns);                       \
                if (IS(From, To, float32, float16))                                               \
                    done = narrow_to_halves((void *)to, (void *)from, columns);                   \
                if (IS(From, To, bfloat16, float32))                                              \
                    done = widen_brain_floats((void *)to, (void *)from, columns);                 \
                if (IS(From, To, float32, bfloat16))                                              \
                    done = narrow_to_brain_floats((void *)to, (void *)from, columns);             \
                _Pragma("GCC ivdep") for (int64_t i = done; i < columns; i++) {                   \
                    target[i] = WRITE_##To(READ_##From(source[i]));                               \
                }                                                                                 \
            } else if (is_move && to_column == sizeof(To) && -from_column == sizeof(From)) {      \
                _Pragma("GCC ivdep") for (int64_t i = 0; i < columns; i++) {                      \
                    target[i] = WRITE_##To(READ_##From(source[-i]));                              \
                }                                                                                 \
            } else if ((is_move || !strcmp(#From, "float32")) && to_column == sizeof(To) &&       \
                       from_column == 2 * sizeof(From)) {                                         \
                _Pragma("GCC ivdep") for (int64_t i = 0; i < columns; i++) { /* Complex parts. */ \
                    target[i] = WRITE_##To(READ_##From(source[2 * i]));                           \
                }                                                                                 \
            } else if (to_column == sizeof(To) && from_column == 0) {                             \
                To value = WRITE_##To(READ_##From(*source));                                      \
                for (int64_t i = 0; i < columns; i++) target[i] = value;                          \
            } else {                                                                              \
                _Pragma("GCC unroll 4") for (int64_t i = 0; i < columns; i++) {                   \
                    From value = *(const From *)(from + i * from_column);                         \
                    *(To *)(to + i * to_column) = WRITE_##To(READ_##From(value));                 \
                    /* Keeps the compiler from vectorising this loop, at length and in vain. */   \
                    __asm__ volatile("");                                                         \
                }                                                                                 \
            }                                                                                     \
        }                                                                                         \
    }                                                                                             \
    EXPORT(From##_to_##To)

#define CONVERTERS_FROM(From) \
    CONVERTER(From, boolean)  \
    CONVERTER(From, uint8)    \
    CONVERTER(From, int8)     \
    CONVERTER(From, int16)    \
    CONVERTER(From, int32)    \
    CONVERTER(From, int64)    \
    CONVERTER(From, float16)  \
    CONVERTER(From, bfloat16) \
    CONVERTER(From, float32)  \
    CONVERTER(From, float64)

CONVERTERS_FROM(boolean)
CONVERTERS_FROM(uint8)
CONVERTERS_FROM(int8)
CONVERTERS_FROM(int16)
CONVERTERS_FROM(int32)
CONVERTERS_FROM(int64)
CONVERTERS_FROM(float16)
CONVERTERS_FROM(bfloat16)
CONVERTERS_FROM(float32)
CONVERTERS_FROM(float64)

CONVERTER(uint8, complex64)
CONVERTER(int64, complex64)
CONVERTER(bfloat16, complex64)
CONVERTER(float32, complex64)
CONVERTER(float64, complex64)
CONVERTER(float64, complex128)
CONVERTER(float32, complex128)
CONVERTER(complex64, complex128)
CONVERTER(complex128, complex64)
CONVERTER(complex128, complex128)
CONVERTER(complex64, float32)
CONVERTER(complex128, float64)
CONVERTER(complex64, boolean)
CONVERTER(complex128, boolean)

#define ROW(From)                                                                                  \
    [BOOL] = From##_to_boolean, [UINT8] = From##_to_uint8, [INT8] = From##_to_int8,                \
    [INT16] = From##_to_int16, [INT32] = From##_to_int32, [INT64] = From##_to_int64,               \
    [FLOAT16] = From##_to_float16, [BFLOAT16] = From##_to_bfloat16, [FLOAT32] = From##_to_float32, \
    [FLOAT64] = From##_to_float64

Converter converter(DType from, DType to) {
    static const Converter table[DTYPE_COUNT][DTYPE_COUNT] = {
        [BOOL] = {ROW(boolean)},
        [UINT8] = {ROW(uint8), [COMPLEX64] = uint8_to_complex64},
        [INT8] = {ROW(int8)},
        [INT16] = {ROW(int16)},
        [INT32] = {ROW(int32)},
        [INT64] = {ROW(int64), [COMPLEX64] = int64_to_complex64},
        [FLOAT16] = {ROW(float16)},
        [BFLOAT16] = {ROW(bfloat16), [COMPLEX64] = bfloat16_to_complex64},
        [FLOAT32] = {ROW(float32), [COMPLEX64] = float32_to_complex64,
                     [COMPLEX128] = float32_to_complex128},
        [FLOAT64] = {ROW(float64), [COMPLEX64] = float64_to_complex64,
                     [COMPLEX128] = float64_to_complex128},
        [COMPLEX64] = {[BOOL] = complex64_to_boolean,
                       [FLOAT32] = complex64_to_float32,
                       [COMPLEX128] = complex64_to_complex128},
        [COMPLEX128] = {[BOOL] = complex128_to_boolean,
                        [FLOAT64] = complex128_to_float64,
                        [COMPLEX64] = complex128_to_complex64,
                        [COMPLEX128] = complex128_to_complex128},
    };
    // A plain copy moves integers, which leaves NaNs unchanged and serves every dtype of that size.
    static const DType integers[] = {[1] = INT8, [2] = INT16, [4] = INT32, [8] = INT64};
    if (from == to && itemsize_of(from) <= 8) from = to = integers[itemsize_of(from)];
    return table[from][to];
}

// Conjugates while it converts. `From` and `To` are the types of the parts.
#define CONJUGATOR(From, To)                                                                     \
    static void conjugate_##From##_to_##To(char *to, int64_t to_row, int64_t to_column,          \
                                           const char *from, int64_t from_row,                   \
                                           int64_t from_column, int64_t rows, int64_t columns) { \
        for (int64_t row = 0; row < rows; row++, to += to_row, from += from_row) {               \
            bool is_dense = to_column == 2 * sizeof(To) && from_column == 2 * sizeof(From);      \
            _Pragma("GCC ivdep") for (int64_t i = 0; i < (is_dense ? 2 * columns : 0); i += 2) { \
                ((To *)to)[i] = ((const From *)from)[i];                                         \
                ((To *)to)[i + 1] = -((const From *)from)[i + 1];                                \
            }                                                                                    \
            for (int64_t i = 0; !is_dense && i < columns; i++) {                                 \
                const From *source = (const From *)(from + i * from_column);                     \
                To *target = (To *)(to + i * to_column);                                         \
                target[0] = source[0], target[1] = -source[1];                                   \
            }                                                                                    \
        }                                                                                        \
    }

CONJUGATOR(float32, float32)
CONJUGATOR(float32, float64)
CONJUGATOR(float64, float32)
CONJUGATOR(float64, float64)

Converter reader(const Array *from, DType to) {
    static const Converter conjugators[2][2] = {
        {conjugate_float32_to_float32, conjugate_float32_to_float64},
        {conjugate_float64_to_float32, conjugate_float64_to_float64}};
    if (!is_complex(from->dtype) || !is_complex(to) || !from->is_conjugate)
        return converter(from->dtype, to);
    if (from->dtype == COMPLEX32 || to == COMPLEX32) return NULL;
    return conjugators[from->dtype == COMPLEX128][to == COMPLEX128];
}
