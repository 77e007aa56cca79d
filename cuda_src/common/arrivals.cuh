// How the last of several blocks knows that it is, and so may combine what all have left for it.
#pragma once

#include "common/prelude.cuh"

// By default they are the blocks along y. `arrivals` counts them, and is 0 between launches.
// What they leave must be read as volatile, since a cached copy may be older.
inline bool is_last_to_arrive(uint32 *arrivals, uint32 blocks = gridDim.y) {
    __shared__ bool is_last;
    __threadfence();  // What a block leaves must be visible before its arrival is.
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        is_last = atomicAdd(arrivals, 1) == blocks - 1;
        if (is_last) *arrivals = 0;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
