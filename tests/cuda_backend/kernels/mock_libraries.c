// The few functions of cuBLAS and cuDNN that refflow calls, as plain loops on the host.
//
// They follow our own reading of NVIDIA's interfaces, so they catch a slip in an argument's place,
// a stride or a transpose, but not a misreading. They take float32, float64 and bfloat16.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The tests set the first two, and read the others.
int mock_status;     // of the functions that compute
int mock_uses_tf32;  // whatever it is asked
int mock_calls, mock_handles;
void *mock_stream;

enum { BLAS_INVALID_VALUE = 7, DNN_BAD_PARAM = 2000, WORKSPACE_BYTES = 96 };

static void *driver(const char *name, int version) {
    int (*find)(const char *, void **, int, uint64_t, void *) =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    void *function = NULL;
    find(name, &function, version, 0, NULL);
    return function;
}

static void transfer(const char *name, void *to, const void *from, size_t bytes) {
    int (*copy)(void *, const void *, size_t, void *) = driver(name, 3020);
    int (*wait)(void *) = driver("cuStreamSynchronize", 2000);
    if (copy(to, from, bytes, mock_stream) || wait(mock_stream)) abort();
}

// An element's size tells its type.
static double *download(const void *from, size_t count, int size, int as_tf32) {
    char *raw = malloc(count * size);
    double *values = malloc(count * sizeof *values);
    transfer("cuMemcpyDtoHAsync", raw, from, count * size);
    for (size_t i = 0; i < count; i++) {
        union {
            uint32_t bits;
            float value;
        } single = {size == 2 ? (uint32_t)((uint16_t *)raw)[i] << 16 : ((uint32_t *)raw)[i]};
        if (as_tf32 || mock_uses_tf32) single.bits &= ~0x1fffu;
        values[i] = size == 8 ? ((double *)raw)[i] : single.value;
    }
    free(raw);
    return values;
}

static void upload(void *to, double *values, size_t count, int size) {
    char *raw = malloc(count * size);
    for (size_t i = 0; i < count; i++) {
        float single = values[i];
        uint32_t bits;
        memcpy(&bits, &single, 4);
        uint16_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        memcpy(raw + i * size,
               size == 8   ? (void *)&values[i]
               : size == 4 ? (void *)&single
                           : &rounded,
               size);
    }
    transfer("cuMemcpyHtoDAsync", to, raw, count * size);
    free(raw), free(values);
}

static double scalar(const void *at, int size) { return size == 8 ? *(double *)at : *(float *)at; }

typedef struct {
    int math;
} Handle;

static int create(Handle **handle) {
    return mock_handles++, !(*handle = calloc(1, sizeof **handle));
}

int cublasCreate_v2(Handle **handle) { return create(handle); }
int cublasSetStream_v2(Handle *handle, void *stream) { return mock_stream = stream, !handle; }
int cublasSetMathMode(Handle *handle, int math) { return handle->math = math, 0; }

int cublasGemmStridedBatchedEx(Handle *handle, int turn_a, int turn_b, int m, int n, int k,
                               const void *alpha, const void *A, int type_a, int lda,
                               long long step_a, const void *B, int type_b, int ldb,
                               long long step_b, const void *beta, void *C, int type, int ldc,
                               long long step_c, int batches, int compute, int algorithm) {
    int size = type == 0 ? 4 : type == 1 ? 8 : 2;
    int height_a = turn_a ? k : m, height_b = turn_b ? n : k;
    if (type_a != type || type_b != type || (size == 2 && type != 14) || algorithm != -1 ||
        lda < height_a || ldb < height_b || ldc < m || handle->math != 16 ||
        compute != (size == 8   ? 70
                    : size == 4 ? 69
                                : 68)) {
        return BLAS_INVALID_VALUE;
    }
    if (mock_calls++, mock_status) return mock_status;
    size_t count = (batches - 1) * step_c + (n - 1) * ldc + m;
    double *a =
        download(A, (batches - 1) * step_a + ((turn_a ? m : k) - 1) * lda + height_a, size, 0);
    double *b =
        download(B, (batches - 1) * step_b + ((turn_b ? k : n) - 1) * ldb + height_b, size, 0);
    double *c = download(C, count, size, 0), kept = scalar(beta, size);
    for (int index = 0; index < batches * m * n; index++) {
        int batch = index / (m * n), i = index % m, j = index / m % n;
        double sum = 0, *to = &c[batch * step_c + j * ldc + i];
        for (int l = 0; l < k; l++) {
            sum += a[batch * step_a + (turn_a ? i * lda + l : l * lda + i)] *
                   b[batch * step_b + (turn_b ? l * ldb + j : j * ldb + l)];
        }
        *to = scalar(alpha, size) * sum + (kept ? kept * *to : 0);
    }
    free(a), free(b), upload(C, c, count, size);
    return 0;
}

typedef struct {
    int is_filter, size, ndim, count, dims[5], strides[5];
} Tensor;
typedef struct {
    int rank, groups, math, padding[3], stride[3], dilation[3];
} Convolution;

size_t cudnnGetVersion(void) { return 91300; }
int cudnnCreate(Handle **handle) { return create(handle); }
int cudnnSetStream(Handle *handle, void *stream) { return mock_stream = stream, !handle; }

#define DESCRIPTOR(kind, Type)                                                                     \
    int cudnnCreate##kind##Descriptor(Type **made) { return !(*made = calloc(1, sizeof **made)); } \
    int cudnnDestroy##kind##Descriptor(Type *made) { return free(made), 0; }
DESCRIPTOR(Tensor, Tensor)
DESCRIPTOR(Filter, Tensor)
DESCRIPTOR(Convolution, Convolution)

int cudnnSetTensorNdDescriptor(Tensor *t, int type, int ndim, const int *dims, const int *strides) {
    if (ndim < 4 || ndim > 5 || (type > 1 && type != 9)) return DNN_BAD_PARAM;
    t->size = type == 0 ? 4 : type == 1 ? 8 : 2, t->ndim = ndim, t->count = 1;
    for (int i = 0; i < ndim; i++) t->count *= t->dims[i] = dims[i], t->strides[i] = strides[i];
    return 0;
}

int cudnnSetFilterNdDescriptor(Tensor *t, int type, int is_nhwc, int ndim, const int *dims) {
    int strides[5], step = is_nhwc ? dims[1] : 1;
    for (int i = ndim - 1; i > 1; i--) strides[i] = step, step *= dims[i];
    strides[1] = is_nhwc ? 1 : step, strides[0] = is_nhwc ? step : step * dims[1];
    t->is_filter = 1;
    return cudnnSetTensorNdDescriptor(t, type, ndim, dims, strides);
}

int cudnnSetConvolutionNdDescriptor(Convolution *c, int rank, const int *padding, const int *stride,
                                    const int *dilation, int mode, int compute) {
    if (rank < 2 || mode != 1 || compute > 1) return DNN_BAD_PARAM;
    c->rank = rank, c->groups = 1;
    for (int i = 0; i < rank; i++) {
        c->padding[i] = padding[i], c->stride[i] = stride[i], c->dilation[i] = dilation[i];
    }
    return 0;
}

int cudnnSetConvolutionGroupCount(Convolution *c, int groups) { return c->groups = groups, 0; }
int cudnnSetConvolutionMathType(Convolution *c, int math) { return c->math = math, 0; }

enum { X, W, Y };

static int mismatch(Tensor *const t[3], const Convolution *c) {
    int wrong = t[X]->is_filter || !t[W]->is_filter || t[Y]->is_filter;
    wrong |= t[X]->dims[1] != t[W]->dims[1] * c->groups || t[Y]->dims[1] != t[W]->dims[0];
    for (int i = 0; i < c->rank; i++) {
        int room = t[X]->dims[2 + i] + 2 * c->padding[i] - (t[W]->dims[2 + i] - 1) * c->dilation[i];
        wrong |= t[Y]->dims[2 + i] != 1 + (room - 1) / c->stride[i];
    }
    return wrong ? DNN_BAD_PARAM : 0;
}

// Each product of an element of x with one of w belongs to one of y. Two of them make the third.
static int convolve(Tensor *const t[3], void *const at[3], int result, const Convolution *c,
                    const void *alpha, const void *beta) {
    if (mismatch(t, c)) return DNN_BAD_PARAM;
    if (mock_calls++, mock_status) return mock_status;
    int size = t[X]->size, channels = t[W]->dims[1], per_filter = t[W]->count / t[W]->dims[0];
    double *v[3], kept = scalar(beta, size);
    for (int i = 0; i < 3; i++)
        v[i] = download(at[i], t[i]->count, size, size == 4 && c->math != 3);
    for (int i = 0; i < t[result]->count; i++) v[result][i] = kept ? kept * v[result][i] : 0;
    for (long index = 0; index < (long)t[Y]->count * per_filter; index++) {
        int output = index / per_filter, tap = index % per_filter, in[3] = {0}, is_inside = 1;
        for (int i = c->rank - 1, d = i + 2; i >= 0; i--, d--) {
            int o = output % t[Y]->dims[d], k = tap % t[W]->dims[d];
            int place = o * c->stride[i] + k * c->dilation[i] - c->padding[i];
            is_inside &= place >= 0 && place < t[X]->dims[d];
            in[X] += place * t[X]->strides[d], in[W] += k * t[W]->strides[d],
                in[Y] += o * t[Y]->strides[d];
            output /= t[Y]->dims[d], tap /= t[W]->dims[d];
        }
        int filter = output % t[Y]->dims[1], image = output / t[Y]->dims[1];
        int group = filter / (t[Y]->dims[1] / c->groups);
        in[X] += image * t[X]->strides[0] + (group * channels + tap) * t[X]->strides[1];
        in[W] += filter * t[W]->strides[0] + tap * t[W]->strides[1];
        in[Y] += image * t[Y]->strides[0] + filter * t[Y]->strides[1];
        int one = (result + 1) % 3, other = (result + 2) % 3;
        if (is_inside)
            v[result][in[result]] += scalar(alpha, size) * v[one][in[one]] * v[other][in[other]];
    }
    upload(at[result], v[result], t[result]->count, size);
    free(v[(result + 1) % 3]), free(v[(result + 2) % 3]);
    return 0;
}

#define DIRECTION(name, first, second, third)                                                  \
    int cudnnGet##name##WorkspaceSize(Handle *handle, Tensor *a, Tensor *b, Convolution *c,    \
                                      Tensor *result, int algorithm, size_t *bytes) {          \
        Tensor *t[3] = {[first] = a, [second] = b, [third] = result};                          \
        return *bytes = WORKSPACE_BYTES,                                                       \
               !handle || algorithm != 1 ? DNN_BAD_PARAM : mismatch(t, c);                     \
    }                                                                                          \
    int cudnn##name(Handle *handle, const void *alpha, Tensor *a, void *at_a, Tensor *b,       \
                    void *at_b, Convolution *c, int algorithm, void *workspace, size_t bytes,  \
                    const void *beta, Tensor *result, void *at_result) {                       \
        if (!handle || algorithm != 1 || bytes < WORKSPACE_BYTES) return DNN_BAD_PARAM;        \
        transfer("cuMemcpyHtoDAsync", workspace, (char[WORKSPACE_BYTES]){0}, WORKSPACE_BYTES); \
        Tensor *t[3] = {[first] = a, [second] = b, [third] = result};                          \
        void *at[3] = {[first] = at_a, [second] = at_b, [third] = at_result};                  \
        return convolve(t, at, third, c, alpha, beta);                                         \
    }
DIRECTION(ConvolutionForward, X, W, Y)
DIRECTION(ConvolutionBackwardData, W, Y, X)
DIRECTION(ConvolutionBackwardFilter, X, Y, W)
