// The template of every reduction: see teams.cuh and folds.cuh for what is defined before it.
//
// Each member of a row's team folds its share of the terms, and the team combines their totals.
// A few long rows would leave the GPU idle, so their terms are dealt to gridDim.y teams. Those
// leave partial totals, and a second launch reduces these. There are no atomics: the order of a
// sum depends on the layout alone, and a result can be reproduced.
#include "reductions/folds.cuh"

// __grid_constant__ lets the walks be indexed where they lie, without a copy for each thread.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    const Fold fold = {arguments.constants};
    for_each_row(arguments, [&](const Row &row) {
        bool is_second_pass = HAS_PARTS && arguments.is_second_pass;
        Total total = is_second_pass ? fold.of_parts(row, arguments.parts)
                                     : fold.of_terms(row, blockIdx.y * row.members + row.member,
                                                     gridDim.y * row.members, row.length);
        if (!row.exists || row.member != 0) return;
        if (HAS_PARTS && !is_second_pass) {
            arguments.partials<Total>(row.index)[blockIdx.y] = total;
        } else {
            fold.finish(row.at(0), total, row.length);
        }
    });
}
