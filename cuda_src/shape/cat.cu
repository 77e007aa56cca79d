// Copies up to CAPACITY tensors into their places in a result, one for each blockIdx.y. shape.py
// also defines UNIT, the type in which the bytes are moved, and OFFSET.
#include "common/arrays.cuh"

struct Arguments {
    char *result, *sources[CAPACITY];
    struct {
        int64 start;  // in the result
        Walk<2> walk;
    } parts[CAPACITY];
};

extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    using Unit = Pack<UNIT, 1>;  // This gives 16 bytes their alignment.
    auto &part = arguments.parts[blockIdx.y];
    char *to = arguments.result + part.start, *from = arguments.sources[blockIdx.y];
#pragma unroll 1
    for (OFFSET index = first_of_thread(); index < part.walk.count; index += threads_of_grid()) {
        OFFSET offsets[2];
        part.walk.locate(index, offsets);
        *reinterpret_cast<Unit *>(to + offsets[0]) = *reinterpret_cast<Unit *>(from + offsets[1]);
    }
}
