// Global memory. A device pointer is GLOBAL | allocation number | offset, so an access that strays
// from its allocation cannot land in another: it is seen, however near or far.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { OFFSET_BITS = 36, MAX_ALLOCATIONS = 1 << (56 - OFFSET_BITS) };

// New memory is filled with ones, which read as NaN. Only this much of it, so that a test of
// 64-bit offsets does not have to touch gigabytes.
enum { POISONED_BYTES = 64 << 20 };

typedef struct {
    u8 *data;
    u64 size;
    int device;
    Uses uses;  // of any part of it
} Allocation;

static Allocation allocations[MAX_ALLOCATIONS];
static u64 newest, used_bytes[MAX_DEVICES];

static u64 offset_of(u64 address) { return address % (1ull << OFFSET_BITS); }

static Allocation *allocation_of(u64 address) {
    return &allocations[(address >> OFFSET_BITS) % MAX_ALLOCATIONS];
}

// Where the bytes are kept, or NULL unless they all lie in one live allocation.
static u8 *locate(u64 address, u64 size) {
    const Allocation *allocation = allocation_of(address);
    u64 offset = offset_of(address);
    if ((address & SPACE_MASK) != GLOBAL || !allocation->data) return NULL;
    if (size > allocation->size || offset > allocation->size - size) return NULL;
    return allocation->data + offset;
}

void *standin_access(u64 address, u32 size, Access access) {
    if (address & (size - 1)) standin_fault(ERROR_MISALIGNED_ADDRESS, "misaligned access", address);
    switch (address & SPACE_MASK) {
        case GLOBAL: {
            u8 *data = locate(address, size);
            Allocation *allocation = allocation_of(address);
            if (!data) {
                standin_fault(ERROR_ILLEGAL_ADDRESS, "access outside a live allocation", address);
            }
            if (allocation->device != standin_launch_device) {
                standin_fault(ERROR_ILLEGAL_ADDRESS, "access to another device's memory", address);
            }
            if (!standin_use(&allocation->uses, standin_stream, access)) {
                standin_fault(ERROR_LAUNCH_FAILED, "race with another stream", address);
            }
            return data;
        }
        case SHARED:
            return standin_access_shared(address - SHARED, size, access);
        case DIRECT:
            return (void *)(address - DIRECT);
        default:
            standin_fault(ERROR_ILLEGAL_ADDRESS, "not a device pointer", address);
    }
}

// Numbers are taken in rotation, so a freed pointer stays invalid for a long time.
static Allocation *unused_allocation(void) {
    for (int tries = 0; tries < MAX_ALLOCATIONS; tries++) {
        newest = newest % (MAX_ALLOCATIONS - 2) + 1;
        if (!allocations[newest].data) return &allocations[newest];
    }
    return NULL;
}

static u64 free_bytes(void) {
    u64 total = standin_memory_bytes(), used = used_bytes[standin_device()];
    return total > used ? total - used : 0;
}

Result cuMemAlloc(u64 *address, size_t size) {
    IN_CONTEXT();
    if (!size) return ERROR_INVALID_VALUE;
    if (size > free_bytes()) return ERROR_OUT_OF_MEMORY;
    Allocation *allocation = unused_allocation();
    if (!allocation || !(allocation->data = malloc(size))) return ERROR_OUT_OF_MEMORY;
    memset(allocation->data, 0xff, size < POISONED_BYTES ? size : POISONED_BYTES);
    allocation->size = size;
    allocation->device = standin_device();
    used_bytes[allocation->device] += size;
    *address = GLOBAL | (u64)(allocation - allocations) << OFFSET_BITS;
    return SUCCESS;
}

Result cuMemFree(u64 address) {
    IN_CONTEXT();
    if (offset_of(address) || !locate(address, 1)) return ERROR_INVALID_VALUE;
    Allocation *allocation = allocation_of(address);
    free(allocation->data);
    used_bytes[allocation->device] -= allocation->size;
    *allocation = (Allocation){0};
    return SUCCESS;
}

Result cuMemHostAlloc(void **address, size_t size, u32 flags) {
    enum { PORTABLE = 1, PAGE_BYTES = 4096 };
    IN_CONTEXT();
    if (!size) return ERROR_INVALID_VALUE;
    if (flags & ~PORTABLE) return ERROR_NOT_SUPPORTED;
    return posix_memalign(address, PAGE_BYTES, size) ? ERROR_OUT_OF_MEMORY : SUCCESS;
}

Result cuMemAllocHost(void **address, size_t size) { return cuMemHostAlloc(address, size, 0); }

Result cuMemFreeHost(void *address) {
    IN_CONTEXT();
    free(address);
    return SUCCESS;
}

Result cuMemGetInfo(size_t *unused, size_t *total) {
    IN_CONTEXT();
    *unused = free_bytes();
    *total = standin_memory_bytes();
    return SUCCESS;
}

Result cuPointerGetAttribute(int *value, int attribute, u64 address) {
    enum { DEVICE_ORDINAL = 9 };
    IN_CONTEXT();
    if (attribute != DEVICE_ORDINAL) return ERROR_NOT_SUPPORTED;
    if (!locate(address, 1)) return ERROR_INVALID_VALUE;
    *value = allocation_of(address)->device;
    return SUCCESS;
}

// The bytes for a copy to use, or NULL if they are not there or another stream may be at them.
static u8 *claim(u64 address, u64 size, const Stream *stream, Access access) {
    u8 *data = locate(address, size);
    if (!data || standin_use(&allocation_of(address)->uses, stream, access)) return data;
    fprintf(stderr, "stand-in GPU: a copy races with another stream\n");
    return NULL;
}

#define ON_STREAM(handle, size)                     \
    IN_CONTEXT();                                   \
    const Stream *stream = standin_enqueue(handle); \
    if (!stream) return ERROR_INVALID_HANDLE;       \
    if (!size) return SUCCESS

static Result copy(void *to, const void *from, size_t size) {
    if (!to || !from) return ERROR_INVALID_VALUE;
    memmove(to, from, size);
    return SUCCESS;
}

Result cuMemcpyHtoDAsync(u64 to, const void *from, size_t size, void *handle) {
    ON_STREAM(handle, size);
    if (standin_spoil(handle)) return ERROR_NOT_SUPPORTED;
    return copy(claim(to, size, stream, WRITE), from, size);
}

Result cuMemcpyDtoHAsync(void *to, u64 from, size_t size, void *handle) {
    ON_STREAM(handle, size);
    if (standin_spoil(handle)) return ERROR_NOT_SUPPORTED;
    return copy(to, claim(from, size, stream, READ), size);
}

Result cuMemcpyDtoDAsync(u64 to, u64 from, size_t size, void *handle) {
    ON_STREAM(handle, size);
    if (standin_record(handle, (Work){.to = to, .from = from, .size = size})) return SUCCESS;
    if (to < from + size && from < to + size) return ERROR_INVALID_VALUE;  // undefined on a GPU
    const u8 *source = claim(from, size, stream, READ);
    return copy(claim(to, size, stream, WRITE), source, size);
}

Result cuMemcpyPeerAsync(u64 to, void *to_context, u64 from, void *from_context, size_t size,
                         void *handle) {
    if (standin_device_of(to_context) != allocation_of(to)->device ||
        standin_device_of(from_context) != allocation_of(from)->device) {
        return ERROR_INVALID_VALUE;
    }
    return cuMemcpyDtoDAsync(to, from, size, handle);
}

Result cuMemsetD8Async(u64 to, u8 value, size_t size, void *handle) {
    ON_STREAM(handle, size);
    if (standin_record(handle, (Work){.to = to, .size = size, .value = value})) return SUCCESS;
    u8 *data = claim(to, size, stream, WRITE);
    if (!data) return ERROR_INVALID_VALUE;
    memset(data, value, size);
    return SUCCESS;
}

// The plain forms use the default stream, and only a download is sure to make the host wait.
Result cuMemcpyHtoD(u64 to, const void *from, size_t size) {
    return cuMemcpyHtoDAsync(to, from, size, NULL);
}

Result cuMemcpyDtoH(void *to, u64 from, size_t size) {
    return cuMemcpyDtoHAsync(to, from, size, NULL) ?: cuStreamSynchronize(NULL);
}

Result cuMemcpyDtoD(u64 to, u64 from, size_t size) {
    return cuMemcpyDtoDAsync(to, from, size, NULL);
}

Result cuMemsetD8(u64 to, u8 value, size_t size) { return cuMemsetD8Async(to, value, size, NULL); }
