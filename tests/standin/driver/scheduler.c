// Runs the threads of one block. Where they may wait for each other, each is a fiber with a stack
// of its own, and runs until it reaches a barrier, a warp operation or its end.
#include <stdlib.h>
#include <ucontext.h>

#include "driver.h"

enum { STACK_BYTES = 256 << 10 };

typedef void *Resumption[5];  // the buffer of __builtin_setjmp

typedef struct {
    Thread thread;  // first, so that standin_thread points at the fiber too
    enum { READY, AT_BARRIER, AT_WARP, DONE } state;
    u32 mask;  // the lanes that it waits for, and then those that came
    Resumption resumption;
    void *stack;
} Fiber;

static Fiber fibers[MAX_THREADS];
static u32 started;  // how many fibers are parked at the top of fiber_main's loop
static Resumption scheduler;

Thread *standin_thread;

Thread *standin_block_thread(u32 index) { return &fibers[index].thread; }

// swapcontext would make a system call for each switch, so ucontext only sets up the stacks.
OPAQUE static void jump(Resumption to) { __builtin_longjmp(to, 1); }

OPAQUE static void switch_between(Resumption from, Resumption to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void suspend(int state) {
    Fiber *fiber = (Fiber *)standin_thread;
    fiber->state = state;
    switch_between(fiber->resumption, scheduler);
}

static void fiber_main(void) {
    for (;;) {
        suspend(DONE);
        standin_kernel->run();
    }
}

OPAQUE static void start_fiber(u32 index) {
    Fiber *fiber = &fibers[index];
    standin_thread = &fiber->thread;
    if (!fiber->stack) fiber->stack = malloc(STACK_BYTES);
    if (!fiber->stack) standin_fault(ERROR_OUT_OF_MEMORY, "no memory for a stack", index);
    ucontext_t context;
    getcontext(&context);
    // Stacks of one size would all fall into the same few cache sets.
    context.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = STACK_BYTES - index % 64 * 256};
    makecontext(&context, fiber_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void standin_abandon_block(void) { started = 0; }

void standin_sync_block(void) { suspend(AT_BARRIER); }

// Wait for the lanes of `mask`. Returns those that came: lanes that have ended are excused.
u32 standin_meet(u32 mask) {
    Fiber *fiber = (Fiber *)standin_thread;
    if (!(mask >> fiber->thread.index % WARP_SIZE & 1)) {
        standin_fault(ERROR_LAUNCH_FAILED, "a lane is not in its own warp mask", mask);
    }
    fiber->mask = mask;
    suspend(AT_WARP);
    return fiber->mask;
}

#define FOR_EACH_LANE(lane, mask) \
    for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

// Run a warp's `live` lanes until each has ended or waits for the block. Returns those that wait.
static u32 run_warp(Fiber *lanes, u32 live) {
    u32 ready = live, waiting = 0;
    while (ready) {
        FOR_EACH_LANE(lane, ready) {
            standin_thread = &lanes[lane].thread;
            switch_between(scheduler, lanes[lane].resumption);
            if (lanes[lane].state == DONE) live &= ~(1u << lane);
            if (lanes[lane].state == AT_WARP) waiting |= 1u << lane;
        }
        ready = 0;
        FOR_EACH_LANE(lane, waiting) {
            lanes[lane].mask &= live;
            if (!(lanes[lane].mask & ~waiting)) ready |= 1u << lane;
        }
        waiting &= ~ready;
    }
    if (waiting) {
        standin_fault(ERROR_LAUNCH_FAILED, "a warp operation that not all its lanes reach",
                      waiting);
    }
    return live;
}

void standin_run_block(u32 threads) {
    if (!standin_kernel->waits) {
        for (u32 i = 0; i < threads; i++) {
            standin_thread = &fibers[i].thread;
            standin_kernel->run();
        }
        return;
    }
    while (started < threads) start_fiber(started++);
    u32 live[MAX_THREADS / WARP_SIZE] = {0};
    for (u32 i = 0; i < threads; i++) live[i / WARP_SIZE] |= 1u << i % WARP_SIZE;
    for (u32 at_barrier = 1; at_barrier; standin_order_block()) {
        at_barrier = 0;
        for (u32 warp = 0; warp * WARP_SIZE < threads; warp++) {
            live[warp] = run_warp(fibers + warp * WARP_SIZE, live[warp]);
            at_barrier |= live[warp];
        }
    }
}
