// A block's shared memory, and the check for races in it.
//
// Each byte remembers who last wrote and read it, and when. Time is counted in barriers: two
// threads' accesses are ordered if a __syncthreads lies between them, or a __syncwarp of both.
// So a race is found whatever the order in which the threads happen to run.
#include <string.h>

#include "driver.h"

typedef struct {
    u64 time;
    u32 thread;
} Visit;

typedef struct {
    Visit write, read;
    Visit other_read;  // by another thread than `read`, so that a reader cannot hide the rest
} History;

static _Alignas(16) u8 memory[MAX_SHARED_BYTES];
static History histories[MAX_SHARED_BYTES];
static u32 size_in_use;

static u64 now;
static u64 block_synced;                          // the time of the last __syncthreads
static u64 lanes_synced[MAX_THREADS][WARP_SIZE];  // of a thread's last __syncwarp with each lane

void standin_reset_shared(u32 bytes) {
    size_in_use = bytes;
    memset(memory, 0xff, bytes);
    standin_order_block();
}

void standin_order_block(void) { block_synced = ++now; }

// Called once for a __syncwarp, before any of its lanes runs on.
void standin_order_lanes(u32 mask) {
    u32 first = standin_thread->index / WARP_SIZE * WARP_SIZE;
    now++;
    for (u32 a = 0; a < WARP_SIZE; a++) {
        for (u32 b = 0; b < WARP_SIZE; b++) {
            if (mask >> a & mask >> b & 1) lanes_synced[first + a][b] = now;
        }
    }
}

static int races_with(Visit earlier) {
    u32 thread = standin_thread->index;
    if (earlier.thread == thread || earlier.time < block_synced) return 0;
    if (earlier.thread / WARP_SIZE != thread / WARP_SIZE) return 1;
    return earlier.time >= lanes_synced[thread][earlier.thread % WARP_SIZE];
}

void *standin_access_shared(u64 offset, u32 size, Access access) {
    if (offset + size > size_in_use) {
        standin_fault(ERROR_ILLEGAL_ADDRESS, "access outside shared memory", offset);
    }
    Visit visit = {now, standin_thread->index};
    for (History *byte = histories + offset; byte < histories + offset + size; byte++) {
        int after_read = access != READ && (races_with(byte->read) || races_with(byte->other_read));
        if (after_read || races_with(byte->write)) {
            standin_fault(ERROR_LAUNCH_FAILED, "shared memory race", offset);
        }
        // An atomic access leaves no trace: others of its kind may follow in any order.
        if (access == WRITE) byte->write = visit;
        if (access == READ) {
            if (byte->read.thread != visit.thread) byte->other_read = byte->read;
            byte->read = visit;
        }
    }
    return memory + offset;
}
