// The template of every scan: see teams.cuh and folds.cuh for what is defined before it.
//
// A team goes along its row a tile at a time, one term for each member. It scans the tile in shared
// memory, in log steps, and carries the total on. A few long rows are cut into gridDim.y parts:
// a first launch leaves each part's total, and in the second a part starts from those before it.
#include "reductions/folds.cuh"

void scan(const Fold &fold, const Row &row, Total carry, Offset begin, Offset end) {
    __shared__ Total totals[BLOCK_THREADS];
    Total *own = totals + row.thread();
#pragma unroll 1
    for (Offset tile = begin; tile < end; tile += row.members) {
        Offset i = tile + row.member;
        bool has_term = row.exists && i < end;
        Element element = row.at(i);
        Total total = has_term ? fold.term(element) : fold.start();
#pragma unroll 1
        for (uint32 reach = 1; reach < row.members; reach *= 2) {
            *own = total;
            __syncthreads();
            if (row.member >= reach) total = fold(*(own - reach * row.next_member), total);
            __syncthreads();
        }
        carry = fold(carry, total);
        if (has_term) fold.finish(element, carry, i + 1);
        if (row.members > 1) {
            *own = carry;
            __syncthreads();
            carry = own[(row.members - 1 - row.member) * row.next_member];
            __syncthreads();
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    const Fold fold = {arguments.constants};
    Offset length = (arguments.terms.count + gridDim.y - 1) / gridDim.y;
    Offset begin = blockIdx.y * length, end = min(begin + length, Offset(arguments.terms.count));
    for_each_row(arguments, [&](const Row &row) {
#if HAS_PARTS
        if (!arguments.is_second_pass) {
            Offset stop = min(end, row.length);
            return fold.leave(row, fold.of_terms(row, begin + row.member, row.members, stop));
        }
        scan(fold, row, fold.of_parts(row, blockIdx.y).lanes[0], begin, end);
#else
        scan(fold, row, fold.start(), begin, end);
#endif
    });
}
