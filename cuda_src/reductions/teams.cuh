// What reduction.cu, rows.cu and scan.cu share. teams.py defines these:
//
//   KERNEL             the kernel's name
//   FOR_EACH_ARRAY(X)  X(0, float16, result) X(1, float16, x): positions, element types and names
//   ARRAYS             how many those are
//   HAS_PARTS          whether rows are cut into gridDim.y parts, whose totals get an array too
//   LEADER             the element type that decides T, in which the arithmetic is done
//   CONSTANTS          the names of float64 numbers among the arguments
//
// The arrays broadcast together, and are cut into rows of terms. Each row has a team of threads, a
// power of two. Teams lie along the block's x when the terms are neighbours in memory, and along
// its y when the rows are, so that a warp reads neighbouring elements either way.
#pragma once

#include "common/arrays.cuh"
#include "reductions/totals.cuh"

using T = Wide<LEADER>;

constexpr int BLOCK_THREADS = 256, WARP_THREADS = 32, TERMS_IN_FLIGHT = 4;

struct Constants {
    float64 CONSTANTS;
};

struct Arguments {
    char *arrays[ARRAYS + HAS_PARTS];
    int64 parts;
    int64 is_second_pass;
    int64 teams_lie_along_x;
    Walk<ARRAYS> rows, terms;
    Constants constants;

    template <class Total>
    Total *partials(int64 row) const {
        static_assert(sizeof(Total) <= 16, "TOTAL_BYTES in teams.py is the room for one");
        return reinterpret_cast<Total *>(arrays[ARRAYS + HAS_PARTS - 1]) + row * parts;
    }
};

// One term, in every array.
struct Element {
#define MEMBER(position, Type, name) Cell<Type> name;
    FOR_EACH_ARRAY(MEMBER)
    int64 i;  // its position in the row
};

template <class Value>
Value from_other_lane(Value own, uint32 lane_bits) {
    uint32 words[(sizeof own + 3) / 4] = {};
    memcpy(words, &own, sizeof own);
    for (uint32 &word : words) word = __shfl_xor_sync(~0u, word, lane_bits);
    memcpy(&own, words, sizeof own);
    return own;
}

// A row, as one member of its team sees it.
struct Row {
    const Arguments &arguments;
    uint32 member, members;
    uint32 next_member;  // The distance in threads to the team's next member.
    int64 index;
    int64 length;  // It is 0 for a team beyond the last row, which only takes part in the barriers.
    bool exists;
    int64 starts[ARRAYS];

    static uint32 thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

    Element at(int64 i) const {
        int64 offsets[ARRAYS];
        arguments.terms.locate(i, offsets);
#define CELL(position, Type, name) \
    {arguments.arrays[position], starts[position] + offsets[position]},
        return {FOR_EACH_ARRAY(CELL) i};
    }

    // This member's share of the terms from `first` on, in batches whose loads overlap.
    // `read(element)` must not write, and `use(element, what was read)` may.
    template <class Read, class Use>
    void each(int64 first, int64 step, int64 end, Read read, Use use) const {
        int64 i = first;
#pragma unroll 1
        for (; i + (TERMS_IN_FLIGHT - 1) * step < end; i += TERMS_IN_FLIGHT * step) {
            Element a = at(i), b = at(i + step), c = at(i + 2 * step), d = at(i + 3 * step);
            auto of_a = read(a), of_b = read(b), of_c = read(c), of_d = read(d);
            use(a, of_a), use(b, of_b), use(c, of_c), use(d, of_d);
        }
#pragma unroll 1
        for (; i < end; i += step) {
            Element a = at(i);
            use(a, read(a));
        }
    }

    // Combines the members' totals, for all of them: by shuffles in a warp, then in shared memory.
    template <class Total, class Combine>
    Total join(Total own, Combine combine) const {
        __shared__ Total totals[BLOCK_THREADS];
        uint32 distance = next_member, span = next_member * members;
#pragma unroll 1
        for (; distance < span && distance < WARP_THREADS; distance *= 2) {
            own = combine(own, from_other_lane(own, distance));
        }
        if (distance < span) {
            totals[thread()] = own;
            __syncthreads();
            const Total *first = totals + (thread() & ~(span - distance));
            own = *first;
#pragma unroll 1
            for (uint32 far = distance; far < span; far += distance) own = combine(own, first[far]);
            __syncthreads();
        }
        return own;
    }
};

// The whole block stays in this loop together, because of the barriers.
template <class Work>
void for_each_row(const Arguments &arguments, Work work) {
    bool along_x = arguments.teams_lie_along_x;
    uint32 team = along_x ? threadIdx.y : threadIdx.x, teams = along_x ? blockDim.y : blockDim.x;
    Row row = {arguments, along_x ? threadIdx.x : threadIdx.y, along_x ? blockDim.x : blockDim.y,
               along_x ? 1 : blockDim.x};
    int64 count = arguments.rows.count, step = int64(gridDim.x) * teams;
#pragma unroll 1
    for (int64 first = int64(blockIdx.x) * teams; first < count; first += step) {
        row.index = first + team;
        row.exists = row.index < count;
        row.length = row.exists ? arguments.terms.count : 0;
        arguments.rows.locate(row.index, row.starts);
        work(row);
    }
}
