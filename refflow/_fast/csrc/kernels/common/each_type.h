// Includes the file named by KERNELS once for each type that kernels compute in. It sees the type
// as T, and also BOOLEAN, FLOATING, LOWEST and HIGHEST. 16-bit floats are computed in float32.

// Any byte but 0 is a true bool. Kernels compute with 0 and 1, and write only those.
#define VALUE(x) (BOOLEAN ? (x) != 0 : (x))

#define BOOLEAN 1
#define FLOATING 0

#define T boolean
#define LOWEST 0
#define HIGHEST 1
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#undef BOOLEAN
#define BOOLEAN 0

#define T uint8
#define LOWEST 0
#define HIGHEST UINT8_MAX
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#define T int8
#define LOWEST INT8_MIN
#define HIGHEST INT8_MAX
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#define T int16
#define LOWEST INT16_MIN
#define HIGHEST INT16_MAX
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#define T int32
#define LOWEST INT32_MIN
#define HIGHEST INT32_MAX
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#define T int64
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#include KERNELS
#undef T
#undef LOWEST
#undef HIGHEST

#undef FLOATING
#define FLOATING 1
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY

#define T float32
#include KERNELS
#undef T

#define T float64
#include KERNELS
#undef T
