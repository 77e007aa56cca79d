// Philox4x32-10 (Salmon and others, 2011), which turns a counter and a key into 128 random bits.
#pragma once

#include "common/prelude.cuh"

struct Words {
    uint32 each[4];

    static Words philox(uint64 counter, uint64 key) {
        uint32 a = counter, b = counter >> 32, c = 0, d = 0, low = key, high = key >> 32;
#pragma unroll
        for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
            uint64 of_a = uint64(0xD2511F53) * a, of_c = uint64(0xCD9E8D57) * c;
            a = uint32(of_c >> 32) ^ b ^ low, b = of_c;
            c = uint32(of_a >> 32) ^ d ^ high, d = of_a;
        }
        return {{a, b, c, d}};
    }

    // The nth number in [0, 1): there are four of float32, or two of float64.
    template <class T>
    T fraction(int n) const {
        if constexpr (is_same<T, float32>) {
            return (each[n] >> 8) * 0x1p-24f;
        } else {
            return ((uint64(each[2 * n]) << 32 | each[2 * n + 1]) >> 11) * 0x1p-53;
        }
    }
};

// Dropout keeps an element if its word is at least this.
inline uint32 least_kept(float64 p) { return p * 0x1p32; }

// Element number `index` gets word `index % 4` of counter `index / 4`, so a pack shares counters.
inline bool is_kept(uint64 index, uint64 key, float64 p) {
    Words words = Words::philox(index / 4, key);
    uint32 even = index & 2 ? words.each[2] : words.each[0];
    uint32 odd = index & 2 ? words.each[3] : words.each[1];
    return (index & 1 ? odd : even) >= least_kept(p);
}
