// Stream capture, of one stream at a time. As on a GPU, recorded work does not run, a launch keeps
// a copy of its argument, and waiting for the stream spoils the recording.
#include <stdlib.h>
#include <string.h>

#include "driver.h"

typedef struct {
    Work *work;
    u32 count, owners;
    int is_spoilt;
} Graph;

static void *recorded_stream;
static Graph *recording;

int standin_spoil(void *handle) {
    return recording && handle == recorded_stream ? recording->is_spoilt = 1 : 0;
}

int standin_record(void *handle, Work work) {
    if (!recording || handle != recorded_stream) return 0;
    if (work.function) {
        u32 size = work.function->kernel->argument_bytes;
        if (!size) return standin_spoil(handle);
        work.argument = memcpy(malloc(size), work.argument, size);
    }
    recording->work = realloc(recording->work, (recording->count + 1) * sizeof work);
    recording->work[recording->count++] = work;
    return 1;
}

Result cuStreamBeginCapture(void *handle, int mode) {
    IN_CONTEXT();
    if ((uintptr_t)handle <= 1) return ERROR_STREAM_CAPTURE_UNSUPPORTED;  // the default stream
    if (recording) return ERROR_NOT_SUPPORTED;
    recorded_stream = handle;
    recording = calloc(1, sizeof *recording);
    recording->owners = 1;
    return SUCCESS;
}

Result cuGraphDestroy(Graph *graph) {
    if (!graph) return ERROR_INVALID_VALUE;
    if (--graph->owners) return SUCCESS;
    for (u32 i = 0; i < graph->count; i++) free(graph->work[i].argument);
    free(graph->work);
    free(graph);
    return SUCCESS;
}

Result cuStreamEndCapture(void *handle, Graph **graph) {
    IN_CONTEXT();
    if (!recording || handle != recorded_stream) return ERROR_INVALID_VALUE;
    Graph *done = recording;
    recording = NULL;
    *graph = done->is_spoilt ? NULL : done;
    return *graph ? SUCCESS : (cuGraphDestroy(done), ERROR_STREAM_CAPTURE_INVALIDATED);
}

Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, u64 flags) {
    IN_CONTEXT();
    if (!graph || flags) return ERROR_INVALID_VALUE;
    (*executable = graph)->owners++;
    return SUCCESS;
}

Result cuGraphExecDestroy(Graph *graph) { return cuGraphDestroy(graph); }

Result cuGraphLaunch(Graph *graph, void *handle) {
    Result result = graph ? SUCCESS : ERROR_INVALID_VALUE;
    for (u32 i = 0; result == SUCCESS && i < graph->count; i++) {
        Work *work = &graph->work[i];
        u32 *grid = work->grid, *block = work->block;
        if (work->function) {
            result = cuLaunchKernel(work->function, grid[0], grid[1], grid[2], block[0], block[1],
                                    block[2], work->shared_bytes, handle, &work->argument, NULL);
        } else if (work->from) {
            result = cuMemcpyDtoDAsync(work->to, work->from, work->size, handle);
        } else {
            result = cuMemsetD8Async(work->to, work->value, work->size, handle);
        }
    }
    return result;
}
