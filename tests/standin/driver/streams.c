// Streams and events, and the check that streams which share memory wait for each other.
//
// All work runs at once, so order is only kept on paper: each stream has a vector clock, which says
// how much of every stream's work is sure to be done before its own next piece starts. The host
// has one too, which moves when it waits. Work is "not ready" until the host has waited or asked
// twice, so a caller must cope with both answers.
#include <stdlib.h>
#include <time.h>

#include "driver.h"

enum {
    MAX_STREAMS = 256,
    NON_BLOCKING = 1,
    LEGACY_HANDLE = 1,
    DISABLE_TIMING = 2,
    EVENT_FLAGS = 7
};

typedef struct {
    u32 of[MAX_STREAMS];
} Clock;

struct Stream {
    int device, was_asked;
    Clock clock;
};

typedef struct {
    int device, is_timed, is_recorded, was_asked;
    double milliseconds;
    Clock clock;
} Event;

static Stream streams[MAX_STREAMS] = {{.device = 0}, {.device = 1}};  // the default ones first
static u32 stream_count = MAX_DEVICES;
static Clock host;

static void merge(Clock *into, const Clock *from) {
    for (u32 i = 0; i < stream_count; i++) {
        if (into->of[i] < from->of[i]) into->of[i] = from->of[i];
    }
}

static int host_has_seen(const Clock *clock) {
    for (u32 i = 0; i < stream_count; i++) {
        if (host.of[i] < clock->of[i]) return 0;
    }
    return 1;
}

static Stream *stream_of(void *handle) {
    if ((uintptr_t)handle <= LEGACY_HANDLE) return &streams[standin_device()];
    Stream *stream = handle;
    return streams <= stream && stream < streams + stream_count ? stream : NULL;
}

Stream *standin_enqueue(void *handle) {
    Stream *stream = stream_of(handle);
    if (!stream || stream->device != standin_device()) return NULL;
    merge(&stream->clock, &host);
    stream->clock.of[stream - streams]++;
    stream->was_asked = 0;
    return stream;
}

static int precedes(Moment earlier, const Stream *stream) {
    return earlier.time <= stream->clock.of[earlier.stream];
}

int standin_use(Uses *uses, const Stream *stream, Access access) {
    if (access == ATOMIC) return 1;
    Moment now = {stream - streams, stream->clock.of[stream - streams]};
    if (!precedes(uses->write, stream)) return 0;
    if (access == WRITE) {
        uses->write = now;
        return precedes(uses->read, stream) && precedes(uses->other_read, stream);
    }
    if (uses->read.stream != now.stream) uses->other_read = uses->read;
    uses->read = now;
    return 1;
}

static Result wait_for(const Clock *clock, int device) {
    merge(&host, clock);
    return standin_take_fault(device);
}

static Result query(const Clock *clock, int device, int *was_asked) {
    if (!host_has_seen(clock) && !(*was_asked)++) return ERROR_NOT_READY;
    return wait_for(clock, device);
}

Result cuCtxSynchronize(void) {
    IN_CONTEXT();
    for (u32 i = 0; i < stream_count; i++) {
        if (streams[i].device == standin_device()) merge(&host, &streams[i].clock);
    }
    return standin_take_fault(standin_device());
}

Result cuStreamCreateWithPriority(Stream **stream, u32 flags, int priority) {
    IN_CONTEXT();
    if (flags != NON_BLOCKING) return flags ? ERROR_INVALID_VALUE : ERROR_NOT_SUPPORTED;
    if (stream_count == MAX_STREAMS) return ERROR_OUT_OF_MEMORY;
    *stream = &streams[stream_count++];
    (*stream)->device = standin_device();
    return SUCCESS;
}

Result cuStreamSynchronize(void *handle) {
    IN_CONTEXT();
    if (standin_spoil(handle)) return ERROR_STREAM_CAPTURE_UNSUPPORTED;
    Stream *stream = stream_of(handle);
    return stream ? wait_for(&stream->clock, stream->device) : ERROR_INVALID_HANDLE;
}

Result cuStreamQuery(void *handle) {
    IN_CONTEXT();
    Stream *stream = stream_of(handle);
    if (!stream) return ERROR_INVALID_HANDLE;
    return query(&stream->clock, stream->device, &stream->was_asked);
}

// The event may belong to another device.
Result cuStreamWaitEvent(void *handle, Event *event, u32 flags) {
    IN_CONTEXT();
    Stream *stream = stream_of(handle);
    if (!stream || !event) return ERROR_INVALID_HANDLE;
    if (flags) return ERROR_INVALID_VALUE;
    merge(&stream->clock, &event->clock);
    return SUCCESS;
}

Result cuEventCreate(Event **event, u32 flags) {
    IN_CONTEXT();
    if (flags & ~EVENT_FLAGS) return ERROR_INVALID_VALUE;
    if (!(*event = calloc(1, sizeof **event))) return ERROR_OUT_OF_MEMORY;
    (*event)->device = standin_device();
    (*event)->is_timed = !(flags & DISABLE_TIMING);
    return SUCCESS;
}

Result cuEventDestroy(Event *event) {
    IN_CONTEXT();
    free(event);
    return event ? SUCCESS : ERROR_INVALID_HANDLE;
}

Result cuEventRecord(Event *event, void *handle) {
    IN_CONTEXT();
    Stream *stream = stream_of(handle);
    if (!event || !stream || event->device != stream->device) return ERROR_INVALID_HANDLE;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    stream->clock.of[stream - streams]++;
    event->clock = stream->clock;
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    event->is_recorded = 1;
    event->was_asked = 0;
    return SUCCESS;
}

Result cuEventSynchronize(Event *event) {
    IN_CONTEXT();
    return event ? wait_for(&event->clock, event->device) : ERROR_INVALID_HANDLE;
}

Result cuEventQuery(Event *event) {
    IN_CONTEXT();
    return event ? query(&event->clock, event->device, &event->was_asked) : ERROR_INVALID_HANDLE;
}

static int has_time(const Event *event) { return event && event->is_timed && event->is_recorded; }

Result cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    IN_CONTEXT();
    if (!has_time(start) || !has_time(end) || start->device != end->device) {
        return ERROR_INVALID_HANDLE;
    }
    if (!host_has_seen(&start->clock) || !host_has_seen(&end->clock)) return ERROR_NOT_READY;
    *milliseconds = end->milliseconds - start->milliseconds;
    return SUCCESS;
}
