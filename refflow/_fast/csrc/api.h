// Everything that Python sees. cffi parses this file, so it holds declarations and nothing else.

// A kernel that has DECLINED these values leaves its result for another to compute.
typedef enum { DONE, OUT_OF_MEMORY, DECLINED } Status;
typedef Status (*Kernel)(const void *plan, char *const *data);

Status run2(uintptr_t plan, uintptr_t first, uintptr_t second);
Status run3(uintptr_t plan, uintptr_t first, uintptr_t second, uintptr_t third);
Status run4(uintptr_t plan, uintptr_t first, uintptr_t second, uintptr_t third, uintptr_t fourth);
Status run(uintptr_t plan, const uintptr_t *addresses);

// In the order in which refflow/core/dtypes.py makes them.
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

extern int uses_winograd;  // If not, every convolution is a direct sum.

// Something that the kernels/ folder exports, as compiled for one instruction set.
typedef struct {
    const char *isa;
    const char *name;
    const char *signature;  // Of a pointwise loop: see pointwise.c. Empty for the rest.
    const void *address;
} Export;

const Export *find_export(const char *isa, const char *name);
const char *supported_isas(void);  // Separated by spaces, the best last.

enum { MAX_THREADS = 1024 };

int get_num_threads(void);
void set_num_threads(int count);
int count_running_workers(void);

enum { MAX_DIMS = 16, MAX_OPERANDS = 5, MAX_CONSTANTS = 3, TILE_SIZE = 1024 };

// Nested loops that step through several arrays at once. Dim 0 is the innermost.
typedef struct {
    int ndim;
    int64_t count;  // The product of the sizes.
    int64_t sizes[MAX_DIMS];
    int64_t strides[MAX_DIMS][MAX_OPERANDS];  // In bytes.
} Walk;

// Copies a rows x columns tile from one dtype to another. Strides are in bytes.
typedef void (*Converter)(char *to, int64_t to_row, int64_t to_column, const char *from,
                          int64_t from_row, int64_t from_column, int64_t rows, int64_t columns);

// How to reach a tile of one array.
typedef struct {
    Converter convert;  // To or from a dense buffer. NULL when the array can be used as it lies.
    int64_t row_stride, column_stride;  // In bytes.
    int64_t buffer_itemsize;
} Access;

typedef void (*PointwiseLoop)(char *const *data, int64_t count, const double *constants);

// The remaining plans are for float32, and their strides are in elements.
