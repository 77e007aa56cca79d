// A `Converter` for every pair of real dtypes, exported as "FROM_to_TO".
//
// These are the only loops that know about strides and mixed dtypes. The pointwise and reduction
// templates use them to bring awkward tiles into dense buffers, and `copy` is made of them alone.
#include "dtypes.h"

// What a stored element means, as a C number.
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

// How a C number is stored. A float reaches a small integer through a wide one, so that it wraps.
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

// A tile may be converted onto itself, but never onto a shifted copy of itself.
#define CONVERTER(From, To)                                                                     \
    static void From##_to_##To(char *to, int64_t to_row, int64_t to_column, const char *from,   \
                               int64_t from_row, int64_t from_column, int64_t rows,             \
                               int64_t columns) {                                               \
        for (int64_t row = 0; row < rows; row++, to += to_row, from += from_row) {              \
            To *target = (To *)to;                                                              \
            const From *source = (const From *)from;                                            \
            if (to_column == sizeof(To) && from_column == sizeof(From)) {                       \
                _Pragma("GCC ivdep") for (int64_t i = 0; i < columns; i++) {                    \
                    target[i] = WRITE_##To(READ_##From(source[i]));                             \
                }                                                                               \
            } else if (to_column == sizeof(To) && from_column == 0) {                           \
                To value = WRITE_##To(READ_##From(*source));                                    \
                for (int64_t i = 0; i < columns; i++) target[i] = value;                        \
            } else {                                                                            \
                for (int64_t i = 0; i < columns; i++) {                                         \
                    From value = *(const From *)(from + i * from_column);                       \
                    *(To *)(to + i * to_column) = WRITE_##To(READ_##From(value));               \
                    /* Keeps the compiler from vectorising this loop, at length and in vain. */ \
                    __asm__ volatile("");                                                       \
                }                                                                               \
            }                                                                                   \
        }                                                                                       \
    }                                                                                           \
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
