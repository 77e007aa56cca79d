// Global memory. A device pointer is GLOBAL | allocation number | offset, so an access that strays
// from its allocation cannot land in another: it is seen, however near or far.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

enum { OFFSET_BITS = 38, MAX_ALLOCATIONS = 1 << (56 - OFFSET_BITS) };

// New memory is filled with ones, which read as NaN. Only this much of it, so that a test of
// 64-bit offsets does not have to touch gigabytes.
enum { POISONED_BYTES = 64 << 20 };

// A reservation is a range of addresses whose pages are mapped one by one. A caching allocator
// splits it into blocks, so its uses are recorded for each of the smallest of those.
enum { MAPPED_PAGE_BYTES = 2 << 20, BLOCK_BYTES = 512 };
typedef enum { VACANT, MAPPED, ACCESSIBLE } PageState;
typedef struct {
    PageState state;
    u64 mapping_size;  // on a mapping's first page
} Page;

typedef struct {
    u8 *data;
    u64 size;
    int device;
    Uses uses;    // of any part of it
    Page *pages;  // if it is a reservation, and then also:
    Uses *block_uses;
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
    for (u64 at = offset; allocation->pages && at < offset + size;) {
        if (allocation->pages[at / MAPPED_PAGE_BYTES].state != ACCESSIBLE) return NULL;
        at += MAPPED_PAGE_BYTES - at % MAPPED_PAGE_BYTES;
    }
    return allocation->data + offset;
}

// Records a use of bytes that `locate` has found. Returns 0 if that is a race.
static int use(u64 address, u64 size, const Stream *stream, Access access) {
    Allocation *allocation = allocation_of(address);
    if (!allocation->pages) return standin_use(&allocation->uses, stream, access);
    u64 last = (offset_of(address) + size - 1) / BLOCK_BYTES;
    for (u64 block = offset_of(address) / BLOCK_BYTES; block <= last; block++) {
        if (!standin_use(allocation->block_uses + block, stream, access)) return 0;
    }
    return 1;
}

static void poison(u8 *data, u64 size) {
    if (!standin_is_idle) memset(data, 0xff, size < POISONED_BYTES ? size : POISONED_BYTES);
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
            if (!use(address, size, standin_stream, access)) {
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
    poison(allocation->data, size);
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
    if (allocation->pages) return ERROR_INVALID_VALUE;
    free(allocation->data);
    used_bytes[allocation->device] -= allocation->size;
    *allocation = (Allocation){0};
    return SUCCESS;
}

// CUmemAllocationProp and CUmemAccessDesc, as far as they are used.
enum { PINNED = 1, ON_DEVICE = 1, READ_WRITE = 3 };
typedef struct {
    int type, handle_types, location_type, device;
} Properties;
typedef struct {
    int location_type, device, flags;
} Permission;

static int is_valid(const Properties *memory) {
    return memory->type == PINNED && memory->location_type == ON_DEVICE &&
           memory->device == standin_device();
}

static void *untouched(u64 size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                0);
}

Result cuMemGetAllocationGranularity(size_t *granularity, const Properties *memory, int option) {
    IN_CONTEXT();
    *granularity = MAPPED_PAGE_BYTES;
    return is_valid(memory) ? SUCCESS : ERROR_INVALID_VALUE;
}

Result cuMemAddressReserve(u64 *address, size_t size, size_t alignment, u64 wanted, u64 flags) {
    IN_CONTEXT();
    if (!size || size % MAPPED_PAGE_BYTES || flags) return ERROR_INVALID_VALUE;
    if (alignment || wanted || size >> OFFSET_BITS) return ERROR_NOT_SUPPORTED;
    Allocation *allocation = unused_allocation();
    void *data = untouched(size), *uses = untouched(size / BLOCK_BYTES * sizeof(Uses));
    if (!allocation || data == MAP_FAILED || uses == MAP_FAILED) return ERROR_OUT_OF_MEMORY;
    Page *pages = calloc(size / MAPPED_PAGE_BYTES, sizeof(Page));
    *allocation = (Allocation){data, size, standin_device(), .pages = pages, .block_uses = uses};
    *address = GLOBAL | (u64)(allocation - allocations) << OFFSET_BITS;
    return SUCCESS;
}

// A handle is only its size. The memory counts as used while it is mapped.
Result cuMemCreate(u64 *handle, size_t size, const Properties *memory, u64 flags) {
    IN_CONTEXT();
    if (!size || size % MAPPED_PAGE_BYTES || flags || !is_valid(memory)) return ERROR_INVALID_VALUE;
    *handle = size;
    return size > free_bytes() ? ERROR_OUT_OF_MEMORY : SUCCESS;
}

Result cuMemRelease(u64 handle) { return handle ? SUCCESS : ERROR_INVALID_VALUE; }

// Moves whole pages of a reservation from one state to another. Returns the first, or NULL.
static Page *change_pages(u64 address, u64 size, PageState from, PageState to) {
    const Allocation *allocation = allocation_of(address);
    u64 offset = offset_of(address), count = size / MAPPED_PAGE_BYTES;
    if (!allocation->pages || (offset | size) % MAPPED_PAGE_BYTES) return NULL;
    if (offset + size > allocation->size) return NULL;
    Page *first = allocation->pages + offset / MAPPED_PAGE_BYTES;
    for (u64 i = 0; i < count; i++) {
        if (first[i].state != from) return NULL;
    }
    for (u64 i = 0; i < count; i++) first[i].state = to;
    return first;
}

Result cuMemMap(u64 address, size_t size, size_t offset, u64 handle, u64 flags) {
    IN_CONTEXT();
    if (offset || flags || size != handle) return ERROR_INVALID_VALUE;
    Page *first = change_pages(address, size, VACANT, MAPPED);
    if (!first) return ERROR_INVALID_VALUE;
    used_bytes[standin_device()] += first->mapping_size = size;
    poison(allocation_of(address)->data + offset_of(address), size);
    return SUCCESS;
}

Result cuMemSetAccess(u64 address, size_t size, const Permission *permission, size_t count) {
    IN_CONTEXT();
    if (count != 1 || permission->location_type != ON_DEVICE || permission->flags != READ_WRITE ||
        permission->device != allocation_of(address)->device) {
        return ERROR_NOT_SUPPORTED;
    }
    return change_pages(address, size, MAPPED, ACCESSIBLE) ? SUCCESS : ERROR_INVALID_VALUE;
}

Result cuMemUnmap(u64 address, size_t size) {
    IN_CONTEXT();
    Page *first = change_pages(address, size, ACCESSIBLE, VACANT);
    if (!first || first->mapping_size != size) return ERROR_INVALID_VALUE;  // only whole mappings
    first->mapping_size = 0;
    used_bytes[standin_device()] -= size;
    madvise(allocation_of(address)->data + offset_of(address), size, MADV_DONTNEED);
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
    if (!data || use(address, size, stream, access)) return data;
    fprintf(stderr, "stand-in GPU: a copy races with another stream\n");
    return NULL;
}

#define ON_STREAM(handle, size)                     \
    IN_CONTEXT();                                   \
    const Stream *stream = standin_enqueue(handle); \
    if (!stream) return ERROR_INVALID_HANDLE;       \
    if (!size || standin_is_idle) return SUCCESS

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
