// Typed access to elements that lie at byte offsets.
#pragma once

#include "common/functions.cuh"

// One element. `*cell` is its widened value, and assigning to it rounds.
template <class T>
struct Cell {
    T *address;

    Cell(char *base, int64 offset) : address(reinterpret_cast<T *>(base + offset)) {}
    Wide<T> operator*() const { return load(address); }
    template <class Value>
    void operator=(Value value) const {
        store(address, value);
    }
};

// The type to copy an element as. A view of other data as bool may hold any byte.
template <class T>
struct Storage {
    using Type = T;
};
template <>
struct Storage<bool> {
    using Type = uint8;
};
template <class T>
using Stored = typename Storage<T>::Type;

// Neighbouring elements, which are loaded and stored 16 bytes at a time.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T lanes[N];

    static Pack filled(T value) {
        Pack pack;
        for (T &lane : pack.lanes) lane = value;
        return pack;
    }
};

// Returns a value as it would be after being stored as T.
template <class T, class Value>
Wide<T> rounded(Value value) {
    T stored;
    store(&stored, value);
    return load(&stored);
}

template <class To, class From>
To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The index of this thread's first piece of work, and the distance to its next.
inline int64 first_of_thread() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
inline int64 threads_of_grid() { return int64(gridDim.x) * blockDim.x; }
