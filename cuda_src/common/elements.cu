// The template of kernels in which a thread works alone on one position of a shape, but may reach
// for elements elsewhere. elements.py defines these before it includes this file:
//
//   KERNEL     its name
//   HEADER     the file that has the body
//   BODY       a struct of int64 and float64 constants, to be called with each Position
//   ARRAYS     how many pointers there are
//   COLUMNS    how many sums of strides a position has: one for each array, then any others, such
//              as a coordinate, whose stride is 1 along its dim and 0 along the rest
//   CAN_FAIL   whether the body reports bad data
#include "common/arrays.cuh"
#include HEADER

struct Arguments {
    char *arrays[ARRAYS];
#if CAN_FAIL
    Failure failure;
#endif
    Walk<COLUMNS> walk;
    BODY body;
};

struct Position {
    const Arguments &arguments;
    int64 columns[COLUMNS];

    // An array's element at this position, or so many bytes further on.
    template <class T>
    Cell<T> cell(int array, int64 further = 0) const {
        return {arguments.arrays[array], columns[array] + further};
    }
};

// Without a least number of blocks, ptxas may spill registers in order to fit one more.
extern "C" __global__ void __launch_bounds__(256, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
#pragma unroll 1
    for (int64 index = first_of_thread(); index < arguments.walk.count;
         index += threads_of_grid()) {
        Position position = {arguments};
        arguments.walk.locate(index, position.columns);
        arguments.body(position);
    }
}
