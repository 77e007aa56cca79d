// Copies arrays into the layout that a kernel needs, and back. staging.h describes the interface.
#include "staging.h"

#include "kernels/pointwise/pointwise.h"

const Array *stage(Staging *staging, const Array *given, Use use, DType dtype, const Order *order) {
    typeof(*staging->arrays) *entry = &staging->arrays[staging->count++];
    entry->given = given, entry->use = use;
    entry->is_copied =
        given && (given->dtype != dtype || (is_complex(dtype) && given->is_conjugate) ||
                  (order && !is_dense_in(given, *order)));
    if (!entry->is_copied) return given;

    Array *copy = &entry->copy;
    assign(copy, given);
    make_dense(copy, dtype, order ? *order : memory_order(given));
    if (use & READ) staging->is_unsupported |= copy_array(copy, given, true) != DONE;
    if (use & WRITTEN) staging->is_unsupported |= copy_array(given, copy, true) != DONE;
    return copy;
}

enum { LARGE_COPIES = 4 << 20 };  // In bytes.

static int64_t count_copied_bytes(const Staging *staging) {
    int64_t bytes = 0;
    for (int i = 0; i < staging->count; i++) {
        const Array *copy = &staging->arrays[i].copy;
        if (staging->arrays[i].is_copied) bytes += copy->numel * copy->itemsize;
    }
    return bytes;
}

Status run_staged(Staging *staging, Kernel kernel, const void *plan) {
    if (staging->is_unsupported) return DECLINED;
    if (staging->arguments->dry_run) return DONE;
    if (staging->arguments->may_be_sliced && count_copied_bytes(staging) > LARGE_COPIES)
        return TOO_LARGE;
    char *data[MAX_STAGED] = {NULL};
    Status status = DONE;
    for (int i = 0; i < staging->count && status == DONE; i++) {
        typeof(*staging->arrays) *entry = &staging->arrays[i];
        if (!entry->is_copied) {
            data[i] = entry->given ? entry->given->data : NULL;
            continue;
        }
        data[i] = entry->copy.data = take_block(entry->copy.numel * entry->copy.itemsize);
        if (!data[i]) {
            status = OUT_OF_MEMORY;
        } else if (entry->use & READ) {
            status = copy_array(&entry->copy, entry->given, false);
        }
    }
    if (status == DONE) status = kernel(plan, data);
    for (int i = 0; i < staging->count; i++) {
        typeof(*staging->arrays) *entry = &staging->arrays[i];
        if (!entry->is_copied) continue;
        if (status == DONE && entry->use & WRITTEN) {
            status = copy_array(entry->given, &entry->copy, false);
        }
        return_block(entry->copy.data);
    }
    return status;
}
