// The template of every reduction. reduction.py defines these before it includes this file:
//
//   KERNEL           its name
//   RESULT, OPERAND  element types
//   TERM             what the operand's element x, at position i among the reduced, contributes
//   START            the total of no terms
//   COMBINE          the total of two totals, a and b
//   FINISH           the result, from the total a of n terms
//   BLOCK_THREADS    the most threads that a block has
//   MAX_LOOPS        the most loops that a Walk can hold
//
// Each output has a team of threads, a power of two. Each member folds its share of the terms, and
// the team then combines its totals as a tree, in shared memory. Teams lie along the block's x when
// the terms are neighbours in memory and along its y when the outputs are, so that a warp reads
// neighbouring elements either way.
//
// A few long reductions would leave the GPU idle, so their terms are dealt to gridDim.y teams.
// Those leave partial totals, and a second launch reduces these. There are no atomics: the order of
// a sum depends on the layout alone, and a result can be reproduced.
#include "functions.cuh"

using T = Wide<OPERAND>;

auto term(T x, int64 i) { return TERM; }
using Total = decltype(term(T(), 0));
Total combine(Total a, Total b) { return COMBINE; }
auto finish(Total a, int64 n) { return FINISH; }

static_assert(sizeof(Total) <= 16, "TOTAL_BYTES in reduction.py is the room for a partial total");

struct Arguments {
    char *result;
    const char *operand;
    Total *partials;  // [outputs.count][parts], when there are several parts
    int64 parts;
    int64 is_second_pass;
    int64 teams_lie_along_x;
    Walk<2> outputs;  // in the result and in the operand
    Walk<1> terms;    // in the operand
};

// The total of every `step`th term from `first` on.
Total fold(const Arguments &arguments, int64 output, int64 offset, int64 first, int64 step) {
    Total total = START;
    if (arguments.is_second_pass) {
        const Total *partials = arguments.partials + output * arguments.parts;
#pragma unroll 1
        for (int64 i = first; i < arguments.parts; i += step) total = combine(total, partials[i]);
        return total;
    }
#pragma unroll 1
    for (int64 i = first; i < arguments.terms.count; i += step) {
        int64 further[1];
        arguments.terms.locate(i, further);
        T x = load(reinterpret_cast<const OPERAND *>(arguments.operand + offset + further[0]));
        total = combine(total, term(x, i));
    }
    return total;
}

extern "C" __global__ void KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ Total totals[BLOCK_THREADS];
    Total *own = totals + threadIdx.y * blockDim.x + threadIdx.x;

    bool along_x = arguments.teams_lie_along_x;
    uint32 member = along_x ? threadIdx.x : threadIdx.y,
           members = along_x ? blockDim.x : blockDim.y;
    uint32 team = along_x ? threadIdx.y : threadIdx.x, teams = along_x ? blockDim.y : blockDim.x;
    uint32 next_member = along_x ? 1 : blockDim.x;  // its distance in `totals`

    // The whole block stays in this loop together, because of the barriers.
    int64 outputs = arguments.outputs.count, step = int64(gridDim.x) * teams;
    for (int64 first = int64(blockIdx.x) * teams; first < outputs; first += step) {
        int64 output = first + team, offsets[2];
        bool has_work = output < outputs;
        if (has_work) {
            arguments.outputs.locate(output, offsets);
            *own = fold(arguments, output, offsets[1], blockIdx.y * members + member,
                        gridDim.y * members);
        }
        for (uint32 half = members / 2; half > 0; half /= 2) {
            __syncthreads();
            if (has_work && member < half) *own = combine(*own, own[half * next_member]);
        }
        if (has_work && member == 0 && gridDim.y > 1) {
            arguments.partials[output * arguments.parts + blockIdx.y] = *own;
        } else if (has_work && member == 0) {
            RESULT *result = reinterpret_cast<RESULT *>(arguments.result + offsets[0]);
            store(result, finish(*own, arguments.terms.count));
        }
        __syncthreads();
    }
}
