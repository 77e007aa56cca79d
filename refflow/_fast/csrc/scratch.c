// Working memory that each thread keeps between kernels, and frees when it exits.
#include <pthread.h>
#include <stdlib.h>

#include "runtime.h"

typedef struct {
    void *memory;
    size_t bytes;
} Block;

static _Thread_local Block blocks[SCRATCH_SLOTS];
static pthread_key_t cleanup_key;
static bool has_cleanup_key;

static void free_blocks(void *of_thread) {
    Block *block = of_thread;
    for (int slot = 0; slot < SCRATCH_SLOTS; slot++) {
        free(block[slot].memory);
        block[slot] = (Block){NULL, 0};
    }
}

__attribute__((constructor)) static void create_cleanup_key(void) {
    has_cleanup_key = pthread_key_create(&cleanup_key, free_blocks) == 0;
}

void *scratch(ScratchSlot slot, size_t bytes) {
    Block *block = &blocks[slot];
    if (block->memory && block->bytes >= bytes) return block->memory;

    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, bytes ? bytes : 1) != 0) return NULL;
    free(block->memory);
    *block = (Block){memory, bytes};
    if (has_cleanup_key) pthread_setspecific(cleanup_key, blocks);
    return memory;
}
