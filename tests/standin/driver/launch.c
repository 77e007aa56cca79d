// Launching kernels, and reporting their faults. A kernel runs at once, block by block, but as on
// a GPU its fault is returned only by the next call that synchronises.
#include <inttypes.h>
#include <stdio.h>

#include "driver.h"

enum { MAX_BLOCK_Z = 64, MAX_GRID_X = INT32_MAX, MAX_GRID_YZ = 65535 };

const Kernel *standin_kernel;
const Stream *standin_stream;
int standin_launch_device;
static Result pending_faults[MAX_DEVICES];
static void *launch_exit[5];

void standin_fault(Result result, const char *what, u64 detail) {
    fprintf(stderr, "stand-in GPU: %s: %s (block %u, thread %u, %#" PRIx64 ")\n",
            standin_kernel->name, what, standin_thread->ctaid[0], standin_thread->index, detail);
    pending_faults[standin_device()] = result;
    standin_abandon_block();
    __builtin_longjmp(launch_exit, 1);
}

void standin_trap(void) { standin_fault(ERROR_LAUNCH_FAILED, "trap", 0); }

Result standin_take_fault(int device) {
    Result fault = pending_faults[device];
    pending_faults[device] = SUCCESS;
    return fault;
}

static u64 volume(const u32 size[3]) { return (u64)size[0] * size[1] * size[2]; }

static void unravel(u64 index, const u32 size[3], u32 position[3]) {
    for (int axis = 0; axis < 3; axis++) {
        position[axis] = index % size[axis];
        index /= size[axis];
    }
}

OPAQUE static void run_grid(Thread shape, u32 shared_bytes) {
    u32 threads = volume(shape.ntid);
    for (u32 i = 0; i < threads; i++) {
        Thread *thread = standin_block_thread(i);
        *thread = shape;
        thread->index = i;
        unravel(i, shape.ntid, thread->tid);
    }
    // The last block goes first, which exposes a kernel that counts on their order.
    for (u64 block = volume(shape.nctaid); block-- > 0;) {
        unravel(block, shape.nctaid, shape.ctaid);
        for (u32 i = 0; i < threads; i++) {
            __builtin_memcpy(standin_block_thread(i)->ctaid, shape.ctaid, sizeof shape.ctaid);
            standin_forget_copies(i);
        }
        standin_reset_shared(shared_bytes);
        standin_run_block(threads);
    }
}

OPAQUE static void run_until_fault(Thread shape, u32 shared_bytes) {
    if (!__builtin_setjmp(launch_exit)) run_grid(shape, shared_bytes);
}

static int within(u64 value, u64 limit) { return 1 <= value && value <= limit; }

// With STANDIN_IDLE=1 no kernel runs and no memory is touched, which leaves only the caller's work.
int standin_is_idle;
__attribute__((constructor)) static void read_settings(void) {
    standin_is_idle = standin_setting("STANDIN_IDLE", 0);
}

Result cuLaunchKernel(const Function *function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                      u32 block_y, u32 block_z, u32 dynamic_shared_bytes, void *stream,
                      void **arguments, void **extra) {
    if (standin_is_idle) return SUCCESS;
    IN_CONTEXT();
    if (!function || function->device != standin_device()) return ERROR_INVALID_HANDLE;
    if (!(standin_stream = standin_enqueue(stream))) return ERROR_INVALID_HANDLE;
    if (extra) return ERROR_NOT_SUPPORTED;
    const Kernel *kernel = function->kernel;
    Thread shape = {.ntid = {block_x, block_y, block_z}, .nctaid = {grid_x, grid_y, grid_z}};
    u64 shared_bytes = (u64)kernel->static_shared_bytes + dynamic_shared_bytes;
    int grid_fits =
        within(grid_x, MAX_GRID_X) && within(grid_y, MAX_GRID_YZ) && within(grid_z, MAX_GRID_YZ);
    int block_fits = within(volume(shape.ntid), MAX_THREADS) && block_z <= MAX_BLOCK_Z;
    int shared_fits = dynamic_shared_bytes <= function->max_dynamic_shared_bytes;
    if (!grid_fits || !block_fits || !shared_fits) return ERROR_INVALID_VALUE;
    Work work = {function,
                 {grid_x, grid_y, grid_z},
                 {block_x, block_y, block_z},
                 dynamic_shared_bytes,
                 kernel->argument_bytes ? *arguments : NULL};
    if (standin_record(stream, work)) return SUCCESS;
    if (pending_faults[function->device]) return SUCCESS;  // nothing runs behind a failed kernel

    standin_kernel = kernel;
    standin_launch_device = function->device;
    kernel->bind(arguments);
    run_until_fault(shape, shared_bytes);
    return SUCCESS;
}
