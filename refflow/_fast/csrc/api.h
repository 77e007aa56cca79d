// The interface that Python sees. cffi parses this file, so it holds only declarations.

// When an entry point returns DECLINED, another kernel or the reference computes the result.
// TOO_LARGE passes only between an entry point and slices.c.
typedef enum { DONE, OUT_OF_MEMORY, DECLINED, TOO_LARGE } Status;

// In the order in which refflow/core/tensor/dtypes.py makes them.
typedef enum {
    BOOL,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    INT8,
    INT16,
    INT32,
    INT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    COMPLEX32,
    COMPLEX64,
    COMPLEX128,
    DTYPE_COUNT
} DType;

// A message describes one call of a kernel: see message.c. Returns a `Status`.
enum { HEADER_WORDS = 6 };
int run_message(uintptr_t words);

// A program is a list of messages, whose arrays lie at offsets from the bases that each run is
// given. Returns the position of the first message that is not DONE, or else `end`.
int64_t run_program(const uintptr_t *messages, int64_t begin, int64_t end, const uintptr_t *bases);

void free_kept_blocks(void);

// The addresses of LAPACK's routines in its four precisions, s, d, c and z. Python fills them in.
enum { GETRF, POTRF, TRSM, TRSV, GEQRF, ORGQR, SYEVD, GESDD, GEEV, LAPACK_ROUTINES };
extern void *lapack_routines[LAPACK_ROUTINES][4];

// These read and set the number of LAPACK's own threads. They are NULL unless it is OpenBLAS.
extern int (*get_lapack_threads)(void);
extern void (*set_lapack_threads)(int count);

extern int uses_winograd;  // If not, every convolution is a direct sum.

// A function or a constant that kernels/ exports, as compiled for one instruction set.
typedef struct {
    const char *isa;
    const char *name;
    // A pointwise loop's signature (see pointwise.c). Empty for other exports.
    const char *signature;
    const void *address;
    int cost;  // The time that a pointwise loop takes for an element, in additions.
} Export;

const Export *find_export(const char *isa, const char *name);
const char *supported_isas(void);  // Separated by spaces, the best last.

enum { MAX_THREADS = 1024 };

int get_num_threads(void);
void set_num_threads(int count);
int count_running_workers(void);

enum { MAX_CONSTANTS = 3 };  // The most constants that a pointwise loop takes.
