// What every kernel needs: element types, conversions, and the walk from an index to an address.
//
// NVRTC has no system headers, and NVIDIA's own cost more to compile than our kernels do, so
// nothing is included. Every function here is a device function: see OPTIONS in compiler.py.
#pragma once

// Element types have the names of the dtypes.
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// These are only a way to store numbers: `load` widens them, and `store` rounds.
struct float16 {
    uint16 bits;
};
struct bfloat16 {
    uint16 bits;
};

// Sixteen bytes that are copied without being interpreted.
struct uint128 {
    uint64 low, high;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;
template <class T>
constexpr bool is_floating = is_same<T, float32> || is_same<T, float64>;
template <class T>
constexpr bool is_complex = false;  // See complex.cuh.

template <class T>
T load(const T *from) {
    return *from;
}

// A view of other data as bool may hold any byte.
inline bool load(const bool *from) { return *reinterpret_cast<const uint8 *>(from) != 0; }

inline float32 load(const float16 *from) {
    float32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(from->bits));
    return value;
}

inline float32 load(const bfloat16 *from) { return __uint_as_float(uint32(from->bits) << 16); }

// The type that arithmetic on stored elements of type T is done in.
template <class T>
using Wide = decltype(load(static_cast<const T *>(nullptr)));

// Converts as PyTorch does.
template <class T, class Value>
void store(T *to, Value value) {
    if constexpr (is_same<T, float16>) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(float32(value)));
    } else if constexpr (is_same<T, bfloat16>) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to->bits) : "f"(float32(value)));
#else
        // Round to nearest, with ties to even. A NaN must not round up to infinity.
        uint32 bits = __float_as_uint(float32(value));
        to->bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    } else if constexpr (is_floating<Value> && !is_floating<T> && !is_same<T, bool> &&
                         !is_same<T, uint64> && !is_complex<T>) {
        *to = T(int64(value));  // This wraps, where a direct conversion would saturate.
    } else {
        *to = T(value);
    }
}

// Divides by `size` with one multiplication, as long as the dividend fits 32 bits. loops.py packs
// it.
struct Divisor {
    int64 size;
    uint64 inverse;  // just over 2^64 / size, or 0 for a size below 2

    uint64 into(uint64 dividend) const {
        if (inverse == 0) return dividend;
        return dividend >> 32 ? dividend / size : __umul64hi(uint32(dividend), inverse);
    }
    int64 into(int64 dividend) const { return into(uint64(dividend)); }
    int32 into(int32 dividend) const {
        return inverse == 0 ? dividend : __umul64hi(uint32(dividend), inverse);
    }
};

#ifndef MAX_LOOPS
#define MAX_LOOPS 1  // the most loops that a Walk can hold
#endif

// Nested loops over the elements of N arrays, innermost first. loops.py packs it.
// Sizes and strides are data, so one compiled kernel serves every shape.
template <int N>
struct Walk {
    int64 count;  // the product of the sizes
    int64 ndim;   // at least 1
    struct Loop : Divisor {
        int64 strides[N];  // in bytes
    } loops[MAX_LOOPS];

    // Finds the offset of element number `index` in each array. Offset is int32 if they all fit.
    template <class Offset>
    void locate(Offset index, Offset (&offsets)[N]) const {
        for (Offset &offset : offsets) offset = 0;
        int last = ndim - 1;
#pragma unroll 1
        for (int loop = 0; loop < last; loop++) {
            Offset outer = loops[loop].into(index);
            Offset position = index - outer * Offset(loops[loop].size);
            for (int i = 0; i < N; i++) offsets[i] += position * Offset(loops[loop].strides[i]);
            index = outer;
        }
        // The outermost loop needs no division, so dense arrays need none at all.
        for (int i = 0; i < N; i++) offsets[i] += index * Offset(loops[last].strides[i]);
    }
};

// How a kernel tells the host that its data was bad: see failures.py.
struct Failure {
    int64 *record;  // the number of the first failure, and its value
    int64 number;

    void report(int64 value = 0) const {
        if (atomicCAS(reinterpret_cast<uint64 *>(record), 0, number) == 0) record[1] = value;
    }
};
