// Runs a float32 softmax and its gradient on golden files. docs/golden.md has the format.
//
//   refflow golden write golden --only softmax --dtype float32
//   cc -O2 examples/golden/softmax.c -lm -o softmax
//   mkdir outputs && ./softmax golden outputs
//   refflow golden verify golden outputs --partial
//
// With -DNAIVE the largest element is not subtracted, which the golden files catch.
// The host must be little-endian, as safetensors files are.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "json.h"

// ---- The kernels under test. Each handles one lane of n elements that lie `step` apart.

static void softmax(float *y, const float *x, long n, long step) {
    float largest = -INFINITY, total = 0;
    for (long i = 0; i < n; i++) largest = fmaxf(largest, x[i * step]);
#ifdef NAIVE
    largest = 0;
#endif
    for (long i = 0; i < n; i++) total += y[i * step] = expf(x[i * step] - largest);
    for (long i = 0; i < n; i++) y[i * step] /= total;
}

static void softmax_backward(float *dx, const float *y, const float *dy, long n, long step) {
    float dot = 0;
    for (long i = 0; i < n; i++) dot += y[i * step] * dy[i * step];
    for (long i = 0; i < n; i++) dx[i * step] = y[i * step] * (dy[i * step] - dot);
}

// ---- Files

enum { LONGEST = 4096 };  // characters of a path, a name or an output's header

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "softmax: cannot use %s\n", what);
    exit(2);
}

static char *read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END), path);
    size_t size = ftell(file);
    char *bytes = calloc(size + 8, 1);
    rewind(file);
    require(bytes && fread(bytes, 1, size, file) == size, path);
    fclose(file);
    return bytes;
}

// A safetensors file is the length of its header in 8 bytes, the header, and then the data.
static const float *find_tensor(const char *file, Json id, const char *label) {
    char name[LONGEST];
    snprintf(name, sizeof name, "%.*s/%s", JSON_TEXT(id), label);
    uint64_t length;
    memcpy(&length, file, sizeof length);
    Json offsets = json_get(json_get(file + 8, name), "data_offsets");
    require(offsets, name);
    return (const float *)(file + 8 + length + atol(json_first(offsets)));
}

// One file for each tensor is the least code. Any other grouping is as good.
static void write_tensor(const char *folder, Json id, const char *label, const char *dtype,
                         Json shape, const void *data, size_t bytes) {
    char path[LONGEST], header[LONGEST];
    snprintf(path, sizeof path, "%s/%.*s-%s.safetensors", folder, JSON_TEXT(id), label);
    uint64_t length =
        snprintf(header, sizeof header,
                 "{\"%.*s/%s\":{\"dtype\":\"%s\",\"shape\":%.*s,\"data_offsets\":[0,%zu]}}",
                 JSON_TEXT(id), label, dtype, (int)(json_end(shape) - shape), shape, bytes);
    FILE *file = fopen(path, "wb");
    require(file && length < sizeof header, path);
    fwrite(&length, sizeof length, 1, file);
    fwrite(header, 1, length, file);
    fwrite(data, 1, bytes, file);
    require(!ferror(file) && !fclose(file), path);
}

static void write_error(const char *folder, Json id, const char *message) {
    char shape[32];
    snprintf(shape, sizeof shape, "[%zu]", strlen(message));
    write_tensor(folder, id, "error", "U8", shape, message, strlen(message));
}

// ---- One case

static void run(Json test, const char *golden, const char *outputs) {
    Json id = json_get(test, "id"), arguments = json_get(test, "arguments");
    Json input = json_get(json_get(test, "inputs"), "x"), shape = json_get(input, "shape");
    Json given_dim = json_get(arguments, "dim");
    bool is_ours = json_is(json_get(test, "op"), "softmax") && !json_get(arguments, "dtype") &&
                   json_is(json_get(input, "dtype"), "float32") && given_dim && *given_dim != '[';
    if (!is_ours) return;

    long rank = 0, dim = atol(given_dim), outer = 1, n = 1, inner = 1, axis = 0;
    for (Json size = json_first(shape); size; size = json_next(size)) rank++;
    if (rank == 0) rank = 1;  // a 0-d tensor is one lane of one element
    if (dim < -rank || dim >= rank) {
        write_error(outputs, id, "dim is out of range");
        return;
    }
    if (dim < 0) dim += rank;
    for (Json size = json_first(shape); size; size = json_next(size), axis++)
        *(axis < dim ? &outer : axis == dim ? &n : &inner) *= atol(size);

    char path[LONGEST];
    snprintf(path, sizeof path, "%s/%.*s", golden, JSON_TEXT(json_get(test, "file")));
    char *file = read_file(path);
    const float *x = find_tensor(file, id, "x");
    const float *dy = json_get(test, "backward") ? find_tensor(file, id, "grad_output") : NULL;
    size_t bytes = outer * n * inner * sizeof(float);
    float *y = malloc(bytes + 1), *dx = malloc(bytes + 1);
    require(y && dx, "so much memory");
    for (long lane = 0; lane < outer * inner; lane++) {
        long at = lane / inner * n * inner + lane % inner;
        softmax(y + at, x + at, n, inner);
        if (dy) softmax_backward(dx + at, y + at, dy + at, n, inner);
    }
    write_tensor(outputs, id, "result", "F32", shape, y, bytes);
    if (dy) write_tensor(outputs, id, "x.grad", "F32", shape, dx, bytes);
    free(file), free(y), free(dx);
}

int main(int count, char **arguments) {
    require(count == 3, "these arguments; give the golden folder, then one for the outputs");
    char path[LONGEST];
    snprintf(path, sizeof path, "%s/manifest.json", arguments[1]);
    char *text = read_file(path);
    Json manifest = strchr(text, '{'), version = json_get(manifest, "version");
    require(version && atol(version) == 1, path);
    for (Json test = json_first(json_get(manifest, "cases")); test; test = json_next(test))
        run(test, arguments[1], arguments[2]);
    free(text);
    return 0;
}
