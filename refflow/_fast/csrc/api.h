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

// For dense arrays of (outer, length, inner), whose lines along the middle dim are independent.
typedef struct {
    Kernel kernel;
    int64_t outer, length, inner;
    int64_t kept;  // Of a sorted line's indices.
    int descending;
    double freedom;
} LinesPlan;

// The remaining plans are for float32, and their strides are in elements.

typedef struct {
    int64_t row, column;
} MatrixStrides;

// A window that slides along one dim.
typedef struct {
    int64_t input, output, size, stride, padding, dilation;
} Axis;

typedef struct {
    Kernel kernel;
    int64_t images, groups, input_channels, output_channels;  // Channels are per group.
    Axis axes[3];
} ConvolutionPlan;

// Outputs are activation(clamp(sums + bias + residual, low, high)). The residual lies as they do.
typedef struct {
    int has_bias, has_residual;
    float low, high;
    PointwiseLoop activation;  // Or NULL.
    double constants[MAX_CONSTANTS];
} Epilogue;

typedef struct {
    Kernel kernel;
    int64_t images, channels, filters;
    Axis axes[2];
    Epilogue epilogue;
} LayerPlan;

// The channels of a batch of images.
typedef struct {
    int64_t channels, height, width;
    int64_t image_stride, channel_stride, row_stride, column_stride;
} Maps;

typedef struct {
    Kernel kernel;
    int64_t images, top, left;  // The padding.
    Maps inputs, outputs;
    int64_t filter_stride, channel_stride;  // Of the weights, whose taps are dense.
    int flipped;
    Epilogue epilogue;  // Only of a layer, whose weights are packed as layer.c has them.
} WinogradPlan;

// Of a matrix in each head. The heads are numbered by two dims.
typedef struct {
    int64_t outer, inner, row, column;
} HeadStrides;

typedef struct {
    Kernel kernel;
    int64_t outer, inner, queries, keys, width, value_width;
    int64_t parts;  // Of a head. The kernel chooses them.
    float scale;
    int causal, mask_itemsize;  // 0 for no mask, 1 for bools, 4 for floats.
    HeadStrides result, query, key, value, mask, gradients[3];
} AttentionPlan;

typedef struct {
    Kernel kernel;
    int64_t steps, batch, width;
    int relu, has_bias;
} RecurrencePlan;

typedef struct {
    Kernel kernel;
    int64_t planes, channels;  // The channels are those that lie innermost: 1 if none do.
    Axis axes[3];
} PoolingPlan;

// Of an array of outer x size x inner elements.
typedef struct {
    Kernel kernel;
    int64_t outer, inputs, outputs, inner, taps;
} BlendPlan;

// A padded copy of a plane, and the sums over it that make a plane: see depthwise.c.
typedef struct {
    int64_t height, width, top, left, rows, phases, span, row_step;
} Canvas;

typedef struct {
    int64_t offset, weight;
} Tap;

typedef struct {
    int64_t first_tap, taps, rows, columns, origin, row_step, column_step;
} Pass;

typedef struct {
    Kernel kernel;
    int64_t images, channels;
    Axis axes[2];
    int transposed, has_bias;
    Canvas canvas;
    int64_t pass_count;
    const Pass *passes;
    const Tap *taps;
} DepthwisePlan;

typedef enum { REDUCE_NONE, REDUCE_SUM, REDUCE_MEAN } LossReduction;

typedef struct {
    Kernel kernel;
    int64_t samples, classes, ignored;
    MatrixStrides scores;
    LossReduction reduction;
    int has_weight;
} ClassLossPlan;

// The plans from here to `DrawPlan` are for any dtype, and their strides are in bytes.

typedef struct {
    Kernel kernel;
    const void *loop;
    int64_t size, stride;   // Of the dim that is indexed.
    int64_t lowest;         // The lowest index that is in range.
    int64_t shared, grain;  // The dim of the walk that threads share, and the least of it for one.
    Walk walk;
} IndexPlan;

typedef struct {
    Kernel kernel;
    int64_t count, found;
    int ndim;
    int64_t sizes[MAX_DIMS];
} NonzeroPlan;

typedef struct {
    Kernel kernel;
    const void *rule;
    Converter widen, narrow;  // For 16-bit floats. Otherwise NULL.
    int64_t tensors, itemsize;
    const int64_t *ends;  // Where each parameter would end, if all lay in a row.
    int has_buffer[3], nesterov;
} OptimizerPlan;

typedef struct {
    Kernel kernel;
    Converter store, reload;  // From the type that is drawn to the result's, and back.
    int64_t count, itemsize;
    int wide;  // Whether a draw takes two words.
    double scale, shift, first, beyond;
    int64_t low;
    uint64_t range;
} DrawPlan;

// For dense arrays of (samples, groups, channels, inner). A group's elements share statistics.
typedef struct {
    Kernel kernel;
    int64_t samples, groups, channels, inner;
    double eps;
    int is_centred, has_weight, has_bias;
} SampleNormPlan;

typedef struct {
    Kernel kernel;
    int64_t outer, channels, inner;
    double eps, momentum;
    int training, has_running, has_weight, has_bias;
} BatchNormPlan;
