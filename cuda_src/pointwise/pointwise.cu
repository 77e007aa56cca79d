// The template of every pointwise kernel. pointwise.py defines these before it includes this file:
//
//   KERNEL               its name
//   RESULT               the result's element type
//   FOR_EACH_OPERAND(X)  X(1, float16, x) X(2, float32, y): positions, element types and names
//   FOR_EACH_OUTPUT(X)   the same for any further results, to which the formula assigns
//   ARRAYS               how many results and operands there are
//   OFFSET               int32 if every offset fits, and otherwise int64
//   CONSTANTS            the names of float64 numbers among the arguments
//   FORMULA              an expression in those names, such as x + y. T is the result's wide type
//   IS_VALID             if it is defined, another, which is false where the formula has no value
//   HAS_COMPLEX          whether any element type is complex
//   IS_SPECIAL           whether the formula needs special.cuh
//   LANES                how many neighbouring elements make a pack
//
// A thread computes one pack, then the one a whole grid further on, and so forth, with one load or
// store for each array. That needs the innermost loop to be dense or broadcast in every array, and
// aligned. Elements that are in no pack follow, one to a thread.
#include "common/arrays.cuh"
#include "pointwise/formulas.cuh"
#if HAS_COMPLEX
#include "common/complex.cuh"
#endif
#if IS_SPECIAL
#include "pointwise/special.cuh"
#endif

using T = Wide<RESULT>;
using Offset = OFFSET;

struct Formula {
    float64 CONSTANTS;

    // It may also use `index`, which counts the result's elements in the order of its memory.
#define PARAMETER(position, Type, name) Wide<Type> name,
#define OUTPUT(position, Type, name) Wide<Type> &name,
    auto operator()(FOR_EACH_OPERAND(PARAMETER) FOR_EACH_OUTPUT(OUTPUT) uint64 index) const {
        return FORMULA;
    }
#ifdef IS_VALID
    bool is_valid(FOR_EACH_OPERAND(PARAMETER) uint64 index) const { return IS_VALID; }
#endif
};

struct Arguments {
    uint64 words[ARRAYS];  // Each is a pointer, or the bits of a single number that the host had.
    uint64 numbers;        // It has a bit set for each word of the second kind.
#ifdef IS_VALID
    Failure failure;
#endif
    int64 packs;  // how many the layouts allow
    int64 only_checks;
    Walk<ARRAYS> walk;
    Formula formula;

    bool is_broadcast(int array) const { return walk.loops[0].strides[array] == 0; }

    template <class Type>
    Type *address(int array, Offset offset) const {
        // The conversion tells the compiler that this is global memory. Assuming `__isGlobal` would
        // too, but before NVRTC 13.2 that does not compile for packs of 1-byte types.
        return static_cast<Type *>(__cvta_global_to_generic(words[array] + offset));
    }

    template <class Type>
    bool is_aligned(int array) const {
        return is_broadcast(array) || words[array] % alignof(Pack<Type, LANES>) == 0;
    }

    template <class Type, int N>
    Pack<Type, N> read(int array, Offset offset) const {
        if (N > 1 && !is_broadcast(array)) return *address<Pack<Type, N>>(array, offset);
        Type only;
        if (sizeof only <= 8 && numbers >> array & 1) {
            uint64 bits[2] = {words[array]};
            memcpy(&only, bits, sizeof only);
        } else {
            only = *address<Type>(array, offset);
        }
        return Pack<Type, N>::filled(only);
    }

    // Computes pack number `number`, of N elements.
    template <int N>
    void compute(Offset number) const {
        Offset offsets[ARRAYS];
        walk.locate(number * N, offsets);
#define READ(position, Type, name) \
    auto name##_pack = read<Stored<Type>, N>(position, offsets[position]);
#define LANE(position, Type, name) Wide<Type>(load(name##_pack.lanes + lane)),
#define DECLARE(position, Type, name) \
    Pack<Type, N> name##_pack;        \
    Wide<Type> name##_value;
#define VALUE(position, Type, name) name##_value,
#define ROUND(position, Type, name) store(name##_pack.lanes + lane, name##_value);
#define WRITE(position, Type, name) \
    *address<Pack<Type, N>>(position, offsets[position]) = name##_pack;
        FOR_EACH_OPERAND(READ)
        FOR_EACH_OUTPUT(DECLARE)
        Pack<RESULT, N> first;
#pragma unroll
        for (int lane = 0; lane < N; lane++) {
            uint64 index = uint64(number) * N + lane;
#ifdef IS_VALID
            if (!formula.is_valid(FOR_EACH_OPERAND(LANE) index)) return failure.report();
            if (only_checks) return;
#endif
            store(first.lanes + lane, formula(FOR_EACH_OPERAND(LANE) FOR_EACH_OUTPUT(VALUE) index));
            FOR_EACH_OUTPUT(ROUND)
        }
        *address<Pack<RESULT, N>>(0, offsets[0]) = first;
        FOR_EACH_OUTPUT(WRITE)
    }
};

// __grid_constant__ lets the walk be indexed where it lies, without a copy for each thread.
extern "C" __global__ void __launch_bounds__(256, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    Offset packs = 0, first = first_of_thread(), step = threads_of_grid();
    if constexpr (LANES > 1) {
#define IS_ALIGNED(position, Type, name) arguments.is_aligned<Type>(position) &&
        if (FOR_EACH_OPERAND(IS_ALIGNED) FOR_EACH_OUTPUT(IS_ALIGNED)
                arguments.is_aligned<RESULT>(0))
            packs = arguments.packs;
#pragma unroll 1
        for (Offset pack = first; pack < packs; pack += step) arguments.compute<LANES>(pack);
    }
#pragma unroll 1
    for (Offset index = packs * LANES + first; index < Offset(arguments.walk.count);
         index += step) {
        arguments.compute<1>(index);
    }
}
