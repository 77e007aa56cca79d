// Runs a kernel on slices of its tensors, when the copies that staging would make of them whole are
// large. The copies of a slice take little memory, and stay in the cache.
#pragma once

#include "staging.h"

// Each instruction set links its own copy.
#define run_in_slices JOIN(run_in_slices, ISA)

// How a call may be cut. `roles` has a letter for each tensor:
//
//   x  It is cut along the chosen dim. Its size there is a multiple of the smallest such size.
//   b  The same, but it broadcasts to the first tensor.
//   -  Each slice gets all of it.
//   +  It is a result, and the sum of the slices' results.
//   c  It has an element for each channel, and so is cut only along with dim 1.
//   C  The same for a result, which is otherwise summed.
typedef struct {
    const char *roles;
    uint32_t dims;  // The dims along which the work is independent.
    int64_t group;  // If set, this many channels stay together.
} Slicing;

typedef Status (*SliceEntry)(const Arguments *arguments, const void *context);

// Calls `entry` for the whole call, or if `run_staged` finds that TOO_LARGE, for each slice in
// turn.
Status run_in_slices(const Arguments *arguments, Slicing slicing, SliceEntry entry,
                     const void *context);

INLINE uint32_t dims_before(int end) { return end > 0 ? (1u << end) - 1 : 0; }

// Exports the entry point `name` as EXPORT_REAL does, and runs it in slices. The other arguments
// are the fields of a `Slicing`, and may name `arguments`.
#define EXPORT_SLICED(name, ...)                                                        \
    static Status name##_of_slice(const Arguments *arguments, const void *unused) {     \
        return name(arguments);                                                         \
    }                                                                                   \
    static Status name##_in_slices(const Arguments *arguments) {                        \
        return run_in_slices(arguments, (Slicing){__VA_ARGS__}, name##_of_slice, NULL); \
    }                                                                                   \
    EXPORT_AS(STRING(JOIN(name, REAL_NAME)), "", name##_in_slices)
