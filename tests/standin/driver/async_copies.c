// cp.async. A copy may land at any time from its start until its thread waits for it. So its
// destination is written twice: with NaN at the start, and with the data only at the wait.
#include <string.h>

#include "driver.h"

enum { MOST_COPIES = 512, LARGEST_COPY = 16 };

static struct Queue {
    u32 first, end, committed_groups;
    struct Copy {
        u64 to;
        u32 size, group;
        u8 bytes[LARGEST_COPY];
    } copies[MOST_COPIES];
} queues[MAX_THREADS];

void standin_forget_copies(u32 thread) { queues[thread].first = queues[thread].end; }

void standin_copy_async(u64 to, u64 from, u32 size, u32 source_size) {
    struct Queue *queue = queues + standin_thread->index;
    if (queue->end - queue->first == MOST_COPIES || (source_size && source_size != size)) {
        standin_fault(ERROR_NOT_SUPPORTED, "too many asynchronous copies, or a partial one", to);
    }
    struct Copy *copy = queue->copies + queue->end++ % MOST_COPIES;
    *copy = (struct Copy){to, size, queue->committed_groups};
    if (source_size) memcpy(copy->bytes, standin_access(from, size, READ), size);
    memset(standin_access(to, size, WRITE), 0xff, size);
}

void standin_commit_copies(void) { queues[standin_thread->index].committed_groups++; }

void standin_wait_copies(u32 groups_left) {
    struct Queue *queue = queues + standin_thread->index;
    for (; queue->first != queue->end; queue->first++) {
        const struct Copy *copy = queue->copies + queue->first % MOST_COPIES;
        if (queue->committed_groups - copy->group <= groups_left) break;
        memcpy(standin_access(copy->to, copy->size, WRITE), copy->bytes, copy->size);
    }
}
