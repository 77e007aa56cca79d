// The template of every pointwise kernel. pointwise.py defines these before it includes this file:
//
//   KERNEL               its name
//   RESULT               the result's element type
//   FOR_EACH_OPERAND(X)  X(1, float16, x) X(2, float32, y): positions, element types and names
//   ARRAYS               how many operands there are, plus one for the result
//   CONSTANTS            the names of float64 numbers among the arguments
//   FORMULA              an expression in those names, such as x + y. T is the result's wide type
//   IS_VALID             if it is defined, another, which is false where the formula has no value
//   LANES                how many neighbouring elements make a pack
//
// A thread computes one pack, then the one a whole grid further on, and so forth, with one load or
// store for each array. That needs the innermost loop to be dense or broadcast in every array, and
// aligned. Elements that are in no pack follow, one to a thread.
#include "common/arrays.cuh"
#include "pointwise/formulas.cuh"

using T = Wide<RESULT>;

struct Formula {
    float64 CONSTANTS;

    // It may also use `index`, which counts the result's elements in the order of its memory.
#define PARAMETER(position, Type, name) Wide<Type> name,
    auto operator()(FOR_EACH_OPERAND(PARAMETER) int64 index) const { return FORMULA; }
#ifdef IS_VALID
    bool is_valid(FOR_EACH_OPERAND(PARAMETER) int64 index) const { return IS_VALID; }
#endif
};

template <class Type, int N>
struct alignas(N * sizeof(Type) < 16 ? N * sizeof(Type) : 16) Pack {
    Type lanes[N];
};

struct Arguments {
    // The pointers, any Failure, and then the bits of the single numbers that the host had.
#ifdef IS_VALID
    uint64 words[ARRAYS + sizeof(Failure) / 8];
#else
    uint64 words[ARRAYS];
#endif
    int64 slots[ARRAYS];  // which word is each array's
    int64 pointers;       // how many there are
    int64 packs;          // how many the layouts allow
    int64 only_checks;
    Walk<ARRAYS> walk;
    Formula formula;

    bool is_number(int array) const { return slots[array] >= pointers; }
    bool is_broadcast(int array) const { return walk.loops[0].strides[array] == 0; }

    template <class Type>
    Type *address(int array, int64 offset) const {
        // The conversion tells the compiler that this is global memory. Assuming `__isGlobal` would
        // too, but before NVRTC 13.2 that does not compile for packs of 1-byte types.
        return static_cast<Type *>(__cvta_global_to_generic(words[slots[array]] + offset));
    }

    template <class Type>
    bool is_aligned(int array) const {
        return is_broadcast(array) || words[slots[array]] % alignof(Pack<Type, LANES>) == 0;
    }

    template <class Type, int N>
    Pack<Type, N> read(int array, int64 offset) const {
        if (N > 1 && !is_broadcast(array)) return *address<Pack<Type, N>>(array, offset);
        Type only;
        if (sizeof only <= 8 && is_number(array)) {
            uint64 bits[2] = {words[slots[array]]};
            memcpy(&only, bits, sizeof only);
        } else {
            only = *address<Type>(array, offset);
        }
        Pack<Type, N> pack;
        for (Type &lane : pack.lanes) lane = only;
        return pack;
    }

    template <int N>
    void compute(int64 index) const {
        int64 offsets[ARRAYS];
        walk.locate(index, offsets);
#define READ(position, Type, name) \
    auto name##_pack = read<Stored<Type>, N>(position, offsets[position]);
#define LANE(position, Type, name) Wide<Type>(load(name##_pack.lanes + lane)),
        FOR_EACH_OPERAND(READ)
        Pack<RESULT, N> result;
#pragma unroll
        for (int lane = 0; lane < N; lane++) {
#ifdef IS_VALID
            if (!formula.is_valid(FOR_EACH_OPERAND(LANE) index + lane)) {
                return reinterpret_cast<const Failure *>(words + pointers)->report();
            }
            if (only_checks) return;
#endif
            store(result.lanes + lane, formula(FOR_EACH_OPERAND(LANE) index + lane));
        }
        *address<Pack<RESULT, N>>(0, offsets[0]) = result;
    }
};

// __grid_constant__ lets the walk be indexed where it lies, without a copy for each thread.
extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    int64 packs = 0, first = first_of_thread(), step = threads_of_grid();
    if constexpr (LANES > 1) {
#define IS_ALIGNED(position, Type, name) arguments.is_aligned<Type>(position) &&
        if (FOR_EACH_OPERAND(IS_ALIGNED) arguments.is_aligned<RESULT>(0)) packs = arguments.packs;
#pragma unroll 1
        for (int64 pack = first; pack < packs; pack += step) arguments.compute<LANES>(pack * LANES);
    }
#pragma unroll 1
    for (int64 index = packs * LANES + first; index < arguments.walk.count; index += step) {
        arguments.compute<1>(index);
    }
}
