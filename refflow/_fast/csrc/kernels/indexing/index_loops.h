// The loops that read and write by index. index_loops.c has them, and indexing.c plans for them.
#pragma once

#include "kernels/common/loops.h"

// Each instruction set links its own copy.
#define index_loop JOIN(index_loop, ISA)
#define walk_by_index JOIN(walk_by_index, ISA)

// The arrays of a walk.
enum { INDEXED, INDICES, VALUES };

typedef enum {
    CHECK,  // Declines if an index is out of range.
    FOLD,   // Folds one of several indices into a single one: indexed = values + index * stride.
    TAKE,
    PUT,
    PUT_ADD,
    PUT_MAX,
    PUT_MIN,
    ACTION_COUNT
} Action;

typedef struct IndexWalk IndexWalk;

// Runs the two innermost loops of a walk.
typedef Status (*IndexLoop)(const IndexWalk *plan, const Walk *walk, char *const *at);

struct IndexWalk {
    IndexLoop loop;
    int64_t size, stride;   // The size and the stride in bytes of the indexed dim.
    int64_t lowest;         // The lowest index that is in range.
    int64_t shared, grain;  // The dim of the walk that threads share, and the least that one takes.
    Walk walk;              // It has at least two dims.
};

// Returns the loop for a dtype, or NULL. The loops that only move elements exist only for signed
// ints and complex128.
IndexLoop index_loop(Action action, DType dtype);

Status walk_by_index(const IndexWalk *plan, char *indexed, char *indices, char *values);
