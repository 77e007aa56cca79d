// Updates of an element of 4 or 8 bytes that other threads may be updating too.
#pragma once

#include "common/arrays.cuh"

template <class T, class Change>
void update(T *address, Change change) {
    auto attempts = [&](auto *word) {
        auto seen = *word;
        while (true) {
            auto expected = seen;
            auto wanted = bit_cast<decltype(seen)>(T(change(bit_cast<T>(expected))));
            if (wanted == expected || (seen = atomicCAS(word, expected, wanted)) == expected)
                return;
        }
    };
    if constexpr (sizeof(T) == 4) {
        attempts(reinterpret_cast<uint32 *>(address));
    } else {
        attempts(reinterpret_cast<uint64 *>(address));
    }
}

struct Add {
    template <class T>
    static void to(T *address, T value) {
        if constexpr (is_same<T, float32>) {
            // The hardware's atomic add flushes subnormals, which only a tiny addend can produce.
            if (fabs(value) < 0x1p-100f) return update(address, [&](T x) { return x + value; });
        }
        if constexpr (is_same<T, int64>) {
            atomicAdd(reinterpret_cast<uint64 *>(address), uint64(value));
        } else {
            atomicAdd(address, value);
        }
    }
};

struct Multiply {
    template <class T>
    static void to(T *address, T value) {
        update(address, [&](T x) { return x * value; });
    }
};

struct Raise {
    template <class T>
    static void to(T *address, T value) {
        update(address, [&](T x) { return maximum(x, value); });
    }
};

struct Lower {
    template <class T>
    static void to(T *address, T value) {
        update(address, [&](T x) { return minimum(x, value); });
    }
};
