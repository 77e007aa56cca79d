// The two products of attention, for a warp that owns 16 lines and meets OTHERS lines at a time.
//
// Scores and sums lie in registers as the tensor cores leave them: four lanes share two lines.
#pragma once

#include "linalg/tensor_cores.cuh"

using T = ELEMENT;
using W = Wide<T>;

constexpr bool TENSOR_CORES = has_tensor_cores<T>;
constexpr int THREADS = 32 * WARPS, OWN = 16 * WARPS, PACK = 16 / sizeof(T);
constexpr int PITCH = WIDTH + PACK;  // The padding spreads the lines over the banks.

template <int LINES>
struct alignas(16) Tile {
    T at[LINES][PITCH];
};

using Scores = W[OTHERS / 8][4];
using Sums = W[SUM_WIDTH / 8][4];
using Weights = W[OWN][OTHERS + 1];  // Without tensor cores, they pass through shared memory.

// Where `scores[j][i]` and `sums[j][i]` lie.
inline int own_line(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 * 8; }
inline int other_line(int j, int i) { return j * 8 + threadIdx.x % 4 * 2 + i % 2; }
inline int sum_column(int j, int i) {
    return TENSOR_CORES ? other_line(j, i) : j / 2 * 16 + threadIdx.x % 4 * 4 + j % 2 * 2 + i % 2;
}

// Calls `visit(j, i)` for each element of an array of scores or sums.
template <int N, class Visit>
void for_each(const W (&)[N][4], Visit visit) {
#pragma unroll
    for (int n = 0; n < 4 * N; n++) visit(n / 4, n % 4);
}

inline W line_total(W x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

inline W line_maximum(W x) {
    x = fmax(x, __shfl_xor_sync(~0u, x, 1));
    return fmax(x, __shfl_xor_sync(~0u, x, 2));
}

// products = own @ othersᵀ. Both are templates so that only one kind of product is compiled.
template <class Own>
void multiply(const Own &own, const Tile<OTHERS> &others, Scores &products) {
    for_each(products, [&](int j, int i) { products[j][i] = 0; });
    if constexpr (TENSOR_CORES) {
#pragma unroll
        for (int step = 0; step < WIDTH; step += 16) {
            Fragment a = Fragment::read(&own.at[threadIdx.x / 32 * 16][step], PITCH);
#pragma unroll
            for (int j = 0; j < OTHERS / 8; j += 2) {
                Fragment b = Fragment::read(&others.at[j * 8][step], PITCH);
                multiply_add<T>(a, b, 0, products[j]), multiply_add<T>(a, b, 1, products[j + 1]);
            }
        }
    } else {
        using Run = Pack<T, PACK>;
#pragma unroll 1
        for (int step = 0; step < WIDTH; step += PACK) {
            for_each(products, [&](int j, int i) {
                Run a = reinterpret_cast<const Run &>(own.at[own_line(i)][step]);
                Run b = reinterpret_cast<const Run &>(others.at[other_line(j, i)][step]);
                for (int k = 0; k < PACK; k++)
                    products[j][i] += load(a.lanes + k) * load(b.lanes + k);
            });
        }
    }
}

// Two weights, each as the sum of a high and a low 16-bit float, which together keep 16 bits of it
// or more. The high part is rounded towards 0, so that both have the same sign: with an infinite
// value they then give an infinity, not NaN.
template <class Narrow>
void split(float32 first, float32 second, uint32 &high, uint32 &low) {
    constexpr float32 JUST_BELOW_1 = 0x1.fffffep-1f;
    Pack<Narrow, 2> parts;
#define CONVERT(how, to, a, b) asm("cvt." how "x2.f32 %0, %1, %2;" : "=r"(to) : "f"(b), "f"(a))
    if constexpr (is_same<Narrow, float16>) {
        CONVERT("rz.f16", high, first * JUST_BELOW_1, second * JUST_BELOW_1);
        parts = bit_cast<decltype(parts)>(high);
        CONVERT("rn.f16", low, first - load(parts.lanes), second - load(parts.lanes + 1));
    } else {
        CONVERT("rz.bf16", high, first * JUST_BELOW_1, second * JUST_BELOW_1);
        parts = bit_cast<decltype(parts)>(high);
        CONVERT("rn.bf16", low, first - load(parts.lanes), second - load(parts.lanes + 1));
    }
#undef CONVERT
}

// Returns the power of 2 that brings the largest weight of a line into the range of float16.
inline float32 float16_unit(const Scores &weights, int half) {
    float32 most = 0x1p-100f;
    for (auto &four : weights)
        most = fmax(most, float32(fmax(fabs(four[2 * half]), fabs(four[2 * half + 1]))));
    return __uint_as_float(__float_as_uint(fmin(float32(line_maximum(most)), 0x1p120f)) &
                           0x7f800000) *
           0x1p-14f;
}

// sums += weights @ the columns of `others` from `left` on.
template <class Others>
void mix(const Scores &weights, const Others &others, int left, Weights &passage, Sums &sums) {
    if constexpr (TENSOR_CORES) {
        constexpr bool IS_SCALED = is_same<T, float16>;
        float32 units[] = {1, 1};
        if (IS_SCALED) units[0] = float16_unit(weights, 0), units[1] = float16_unit(weights, 1);
        float32 inverses[] = {1 / units[0], 1 / units[1]};
        Fragment high[OTHERS / 16], low[OTHERS / 16];
#pragma unroll
        for (int n = 0; n < OTHERS / 4; n++) {
            const W *two = weights[n / 2] + n % 2 * 2;
            split<T>(two[0] * inverses[n % 2], two[1] * inverses[n % 2], high[n / 4].pairs[n % 4],
                     low[n / 4].pairs[n % 4]);
        }
#pragma unroll
        for (int j = 0; j < SUM_WIDTH / 8; j += 2) {
            W scaled[2][4] = {};
            auto *to = IS_SCALED ? scaled : sums + j;
#pragma unroll
            for (int k = 0; k < OTHERS / 16; k++) {
                Fragment b = Fragment::read<true>(&others.at[k * 16][left + j * 8], PITCH);
                multiply_add<T>(high[k], b, 0, to[0]), multiply_add<T>(high[k], b, 1, to[1]);
                multiply_add<T>(low[k], b, 0, to[0]), multiply_add<T>(low[k], b, 1, to[1]);
            }
            if (IS_SCALED) {
                for_each(scaled,
                         [&](int n, int i) { sums[j + n][i] += scaled[n][i] * units[i / 2]; });
            }
        }
    } else {
        using Run = Pack<T, 4>;
        __syncwarp();
        for_each(weights,
                 [&](int j, int i) { passage[own_line(i)][other_line(j, i)] = weights[j][i]; });
        __syncwarp();
#pragma unroll 1
        for (int k = 0; k < OTHERS; k++) {
            for_each(sums, [&](int j, int i) {
                Run run = reinterpret_cast<const Run &>(others.at[k][left + sum_column(j & ~1, 0)]);
                sums[j][i] += passage[own_line(i)][k] * load(run.lanes + j % 2 * 2 + i % 2);
            });
        }
    }
}
