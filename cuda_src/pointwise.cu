// The template of every pointwise kernel. pointwise.py defines these before it includes this file:
//
//   KERNEL               its name
//   RESULT               the result's element type
//   FOR_EACH_OPERAND(X)  X(1, float16, x) X(2, float32, y): positions, element types and names
//   ARRAYS               how many operands there are, plus one for the result
//   FORMULA              an expression in those names, such as x + y
//   IS_VALID             another, which is false where the formula has no value
//   MAX_LOOPS            the most loops that a Walk can hold
//
// A thread computes one element, then the one a whole grid further on, and so forth. Neighbouring
// threads write neighbouring elements of the result.
#include "functions.cuh"

// Formulas may also use `index`, which counts the result's elements in the order of its memory.
#define PARAMETER(position, Type, name) Wide<Type> name,
auto formula(FOR_EACH_OPERAND(PARAMETER) int64 index) { return FORMULA; }
bool is_valid(FOR_EACH_OPERAND(PARAMETER) int64 index) { return IS_VALID; }

struct Array {
    char *data;  // null for a single number that the host had, which comes as `bits`
    uint64 bits;

    template <class T>
    Wide<T> at(int64 offset) const {
        if (data) return load(reinterpret_cast<const T *>(data + offset));
        union {
            uint64 bits;
            T value;
        } number = {bits};
        return load(&number.value);
    }
};

struct Arguments {
    Array arrays[ARRAYS];  // the result, then the operands
    Failure failure;
    Walk<ARRAYS> walk;
};

// __grid_constant__ lets the walk be indexed where it lies, without a copy for each thread.
extern "C" __global__ void KERNEL(const __grid_constant__ Arguments arguments) {
    char *result = arguments.arrays[0].data;  // null to check the operands and no more
    int64 first = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    int64 step = int64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (int64 index = first; index < arguments.walk.count; index += step) {
        int64 offsets[ARRAYS];
        arguments.walk.locate(index, offsets);
#define VALUE(position, Type, name) arguments.arrays[position].at<Type>(offsets[position]),
        if (!is_valid(FOR_EACH_OPERAND(VALUE) index)) {
            arguments.failure.report();
        } else if (result) {
            auto value = formula(FOR_EACH_OPERAND(VALUE) index);
            store(reinterpret_cast<RESULT *>(result + offsets[0]), value);
        }
    }
}
