// A contraction without tiles, for those with too few columns to fill one: depthwise convolution
// with both its gradients, a matrix times a vector, and batches of tiny matrices.
//
// A team sums ROWS rows of one column, which share the work of finding each term and reading `b`.
// It is a warp where the terms are many and neighbours in memory, and else a single thread. Its
// rows lie far apart, so that neighbouring teams have neighbouring rows.
#include "linalg/contraction.cuh"

constexpr int ROWS = 9;  // all the taps of a 3 x 3 filter, for its gradient

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    if (arguments.is_second_launch) return arguments.add_partials();

    Index rows = arguments.rows.count, columns = arguments.columns.count;
    Index batches = arguments.batches.count, spacing = (rows + ROWS - 1) / ROWS;
    bool is_warp = arguments.readings[0].along_terms;
    Index members = is_warp ? WARP : 1, member = threadIdx.x % members;
    Index team = Index(blockIdx.x) * (THREADS / members) + threadIdx.x / members;
    if (team >= batches * columns * spacing) return;

    bool innermost = arguments.batch_is_innermost;
    Index batch = innermost ? team % batches : team / (columns * spacing);
    Index rest = innermost ? team / batches : team % (columns * spacing);
    Index top = rest % spacing, column = rest / spacing, part = blockIdx.y;
    Index first = part * arguments.terms_per_part;
    Index end = min(first + arguments.terms_per_part, arguments.terms.count);

    Position from = arguments.locate(batch, 0, column);
    Place places[ROWS];
    Sum sums[ROWS] = {};
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        places[i] = arguments.rows.place(A, top + i * spacing, rows, from);
    }
#pragma unroll 1
    for (Index term = first + member; term < end; term += members) {
        Position at = arguments.terms.locate(term);
        Sum factor = load(arguments.b + Index(from.offsets[B] + at.offsets[B]));
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            bool inside = arguments.is_inside(A, places[i], at.in(A));
            Sum value = inside ? load(arguments.a + Index(places[i].offset + at.offsets[A])) : 0;
            if (inside || !arguments.skips_outside) sums[i] += value * factor;
        }
    }
#pragma unroll 1
    for (int distance = members / 2; distance; distance /= 2) {
#pragma unroll
        for (Sum &sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        Index row = top + i * spacing;
        if (member || row >= rows) break;
        if (arguments.parts > 1) {
            arguments.leave_partial(part, batch, row, column, sums[i]);
        } else {
            Position at = arguments.rows.locate(row, from);
            arguments.finish(at.offsets[RESULT], at.offsets[BIAS], sums[i]);
        }
    }
}
