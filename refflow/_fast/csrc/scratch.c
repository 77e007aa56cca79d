// Working memory that each thread keeps between kernels, unless it is large, and gives back when it
// exits.
#include <pthread.h>

#include "runtime.h"

enum { LARGEST_KEPT = 16 << 20 };

typedef struct {
    void *memory;
    size_t bytes;
} Block;

static _Thread_local Block blocks[SCRATCH_SLOTS];
static pthread_key_t cleanup_key;
static bool has_cleanup_key;

static void return_larger(Block *of_thread, size_t bytes) {
    for (Block *block = of_thread; block < of_thread + SCRATCH_SLOTS; block++) {
        if (block->bytes < bytes) continue;
        return_block(block->memory);
        *block = (Block){NULL, 0};
    }
}

static void return_all(void *of_thread) { return_larger(of_thread, 0); }

void trim_scratch(void) { return_larger(blocks, LARGEST_KEPT + 1); }

__attribute__((constructor)) static void create_cleanup_key(void) {
    has_cleanup_key = pthread_key_create(&cleanup_key, return_all) == 0;
}

void *scratch(ScratchSlot slot, size_t bytes) {
    Block *block = &blocks[slot];
    if (block->memory && block->bytes >= bytes) return block->memory;

    void *memory = take_block(bytes);
    if (!memory) return NULL;
    return_block(block->memory);
    *block = (Block){memory, bytes};
    if (has_cleanup_key) pthread_setspecific(cleanup_key, blocks);
    return memory;
}
