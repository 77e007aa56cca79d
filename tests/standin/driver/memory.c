// Global memory. A device pointer is GLOBAL | allocation number | offset, so an access that strays
// from its allocation cannot land in another: it is seen, however near or far.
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
} Allocation;

static Allocation allocations[MAX_ALLOCATIONS];
static u64 newest, used_bytes;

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
            if (data) return data;
            standin_fault(ERROR_ILLEGAL_ADDRESS, "access outside a live allocation", address);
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

Result cuMemAlloc(u64 *address, size_t size) {
    IN_CONTEXT();
    if (!size) return ERROR_INVALID_VALUE;
    if (size > MEMORY_BYTES - used_bytes) return ERROR_OUT_OF_MEMORY;
    Allocation *allocation = unused_allocation();
    if (!allocation || !(allocation->data = malloc(size))) return ERROR_OUT_OF_MEMORY;
    memset(allocation->data, 0xff, size < POISONED_BYTES ? size : POISONED_BYTES);
    allocation->size = size;
    used_bytes += size;
    *address = GLOBAL | (u64)(allocation - allocations) << OFFSET_BITS;
    return SUCCESS;
}

Result cuMemFree(u64 address) {
    IN_CONTEXT();
    if (offset_of(address) || !locate(address, 1)) return ERROR_INVALID_VALUE;
    Allocation *allocation = allocation_of(address);
    free(allocation->data);
    used_bytes -= allocation->size;
    *allocation = (Allocation){0};
    return SUCCESS;
}

Result cuMemAllocHost(void **address, size_t size) {
    IN_CONTEXT();
    if (!size) return ERROR_INVALID_VALUE;
    return (*address = malloc(size)) ? SUCCESS : ERROR_OUT_OF_MEMORY;
}

Result cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    IN_CONTEXT();
    *free_bytes = MEMORY_BYTES - used_bytes;
    *total_bytes = MEMORY_BYTES;
    return SUCCESS;
}

static Result copy(void *to, const void *from, size_t size) {
    if (!size) return SUCCESS;
    if (!to || !from) return ERROR_INVALID_VALUE;
    memmove(to, from, size);
    return SUCCESS;
}

Result cuMemcpyHtoD(u64 to, const void *from, size_t size) {
    IN_CONTEXT();
    return copy(locate(to, size), from, size);
}

Result cuMemcpyDtoH(void *to, u64 from, size_t size) {
    IN_CONTEXT();
    Result fault = standin_take_fault();
    return fault != SUCCESS ? fault : copy(to, locate(from, size), size);
}

Result cuMemcpyDtoD(u64 to, u64 from, size_t size) {
    IN_CONTEXT();
    if (to < from + size && from < to + size) return ERROR_INVALID_VALUE;  // undefined on a GPU
    return copy(locate(to, size), locate(from, size), size);
}

Result cuMemsetD8(u64 to, u8 value, size_t size) {
    IN_CONTEXT();
    u8 *data = locate(to, size);
    if (!data) return size ? ERROR_INVALID_VALUE : SUCCESS;
    memset(data, value, size);
    return SUCCESS;
}
