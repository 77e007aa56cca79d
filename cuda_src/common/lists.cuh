// Lists of dense tensors that one launch goes through. lists.py defines these:
//
//   ELEMENT   the element type of all the tensors
//   LISTS     how many lists there are. The tensors at one position of each are laid out alike
//   CAPACITY  the most positions in a launch
//   CHUNK     how many elements a block takes
//   LANES     how many a thread takes at a time, where all the tensors are aligned
#pragma once

#include "common/arrays.cuh"

using T = Wide<ELEMENT>;

// Neighbouring elements of every list.
template <int N>
struct Group {
    static constexpr int COUNT = N;
    ELEMENT *const (&arrays)[LISTS];
    int64 index;

    Pack<ELEMENT, N> &operator[](int list) const {
        return *reinterpret_cast<Pack<ELEMENT, N> *>(arrays[list] + index);
    }
};

struct Entry {
    int64 first_block, count;
    ELEMENT *arrays[LISTS];  // null for a list that is switched off

    // Calls `visit` with each `Group` of this thread's share of the block's chunk.
    template <class Visit>
    void each(Visit visit) const {
        int64 begin = (blockIdx.x - first_block) * CHUNK, end = min(begin + CHUNK, count);
        if constexpr (LANES > 1) {
            uint64 addresses = 0;
            for (ELEMENT *array : arrays) addresses |= uint64(array);
            int64 whole = addresses % 16 ? begin : end - (end - begin) % LANES;
#pragma unroll 1
            for (int64 i = begin + threadIdx.x * LANES; i < whole; i += blockDim.x * LANES) {
                visit(Group<LANES>{arrays, i});
            }
            begin = whole;
        }
#pragma unroll 1
        for (int64 i = begin + threadIdx.x; i < end; i += blockDim.x) visit(Group<1>{arrays, i});
    }
};

struct Table {
    int64 used;           // of the entries
    int64 blocks_before;  // in earlier launches
    Entry entries[CAPACITY];

    Entry of_block() const {
        int low = 0;
        for (int high = used; high - low > 1;) {
            int middle = (low + high) / 2;
            (entries[middle].first_block <= blockIdx.x ? low : high) = middle;
        }
        return entries[low];
    }
};
