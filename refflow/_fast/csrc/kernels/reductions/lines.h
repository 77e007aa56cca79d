// Kernels along the middle dim of (outer, length, inner).
//
// Where `inner` is 1, a line is contiguous, and vectors lie along it. Otherwise neighbouring lines
// are worked on together, as a bundle, and vectors lie across them. Threads share the bundles.
#pragma once

#include "runtime/runtime.h"

enum { BUNDLE = 128 };

// The arrays are dense. lines.c makes this plan.
typedef struct {
    int64_t outer, length, inner;
    int64_t kept;  // How many indices of a sorted line are kept.
    int descending;
    double freedom;
} LinesPlan;

typedef struct {
    int64_t start;   // The offset of its first line, in elements.
    int64_t number;  // The index of its first line, which is where a reduction puts its result.
    int64_t width, length, stride;
} Bundle;

INLINE Bundle bundle_at(const LinesPlan *plan, int64_t index) {
    int64_t length = plan->length, inner = plan->inner, each = divide_up(inner, BUNDLE);
    int64_t outer = index / each, first = index % each * BUNDLE;
    return (Bundle){outer * length * inner + first, outer * inner + first,
                    smaller(BUNDLE, inner - first), length, inner};
}

// A loop with `at` at the start of each row of a bundle.
#define FOR_ROWS(bundle) \
    for (int64_t row = 0, at = 0; row < (bundle).length; row++, at += (bundle).stride)

// Exports the kernel `name`. `along` and `across` take the plan, the data and a bundle.
// `cost` is that of one element, in additions.
#define LINES(name, cost, along, across)                                                           \
    static Status JOIN(name, task)(const void *context, Range range) {                             \
        const Call *call = context;                                                                \
        const LinesPlan *plan = call->plan;                                                        \
        for (int64_t at = range.begin; at < range.end; at++) {                                     \
            if (plan->inner == 1) {                                                                \
                along(plan, call->data, (Bundle){at * plan->length, at, 1, plan->length, 1});      \
            } else {                                                                               \
                across(plan, call->data, bundle_at(plan, at));                                     \
            }                                                                                      \
        }                                                                                          \
        return DONE;                                                                               \
    }                                                                                              \
                                                                                                   \
    static Status name(const void *untyped, char *const *data) {                                   \
        const LinesPlan *plan = untyped;                                                           \
        int64_t grain = grain_for((cost) * plan->length * smaller(BUNDLE, plan->inner));           \
        return parallel_for(plan->outer * divide_up(plan->inner, BUNDLE), grain, JOIN(name, task), \
                            &(Call){plan, data});                                                  \
    }                                                                                              \
    EXPORT(name)
