// The two halves of gradient clipping, each for many tensors in one launch. See common/lists.cuh.
// With ORDER, 1, 2 or 0 for infinity, each block leaves its chunk's share of a norm. Without, the
// tensors are multiplied by a number of the type FACTOR.
#include "common/lists.cuh"

#ifdef ORDER
struct Arguments {
    float64 *shares;
    Table table;
};

inline float64 combined(float64 a, float64 b) { return ORDER ? a + b : maximum(a, b); }

extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ float64 of_warps[8];
    float64 total = 0;
    arguments.table.of_block().each([&](auto group) {
        auto pack = group[0];
        for (const ELEMENT &lane : pack.lanes) {
            float64 x = load(&lane);
            total = combined(total, ORDER == 2 ? x * x : fabs(x));
        }
    });
    for (int bit = 1; bit < 32; bit *= 2) total = combined(total, __shfl_xor_sync(~0u, total, bit));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < 8; warp++) total = combined(total, of_warps[warp]);
    arguments.shares[arguments.table.blocks_before + blockIdx.x] = total;
}
#else
struct Arguments {
    ELEMENT *result;  // always 0
    const FACTOR *factor;
    Table table;
};

extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    if (first_of_thread() == 0) store(arguments.result, 0);
    T factor = load(arguments.factor);
    if (factor == 1) return;  // Most steps need no clipping.
    arguments.table.of_block().each([&](auto group) {
        auto pack = group[0];
        for (ELEMENT &lane : pack.lanes) store(&lane, load(&lane) * factor);
        group[0] = pack;
    });
}
#endif
