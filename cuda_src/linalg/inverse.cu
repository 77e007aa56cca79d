// Gaussian elimination with row exchanges, a block to a matrix. inverse.py defines ELEMENT, and
// INVERTS: whether the result is the inverse, or the place of the first pivot that is 0.
//
// The factors lie column by column in a workspace, which the cache holds. An inverse is worked out
// in float64, by substitution with a thread for each column, and rounded once.
#include "common/functions.cuh"

using T = ELEMENT;
constexpr int MOST_THREADS = 256, WARP = 32;

struct Arguments {
    char *result;
    float64 *workspace;  // for each block a matrix, and another if it inverts
    const char *operand;
    int64 size, row_stride, column_stride, result_row_stride, result_column_stride;
    Walk<2> matrices;  // in the result and in the operand
};

struct Shared {
    float64 magnitudes[MOST_THREADS];
    int32 rows[MOST_THREADS], pivots[LARGEST_SIZE];
};

// Returns to all threads the first row from `k` on whose element is largest.
template <class F>
int find_pivot(const F *column, int k, int n, Shared &shared) {
    float64 best = -1;
    int row = k, thread = threadIdx.x;
    for (int i = k + thread; i < n; i += blockDim.x) {
        if (fabs(column[i]) > best) best = fabs(column[i]), row = i;
    }
    shared.magnitudes[thread] = best, shared.rows[thread] = row;
    for (int half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (thread >= half) continue;
        float64 other = shared.magnitudes[thread + half];
        if (other > best || (other == best && shared.rows[thread + half] < row)) {
            shared.magnitudes[thread] = best = other;
            shared.rows[thread] = row = shared.rows[thread + half];
        }
    }
    __syncthreads();
    return shared.rows[0];
}

// Returns the place of the first pivot that is 0, counted from 1, or else 0.
template <class F>
int eliminate(const Arguments &arguments, const T *matrix, F *lu, Shared &shared) {
    int n = arguments.size, thread = threadIdx.x, threads = blockDim.x, first_zero = 0;
    __syncthreads();
    for (int i = thread; i < n * n; i += threads) {
        lu[i] = matrix[i % n * arguments.row_stride + i / n * arguments.column_stride];
    }
    __syncthreads();
    for (int k = 0; k < n; k++) {
        F *column = lu + k * n;
        int row = find_pivot(column, k, n, shared);
        if (thread == 0) shared.pivots[k] = row;
        for (int j = thread; j < n; j += threads) {
            F upper = lu[j * n + k];
            lu[j * n + k] = lu[j * n + row], lu[j * n + row] = upper;
        }
        __syncthreads();
        F pivot = column[k];
        if (pivot == 0 && !first_zero) first_zero = k + 1;
        for (int i = k + 1 + thread; i < n && pivot != 0; i += threads) column[i] /= pivot;
        __syncthreads();
        for (int j = k + 1 + thread / WARP; j < n; j += threads / WARP) {
            F above = lu[j * n + k];
            for (int i = k + 1 + thread % WARP; i < n; i += WARP) {
                lu[j * n + i] = fma(-column[i], above, lu[j * n + i]);
            }
        }
        __syncthreads();
    }
    return first_zero;
}

// Solves for column `j` of the identity. Element `i` of the solution is `x[i * n]`.
void substitute(const float64 *lu, const int32 *pivots, int n, int j, float64 *x) {
    int one = j;
    for (int k = 0; k < n; k++) one = one == k ? pivots[k] : one == pivots[k] ? k : one;
    for (int i = 0; i < n; i++) {
        float64 rest = i == one;
        for (int k = 0; k < i; k++) rest -= lu[k * n + i] * x[k * n];
        x[i * n] = rest;
    }
    for (int i = n - 1; i >= 0; i--) {
        float64 rest = x[i * n];
        for (int k = n - 1; k > i; k--) rest -= lu[k * n + i] * x[k * n];
        x[i * n] = rest / lu[i * n + i];
    }
}

extern "C" __global__ void KERNEL(const __grid_constant__ Arguments arguments) {
    __shared__ Shared shared;
    int n = arguments.size;
    float64 *lu = arguments.workspace + int64(blockIdx.x) * n * n * (INVERTS ? 2 : 1);
    for (int64 index = blockIdx.x; index < arguments.matrices.count; index += gridDim.x) {
        int64 offsets[2];
        arguments.matrices.locate(index, offsets);
        char *result = arguments.result + offsets[0];
        auto matrix = reinterpret_cast<const T *>(arguments.operand + offsets[1]);
        if (INVERTS) {
            eliminate(arguments, matrix, lu, shared);
            for (int j = threadIdx.x; j < n; j += blockDim.x) {
                float64 *x = lu + n * n + j;
                substitute(lu, shared.pivots, n, j, x);
                T *to = reinterpret_cast<T *>(result) + j * arguments.result_column_stride;
                for (int i = 0; i < n; i++) to[i * arguments.result_row_stride] = x[i * n];
            }
        } else {
            int info = eliminate(arguments, matrix, reinterpret_cast<T *>(lu), shared);
            if (!info && !is_same<T, float64>) info = eliminate(arguments, matrix, lu, shared);
            if (threadIdx.x == 0) *reinterpret_cast<int32 *>(result) = info;
        }
    }
}
