// What reduction.cu, rows.cu and scan.cu share. teams.py defines these:
//
//   KERNEL             the kernel's name
//   FOR_EACH_ARRAY(X)  X(0, float16, result) X(1, float16, x): positions, element types and names
//   ARRAYS             how many those are
//   HAS_PARTS          whether rows are cut into gridDim.y parts, whose totals get an array too
//   LEAD, LEADER       the position and element type of the array that decides T and the order
//   CONSTANTS          the names of float64 numbers among the arguments
//   OFFSET             int32 if every offset fits, and otherwise int64
//   LANES              how many neighbouring elements a thread takes at a time, as a pack
//   PACKS_ROWS         whether those are the same term of several rows, or several terms of a row
//   IS_PACKED          a bit for each array that is dense along a pack. The others are broadcast
//   CAN_FAIL           whether the kernel reports bad data
//
// The arrays broadcast together, and are cut into rows of terms. Each row has a team of threads, a
// power of two. Teams lie along the block's x when the terms are neighbours in memory, and along
// its y when the rows are, so that a warp reads neighbouring elements either way.
#pragma once

#include "common/arrays.cuh"
#include "reductions/totals.cuh"
#if HAS_COMPLEX
#include "common/complex.cuh"
#endif

using T = Wide<LEADER>;
using Offset = OFFSET;

constexpr int BLOCK_THREADS = 256, WARP_THREADS = 32, LOADS_IN_FLIGHT = 2;
constexpr int ROW_LANES = PACKS_ROWS ? LANES : 1;

constexpr bool is_packed(int array) { return IS_PACKED >> array & 1; }

struct Constants {
    float64 CONSTANTS;
};

struct Arguments {
    char *arrays[ARRAYS];
#if HAS_PARTS
    char *totals;
    uint32 *arrivals;  // For each blockIdx.x, how many parts are done. It is 0 between launches.
#endif
#if CAN_FAIL
    Failure failure;
#endif
    int64 is_second_pass;
    int64 teams_lie_along_x;
    Walk<ARRAYS> rows, terms;
    Constants constants;
};

// One term, in every array.
struct Element {
#define MEMBER(position, Type, name) Cell<Type> name;
    FOR_EACH_ARRAY(MEMBER)
    Offset i;  // its position in the row

    // The element in memory that lies `lane` places further along a pack.
    Element beside(int lane) const {
#define BESIDE(position, Type, name) \
    {reinterpret_cast<char *>(name.address + (is_packed(position) ? lane : 0)), 0},
        return {FOR_EACH_ARRAY(BESIDE) i};
    }
};

template <int N, bool IS_DENSE, class Type>
Pack<Stored<Type>, N> read_pack(const Type *from) {
    using Loaded = Pack<Stored<Type>, N>;
    if (IS_DENSE) return *reinterpret_cast<const Loaded *>(from);
    return Loaded::filled(*reinterpret_cast<const Stored<Type> *>(from));
}

// A pack of every array, in registers. The compiler drops the loads of arrays that nobody reads.
template <int N>
struct Packs {
    static constexpr int COUNT = N;
    Element first;  // in memory
#define PACK(position, Type, name) Pack<Stored<Type>, N> name;
    FOR_EACH_ARRAY(PACK)

    static Packs at(Element first) {
#define READ(position, Type, name) read_pack<N, is_packed(position)>(first.name.address),
        return {first, FOR_EACH_ARRAY(READ)};
    }

    Element lane(int n) {
#define LANE(position, Type, name) {reinterpret_cast<char *>(name.lanes + n), 0},
        return {FOR_EACH_ARRAY(LANE) first.i + (PACKS_ROWS ? 0 : n)};
    }
};

template <class Value>
Value from_other_lane(Value own, uint32 lane_bits) {
    uint32 words[(sizeof own + 3) / 4] = {};
    memcpy(words, &own, sizeof own);
    for (uint32 &word : words) word = __shfl_xor_sync(~0u, word, lane_bits);
    memcpy(&own, words, sizeof own);
    return own;
}

// A row, or with PACKS_ROWS a pack of rows, as one member of its team sees it.
struct Row {
    const Arguments &arguments;
    uint32 member, members;
    uint32 next_member;  // The distance in threads to the team's next member.
    Offset index;
    Offset length;  // It is 0 for a team beyond the last row, which only takes part in barriers.
    bool exists;
    Offset starts[ARRAYS];

    static uint32 thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

    Element at(Offset i) const {
        Offset offsets[ARRAYS];
        arguments.terms.locate(i, offsets);
#define CELL(position, Type, name) \
    {arguments.arrays[position], starts[position] + offsets[position]},
        return {FOR_EACH_ARRAY(CELL) i};
    }

    // Calls `visit` with every `step`th of the `Packs` before term `end`, from number `first` on.
    template <class Visit>
    void each(Offset first, Offset step, Offset end, Visit visit) const {
        if constexpr (LANES == 1 || PACKS_ROWS) {
            each_between<LANES>(first, step, end, visit);
        } else {
            // A row need not start at a whole pack, but it starts alike in every packed array.
            Offset head = min(end, Offset(-(starts[LEAD] / Offset(sizeof(LEADER))) & (LANES - 1)));
            Offset body = (end - head) / LANES * LANES;
            each_between<LANES>(head + first * LANES, step * LANES, head + body, visit);
#pragma unroll 1
            for (Offset i = first; i < end - body; i += step) {
                visit(Packs<1>::at(at(i < head ? i : i + body)));
            }
        }
    }

    template <int N, class Visit>
    void each_between(Offset i, Offset step, Offset end, Visit visit) const {
#pragma unroll 1
        for (; i < end; i += LOADS_IN_FLIGHT * step) {
            bool has_next = i + step < end;
            Packs<N> one = Packs<N>::at(at(i)), next = Packs<N>::at(at(has_next ? i + step : i));
            visit(one);
            if (has_next) visit(next);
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

#if HAS_PARTS
    // Where the total of one part of the row waits. Other blocks write it, so it is never cached.
    volatile uint32 *partial(int lane, Offset part, int words) const {
        return reinterpret_cast<uint32 *>(arguments.totals) +
               ((int64(index) * gridDim.y + part) * ROW_LANES + lane) * words;
    }

    template <class Total>
    void leave(int lane, Total total) const {
        static_assert(sizeof(Total) <= 16, "TOTAL_BYTES in teams.py is the room for one");
        uint32 words[(sizeof total + 3) / 4] = {};
        memcpy(words, &total, sizeof total);
        volatile uint32 *to = partial(lane, blockIdx.y, sizeof words / 4);
        for (uint32 word : words) *to++ = word;
    }

    template <class Total>
    Total left(int lane, Offset part) const {
        Total total;
        uint32 words[(sizeof total + 3) / 4];
        volatile uint32 *from = partial(lane, part, sizeof words / 4);
        for (uint32 &word : words) word = *from++;
        memcpy(&total, words, sizeof total);
        return total;
    }
#endif
};

// The whole block stays in this loop together, because of the barriers.
template <class Work>
void for_each_row(const Arguments &arguments, Work work) {
    bool along_x = arguments.teams_lie_along_x;
    uint32 team = along_x ? threadIdx.y : threadIdx.x, teams = along_x ? blockDim.y : blockDim.x;
    Row row = {arguments, along_x ? threadIdx.x : threadIdx.y, along_x ? blockDim.x : blockDim.y,
               along_x ? 1 : blockDim.x};
    Offset count = arguments.rows.count, step = gridDim.x * teams;
#pragma unroll 1
    for (Offset first = blockIdx.x * teams; first < count; first += step) {
        row.index = first + team;
        row.exists = row.index < count;
        row.length = row.exists ? Offset(arguments.terms.count) : 0;
        arguments.rows.locate(row.index, row.starts);
        work(row);
    }
}
