// Working memory that each thread keeps between kernels, unless it is large, and frees when it
// exits.
#include <pthread.h>
#include <stdlib.h>

#include "runtime.h"

enum { LARGEST_KEPT = 16 << 20 };  // Larger blocks are borrowed from blocks.c.

typedef struct {
    void *memory;
    size_t bytes;
} Block;

static _Thread_local Block blocks[SCRATCH_SLOTS];
static pthread_key_t cleanup_key;
static bool has_cleanup_key;

static void release(Block *block) {
    block->bytes > LARGEST_KEPT ? return_block(block->memory) : free(block->memory);
    *block = (Block){NULL, 0};
}

static void release_all(void *of_thread) {
    for (int slot = 0; slot < SCRATCH_SLOTS; slot++) release((Block *)of_thread + slot);
}

void trim_scratch(void) {
    for (Block *block = blocks; block < blocks + SCRATCH_SLOTS; block++) {
        if (block->bytes > LARGEST_KEPT) release(block);
    }
}

__attribute__((constructor)) static void create_cleanup_key(void) {
    has_cleanup_key = pthread_key_create(&cleanup_key, release_all) == 0;
}

void *scratch(ScratchSlot slot, size_t bytes) {
    Block *block = &blocks[slot];
    if (block->memory && block->bytes >= bytes) return block->memory;

    void *memory = NULL;
    if (bytes > LARGEST_KEPT) {
        memory = take_block(bytes);
    } else if (posix_memalign(&memory, CACHE_LINE, bytes ? bytes : 1) != 0) {
        return NULL;
    }
    if (!memory) return NULL;
    release(block);
    *block = (Block){memory, bytes};
    if (has_cleanup_key) pthread_setspecific(cleanup_key, blocks);
    return memory;
}
