// What the files of the stand-in driver share.
#pragma once

#include <stddef.h>

#include "device.h"

// The values of CUresult that this driver returns.
#define RESULTS(X)                                                      \
    X(ERROR_INVALID_VALUE, 1, "invalid argument")                       \
    X(ERROR_OUT_OF_MEMORY, 2, "out of memory")                          \
    X(ERROR_NOT_INITIALIZED, 3, "the driver is not initialised")        \
    X(ERROR_NO_DEVICE, 100, "no device is visible")                     \
    X(ERROR_INVALID_DEVICE, 101, "no such device")                      \
    X(ERROR_INVALID_IMAGE, 200, "the module cannot be loaded")          \
    X(ERROR_INVALID_CONTEXT, 201, "no context is current")              \
    X(ERROR_INVALID_HANDLE, 400, "invalid handle")                      \
    X(ERROR_NOT_FOUND, 500, "no such name")                             \
    X(ERROR_NOT_READY, 600, "the work is not done yet")                 \
    X(ERROR_ILLEGAL_ADDRESS, 700, "a kernel used an illegal address")   \
    X(ERROR_MISALIGNED_ADDRESS, 716, "a kernel's access is misaligned") \
    X(ERROR_LAUNCH_FAILED, 719, "a kernel failed")                      \
    X(ERROR_NOT_SUPPORTED, 801, "the stand-in driver lacks this")       \
    X(ERROR_STREAM_CAPTURE_UNSUPPORTED, 900, "the stream only records") \
    X(ERROR_STREAM_CAPTURE_INVALIDATED, 901, "the recording is spoilt") \
    X(SUCCESS, 0, "no error")

#define ENUMERATOR(name, value, text) name = value,
typedef enum { RESULTS(ENUMERATOR) } Result;

enum { MAX_DEVICES = 2, MAX_THREADS = 1024 };
// A kernel has to ask for more shared memory than the usual.
enum { USUAL_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 227 << 10 };

// For functions around __builtin_setjmp. Their callers must not look inside to see which registers
// survive, as none do.
#define OPAQUE __attribute__((noinline, noipa))

// context.c. An entry point that needs a context begins with IN_CONTEXT, which returns the error
// if there is none, and otherwise holds the driver's one lock until the function ends.
Result standin_enter(void);
void standin_leave(const Result *entered);
#define IN_CONTEXT()                                                          \
    __attribute__((cleanup(standin_leave))) Result entered = standin_enter(); \
    if (entered != SUCCESS) return entered
int standin_device(void);                    // that of the current context
int standin_device_of(const void *context);  // or -1
u64 standin_setting(const char *variable, u64 otherwise);
u64 standin_memory_bytes(void);

// streams.c
typedef struct Stream Stream;
typedef struct {
    u32 stream, time;
} Moment;
typedef struct {
    Moment write, read, other_read;
} Uses;
Stream *standin_enqueue(void *handle);  // NULL unless it is a stream of the current context
int standin_use(Uses *uses, const Stream *stream, Access access);  // 0 if that is a race
Result cuStreamSynchronize(void *handle);

// modules.c
typedef struct {
    const Kernel *kernel;
    int device;
    u32 max_dynamic_shared_bytes;
} Function;

// launch.c
extern const Stream *standin_stream;  // of the running kernel
extern int standin_launch_device, standin_is_idle;
__attribute__((noreturn)) void standin_fault(Result result, const char *what, u64 detail);
Result standin_take_fault(int device);

// graphs.c
typedef struct {
    const Function *function;  // NULL for a copy, and for a fill, which has no source
    u32 grid[3], block[3], shared_bytes;
    void *argument;
    u64 to, from, size;
    u8 value;
} Work;
int standin_record(void *handle, Work work);  // 0 unless the stream is recording
int standin_spoil(void *handle);              // likewise: for a call that cannot be recorded
Result cuLaunchKernel(const Function *function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                      u32 block_y, u32 block_z, u32 dynamic_shared_bytes, void *stream,
                      void **arguments, void **extra);
Result cuMemcpyDtoDAsync(u64 to, u64 from, size_t size, void *handle);
Result cuMemsetD8Async(u64 to, u8 value, size_t size, void *handle);

// scheduler.c
Thread *standin_block_thread(u32 index);
void standin_run_block(u32 threads);
void standin_abandon_block(void);
u32 standin_meet(u32 mask);

// async_copies.c
void standin_forget_copies(u32 thread);

// shared.c
void standin_reset_shared(u32 bytes);
void standin_order_block(void);
void standin_order_lanes(u32 mask);
void *standin_access_shared(u64 offset, u32 size, Access access);
