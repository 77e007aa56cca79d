// What every kernel may use: the export table, the thread pool and scratch memory.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "api.h"
#include "system.h"

#define INLINE static inline __attribute__((always_inline))
#define STRING(text) STRING_(text)
#define STRING_(text) #text
#define JOIN(first, second) JOIN_(first, second)
#define JOIN_(first, second) first##_##second

// The linker gathers these entries into one array, which registry.c searches. They are plain data:
// loading the module runs no code of an instruction set that the CPU may lack.
#define EXPORT_WITH_COST(name, signature, symbol, cost)                                   \
    IN_EXPORT_SECTION static Export JOIN(export, symbol) = {STRING(ISA), name, signature, \
                                                            (const void *)&symbol, cost};
#define EXPORT_AS(name, signature, symbol) EXPORT_WITH_COST(name, signature, symbol, 1)
#define EXPORT(symbol) EXPORT_AS(STRING(symbol), "", symbol)

enum { CACHE_LINE = 64 };

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

typedef struct {
    int64_t begin, end;
} Range;

INLINE int64_t length(Range range) { return range.end - range.begin; }

// Returns one of `parts` nearly equal pieces of [0, count).
INLINE Range piece(int64_t count, int64_t parts, int64_t part) {
    int64_t size = count / parts, extra = count % parts;
    int64_t begin = part * size + smaller(part, extra);
    return (Range){begin, begin + size + (part < extra)};
}

// Returns into how many equal ranges of at most `grain` to cut [0, count). Two, four or eight
// threads can share them evenly, but the answer does not depend on the number of threads.
INLINE int64_t count_ranges(int64_t count, int64_t grain) {
    if (count <= grain) return 1;
    int64_t ranges = divide_up(count, grain);
    return smaller(count, ranges <= 2 ? 2 : ranges <= 4 ? 4 : divide_up(ranges, 8) * 8);
}

// Runs `task` on ranges of at most `grain` that cover [0, count), in no particular order. Work that
// fits in one range runs on the calling thread and does not touch the pool. Once a range is not
// DONE, no more are started.
typedef Status (*Task)(const void *context, Range range);
Status parallel_for(int64_t count, int64_t grain, Task task, const void *context);

// Returns how many items of `elements` elements make a task worth handing to another thread.
INLINE int64_t grain_for(int64_t elements) { return divide_up(1 << 15, larger(elements, 1)); }

// Computes on arrays that are laid out as its plan says. Each kernel has its own plan struct.
typedef Status (*Kernel)(const void *plan, char *const *data);

// A pointwise op on dense arrays, of which the result is the first.
typedef void (*PointwiseLoop)(char *const *data, int64_t count, const double *constants);

// A kernel's own arguments, for tasks that need nothing else.
typedef struct {
    const void *plan;
    char *const *data;
} Call;

// Returns memory of the calling thread, aligned to a cache line, or NULL if there is none. It is
// valid until the thread asks for the same slot again, or until its call or its share of a job
// ends.
typedef enum { SCRATCH_PACKED_A, SCRATCH_PACKED_B, SCRATCH_KERNEL, SCRATCH_SLOTS } ScratchSlot;
void *scratch(ScratchSlot slot, size_t bytes);
void trim_scratch(void);  // Called at such an end, so that no thread keeps much memory.

// Returns memory for a temporary array, aligned to a cache line, or NULL. `return_block` accepts
// NULL.
void *take_block(size_t bytes);
void return_block(void *memory);
