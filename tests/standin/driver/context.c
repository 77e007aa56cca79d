// The driver's entry points for starting up: two devices, which claim to be sm_90s, and their
// primary contexts.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { DRIVER_VERSION = 13000, CONTEXT_STACK = 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int started, device_count;
static int forked;  // after cuInit: as on a GPU, the child inherits nothing that it can use
static char primary_contexts[MAX_DEVICES];
static _Thread_local void *current_context, *outer_contexts[CONTEXT_STACK];
static _Thread_local int depth;

u64 standin_setting(const char *variable, u64 otherwise) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

u64 standin_memory_bytes(void) { return standin_setting("STANDIN_MEMORY_BYTES", 8ull << 30); }

int standin_device_of(const void *context) {
    for (int device = 0; device < device_count; device++) {
        if (context == &primary_contexts[device]) return device;
    }
    return -1;
}

int standin_device(void) { return standin_device_of(current_context); }

static int initialised(void) { return started && !forked; }
static void note_fork(void) { forked = 1; }

Result standin_enter(void) {
    if (!initialised()) return ERROR_NOT_INITIALIZED;
    if (!current_context) return ERROR_INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    return SUCCESS;
}

void standin_leave(const Result *entered) {
    if (*entered == SUCCESS) pthread_mutex_unlock(&lock);
}

static Result check_device(int device) {
    if (!initialised()) return ERROR_NOT_INITIALIZED;
    return 0 <= device && device < device_count ? SUCCESS : ERROR_INVALID_DEVICE;
}

Result cuInit(u32 flags) {
    if (flags) return ERROR_INVALID_VALUE;
    if (forked) return ERROR_NOT_INITIALIZED;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && visible[0] != '0' && visible[0] != '1') return ERROR_NO_DEVICE;
    if (!started) device_count = visible && !strchr(visible, ',') ? 1 : MAX_DEVICES;
    if (!started) pthread_atfork(NULL, NULL, note_fork);
    started = 1;
    return SUCCESS;
}

Result cuDriverGetVersion(int *version) {
    *version = standin_setting("STANDIN_DRIVER_VERSION", DRIVER_VERSION);
    return SUCCESS;
}

Result cuDeviceGetCount(int *count) {
    *count = device_count;
    return check_device(0);
}

Result cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

Result cuDeviceGetName(char *name, int capacity, int device) {
    snprintf(name, capacity, "Stand-in GPU");
    return check_device(device);
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const struct {
        int attribute, value;
    } known[] = {
        {1, MAX_THREADS},         // MAX_THREADS_PER_BLOCK
        {8, USUAL_SHARED_BYTES},  // MAX_SHARED_MEMORY_PER_BLOCK
        {10, WARP_SIZE},          // WARP_SIZE
        {16, 2},                 // MULTIPROCESSOR_COUNT: few, so that small tensors fill the device
        {18, 0},                 // INTEGRATED
        {38, 50 << 20},          // L2_CACHE_SIZE
        {39, 2048},              // MAX_THREADS_PER_MULTIPROCESSOR
        {75, 9},                 // COMPUTE_CAPABILITY_MAJOR
        {76, 0},                 // COMPUTE_CAPABILITY_MINOR
        {81, 228 << 10},         // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        {82, 1 << 16},           // MAX_REGISTERS_PER_MULTIPROCESSOR
        {97, MAX_SHARED_BYTES},  // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        {102, 1},                // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (known[i].attribute == attribute) {
            *value = known[i].value;
            if (attribute == 16) *value = standin_setting("STANDIN_MULTIPROCESSORS", *value);
            return check_device(device);
        }
    }
    return ERROR_NOT_SUPPORTED;
}

Result cuDeviceGetUuid(u8 uuid[16], int device) {
    memset(uuid, 0x50 + device, 16);
    return check_device(device);
}

Result cuDeviceTotalMem(size_t *bytes, int device) {
    *bytes = standin_memory_bytes();
    return check_device(device);
}

Result cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = primary_contexts + device;
    return check_device(device);
}

Result cuCtxSetCurrent(void *context) {
    if (!initialised()) return ERROR_NOT_INITIALIZED;
    if (context && standin_device_of(context) < 0) return ERROR_INVALID_CONTEXT;
    current_context = context;
    return SUCCESS;
}

Result cuCtxPushCurrent(void *context) {
    if (!context || depth == CONTEXT_STACK) return ERROR_INVALID_VALUE;
    void *outer = current_context;
    Result result = cuCtxSetCurrent(context);
    if (result == SUCCESS) outer_contexts[depth++] = outer;
    return result;
}

Result cuCtxPopCurrent(void **context) {
    IN_CONTEXT();
    if (context) *context = current_context;
    current_context = depth ? outer_contexts[--depth] : NULL;
    return SUCCESS;
}

Result cuCtxGetCurrent(void **context) {
    *context = current_context;
    return check_device(0);
}

#define DESCRIBE(name, value, text) {value, "CUDA_" #name, text},
static const struct Description {
    Result result;
    const char *name, *text;
} descriptions[] = {RESULTS(DESCRIBE)}, unknown;

static const struct Description *describe(Result result) {
    for (size_t i = 0; i < sizeof descriptions / sizeof *descriptions; i++) {
        if (descriptions[i].result == result) return &descriptions[i];
    }
    return &unknown;
}

Result cuGetErrorName(Result result, const char **name) {
    *name = describe(result)->name;
    return *name ? SUCCESS : ERROR_INVALID_VALUE;
}

Result cuGetErrorString(Result result, const char **text) {
    *text = describe(result)->text;
    return *text ? SUCCESS : ERROR_INVALID_VALUE;
}

// NVRTC opens the driver too, and calls this without checking that it exists.
Result cuGetExportTable(const void **table, const void *id) {
    *table = NULL;
    return ERROR_NOT_FOUND;
}

// cuda.bindings looks up this symbol alone, and asks it for the rest by their unversioned names.
// It turns a call of one that is missing into an exception.
Result cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags,
                           int *missing) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (missing) *missing = !*function;
    return SUCCESS;
}
