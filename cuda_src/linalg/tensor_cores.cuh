// The tensor cores' product of 16-bit floats, summed in float32, which a warp does together, and
// the loads that feed it.
//
// `a` is 16 x 16, `b` 16 x 8. Lanes 4g to 4g + 3 hold rows g and g + 8 of `a` and of the sums, and
// column g of `b`. Lane 4g + t has columns 2t and 2t + 1 of the sums.
#pragma once

#include "common/arrays.cuh"

template <class T>
constexpr bool has_tensor_cores =
    __CUDA_ARCH__ >= 800 && (is_same<T, float16> || is_same<T, bfloat16>);

// A lane's part of 16 lines of 16 terms: the rows of one `a`, or the columns of two `b`s.
struct Fragment {
    uint32 pairs[4];  // lines 0-7 and then 8-15 of terms 0-7, and the same of terms 8-15

    // Reads from shared memory, where a line's terms are neighbours, or if IS_TRANSPOSED a term's
    // lines are. Each lane names one 16-byte row of the four 8 x 8 quarters.
    template <bool IS_TRANSPOSED = false, class T>
    static Fragment read(const T *first, int pitch) {
        int lane = threadIdx.x % 32;
        const T *row = IS_TRANSPOSED ? first + (lane / 16 * 8 + lane % 8) * pitch + (lane & 8)
                                     : first + lane % 16 * pitch + lane / 16 * 8;
        uint32 address = __cvta_generic_to_shared(row);
        Fragment found;
#define LDMATRIX(how)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(found.pairs[0]), "=r"(found.pairs[1]), "=r"(found.pairs[2]),       \
                   "=r"(found.pairs[3])                                                    \
                 : "r"(address)                                                            \
                 : "memory")
        if constexpr (IS_TRANSPOSED) {
            LDMATRIX(".trans");
        } else {
            LDMATRIX("");
        }
#undef LDMATRIX
        return found;
    }
};

#define MMA(type)                                                                      \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                \
                 ".f32 "                                                               \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])          \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), \
                   "r"(b.pairs[half]), "r"(b.pairs[half + 2]))

// Multiplies `a` by the first or the second `half` of the lines of `b`.
template <class T, class Sum>
void multiply_add(const Fragment &a, const Fragment &b, int half, Sum (&sums)[4]) {
    if constexpr (is_same<T, float16>) {
        MMA("f16");
    } else if constexpr (is_same<T, bfloat16>) {
        MMA("bf16");
    }
}

#undef MMA

// Starts to copy 16 bytes to shared memory, past the registers. Unless `exists`, it writes zeros.
inline void start_copy(void *to, const void *from, bool exists) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32(__cvta_generic_to_shared(to))),
        "l"(from), "r"(exists ? 16 : 0)
        : "memory");
#else
    using Bytes = Pack<uint32, 4>;
    *static_cast<Bytes *>(to) = exists ? *static_cast<const Bytes *>(from) : Bytes{};
#endif
}

// Ends a group of this thread's copies.
inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until only the last GROUPS groups of every thread of the block are under way.
template <int GROUPS = 0>
void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS) : "memory");
#endif
    __syncthreads();
}
