// The tensor cores' product of 16-bit floats, summed in float32, which a warp does together.
//
// `a` is 16 x 16, `b` 16 x 8. Lanes 4g to 4g + 3 hold rows g and g + 8 of `a` and of the sums, and
// column g of `b`. Lane 4g + t has columns 2t and 2t + 1 of the sums.
#pragma once

#include "common/prelude.cuh"

template <class T>
constexpr bool has_tensor_cores =
    __CUDA_ARCH__ >= 800 && (is_same<T, float16> || is_same<T, bfloat16>);

// A lane's part of N / 2 x 8 lines of 16 terms each, which lie `pitch` elements apart.
template <int N>
struct Fragment {
    uint32 pairs[N];

    void read(const void *first, int pitch) {
        int lane = threadIdx.x % 32;
        auto own = static_cast<const uint32 *>(first) + lane / 4 * pitch / 2 + lane % 4;
        for (int i = 0; i < N; i++) pairs[i] = own[i % (N / 2) * 4 * pitch + i / (N / 2) * 4];
    }
};

#define MMA(type)                                                                      \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                \
                 ".f32 "                                                               \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])          \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), \
                   "r"(b.pairs[0]), "r"(b.pairs[1]))

template <class T, class Sum>
void multiply_add(const Fragment<4> &a, const Fragment<2> &b, Sum (&sums)[4]) {
    if constexpr (is_same<T, float16>) {
        MMA("f16");
    } else if constexpr (is_same<T, bfloat16>) {
        MMA("bf16");
    }
}

#undef MMA
