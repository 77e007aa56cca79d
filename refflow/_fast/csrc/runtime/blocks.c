// Temporary arrays. Fresh memory costs a page fault every 4 KiB, so a few blocks are kept for
// reuse.
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime.h"

enum { BLOCKS_KEPT = 8, HUGE_PAGE = 2 << 20, LARGEST_KEPT = 128 << 20 };

// A block starts with its size, one cache line before the memory that is handed out.
typedef struct {
    _Alignas(CACHE_LINE) size_t bytes;
} Header;

// A thread owns a block once it has swapped it out of here, so no lock can be left held by a fork.
static _Atomic(Header *) kept[BLOCKS_KEPT];

static void keep(Header *block) {
    for (int i = 0; i < BLOCKS_KEPT && block; i++) block = atomic_exchange(&kept[i], block);
    free(block);  // This block has been idle the longest.
}

void *take_block(size_t bytes) {
    for (int i = 0; i < BLOCKS_KEPT; i++) {
        Header *block = atomic_exchange(&kept[i], NULL);
        if (block && block->bytes >= bytes && block->bytes / 4 <= bytes) return block + 1;
        free(atomic_exchange(&kept[i], block));
    }
    void *memory;
    size_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE;
    if (posix_memalign(&memory, alignment, sizeof(Header) + bytes) != 0) return NULL;
    if (bytes >= HUGE_PAGE) ASK_FOR_HUGE_PAGES(memory, bytes);
    Header *block = memory;
    block->bytes = bytes;
    return block + 1;
}

void return_block(void *memory) {
    if (!memory) return;
    Header *block = (Header *)memory - 1;
    block->bytes > LARGEST_KEPT ? free(block) : keep(block);
}

void free_kept_blocks(void) {
    for (int i = 0; i < BLOCKS_KEPT; i++) free(atomic_exchange(&kept[i], NULL));
}
