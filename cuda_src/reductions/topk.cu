// The positions of the first k elements in each row's sorted order, without sorting the rest.
// sorting.py defines ELEMENT, and MOST_KEPT, the largest k.
//
// A block has a row. Each element gets a rank key: its value as an unsigned integer that sorts
// alike, and then its position, so that no two are equal. A radix selection finds the k-th key a
// byte at a time, and stops as soon as a whole bucket is wanted. The k keys up to there are then
// gathered in shared memory, and each is ranked by counting those before it.
#include "common/arrays.cuh"

constexpr int THREADS = 256, BUCKETS = 256;

struct Arguments {
    char *result, *x;
    int64 length, k, is_descending, result_step, x_step;
    Walk<2> rows;
};

struct Key {
    uint64 value;
    uint32 position;

    bool operator<(Key other) const {
        return value != other.value ? value < other.value : position < other.position;
    }
    Key operator&(Key mask) const { return {value & mask.value, position & mask.position}; }
};

// The significant bits come first. Both zeros are equal, and NaN is the largest.
template <class T>
uint64 sortable(T x) {
    constexpr uint64 SIGN = 1ull << 63;
    if constexpr (is_floating<T>) {
        if (is_nan(x)) return ~0ull;
        uint64 bits =
            sizeof x == 8 ? __double_as_longlong(fabs(x)) : uint64(__float_as_uint(fabs(x))) << 32;
        return x < 0 ? SIGN - bits : SIGN + bits;
    } else {
        return uint64(x) << (64 - 8 * sizeof x) ^ (T(-1) < 0 ? SIGN : 0);
    }
}

// How many bytes of `sortable` can differ. Those of float16 lie in a float32.
constexpr int VALUE_BYTES = is_same<ELEMENT, float16> ? 3 : sizeof(ELEMENT);

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ uint32 counts[BUCKETS], gathered;
    __shared__ struct {
        uint32 bucket, before, count;
    } chosen;
    __shared__ Key kept[MOST_KEPT];

    int64 starts[2];
    arguments.rows.locate(int64(blockIdx.x), starts);
    auto each_key = [&](auto visit) {
#pragma unroll 2
        for (uint32 i = threadIdx.x; i < arguments.length; i += THREADS) {
            uint64 value = sortable(*Cell<ELEMENT>(arguments.x, starts[1] + i * arguments.x_step));
            visit(Key{(arguments.is_descending ? ~value : value) >> (64 - 8 * VALUE_BYTES), i});
        }
    };

    Key prefix = {}, mask = {};
    uint32 wanted = arguments.k;
    if (threadIdx.x == 0) gathered = 0;
#pragma unroll 1
    for (int shift = 8 * (VALUE_BYTES - 1) + 32; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        each_key([&](Key key) {
            if (prefix < (key & mask) || (key & mask) < prefix) return;
            atomicAdd(
                counts + (shift < 32 ? key.position >> shift : key.value >> (shift - 32)) % BUCKETS,
                1);
        });
        __syncthreads();
        uint32 before = 0, count = counts[threadIdx.x];
#pragma unroll 4
        for (int bucket = 0; count && bucket < threadIdx.x; bucket++) before += counts[bucket];
        if (before < wanted && wanted <= before + count) chosen = {threadIdx.x, before, count};
        __syncthreads();
        if (shift < 32) {
            prefix.position |= chosen.bucket << shift, mask.position |= 0xffu << shift;
        } else {
            prefix.value |= uint64(chosen.bucket) << (shift - 32),
                mask.value |= 0xffull << (shift - 32);
        }
        wanted -= chosen.before;
        if (wanted == chosen.count) break;
    }

    each_key([&](Key key) {
        if (!(prefix < (key & mask))) kept[atomicAdd(&gathered, 1)] = key;
    });
    __syncthreads();
#pragma unroll 1
    for (int own = threadIdx.x; own < arguments.k; own += THREADS) {
        int rank = 0;
#pragma unroll 4
        for (int other = 0; other < arguments.k; other++) rank += kept[other] < kept[own];
        Cell<int64>(arguments.result, starts[0] + rank * arguments.result_step) =
            kept[own].position;
    }
}
