// The template of every reduction: see teams.cuh and folds.cuh for what is defined before it.
//
// Each member of a row's team folds its share of the terms, and the team combines their totals.
// A few long rows would leave the GPU idle, so their terms are dealt to gridDim.y teams. Those
// leave partial totals, and whichever block is the last to do so adds these up, in their order.
// So the order of a sum depends on the layout alone, and a result can be reproduced.
#include "common/arrivals.cuh"
#include "reductions/folds.cuh"

// __grid_constant__ lets the walks be indexed where they lie, without a copy for each thread.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    const Fold fold = {arguments.constants};
    for_each_row(arguments, [&](const Row &row) {
        auto totals = fold.of_terms(row, blockIdx.y * row.members + row.member,
                                    gridDim.y * row.members, row.length);
#if HAS_PARTS  // Then a block has only one turn in this loop.
        fold.leave(row, totals);
        if (!is_last_to_arrive(arguments.arrivals + blockIdx.x)) return;
        totals = fold.of_parts(row, gridDim.y);
#endif
        if (!row.exists || row.member != 0) return;
        Element first = row.at(0);
#pragma unroll
        for (int lane = 0; lane < ROW_LANES; lane++) {
            fold.finish(first.beside(lane), totals.lanes[lane], row.length);
        }
    });
}
