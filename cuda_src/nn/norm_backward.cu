// All gradients of a layer or RMS norm over dense rows, in one pass over memory. norm_backward.py
// defines these:
//
//   ELEMENT, WEIGHT, PARAMETER   the types of the rows, of the weight and of its gradient
//   IS_CENTRED                   whether the norm subtracts the mean, and so has a bias
//   MEMBERS                      the threads of a team, which takes one row at a time: whole warps
//   PACKS                        how many packs of that row each member keeps in registers
//
// A member has the same columns of every row, so it also sums their parameters' gradients. Those
// sums are added up in a fixed order: over the block, then along the grid's y by the last block to
// finish there, and then along its x by the last of those.
#include "common/arrays.cuh"
#include "common/arrivals.cuh"

constexpr int THREADS = 256, WARP_THREADS = 32, TEAMS = THREADS / MEMBERS;
constexpr int LANES = 16 / sizeof(ELEMENT), PARAMETERS = IS_CENTRED ? 2 : 1;

using Elements = Pack<ELEMENT, LANES>;
using Weights = Pack<WEIGHT, LANES>;
using Sums = Pack<float32, LANES>;

struct Arguments {
    Elements *of_x;
    PARAMETER *of_parameters[PARAMETERS];
    const Elements *grad, *x;
    const Weights *weight;
    float32 *partials;  // A line for each block, with the sums of every parameter.
    uint32 *arrivals;
    int64 rows, width;
    float64 eps;
};

inline float32 team_total(float32 own) {
    for (int bit = 1; bit < WARP_THREADS; bit *= 2) own += __shfl_xor_sync(~0u, own, bit);
    if constexpr (MEMBERS > WARP_THREADS) {
        __shared__ float32 of_warps[TEAMS][MEMBERS / WARP_THREADS];
        if (threadIdx.x % WARP_THREADS == 0)
            of_warps[threadIdx.y][threadIdx.x / WARP_THREADS] = own;
        __syncthreads();
        own = 0;
        for (float32 each : of_warps[threadIdx.y]) own += each;
        __syncthreads();
    }
    return own;
}

// Calls `visit(n, at)` for this member's nth pack, number `at` of a row that has `packs` of them.
template <class Visit>
void for_each_pack(int packs, Visit visit) {
#pragma unroll
    for (int n = 0; n < PACKS; n++) {
        if (int at = n * MEMBERS + threadIdx.x; at < packs) visit(n, at);
    }
}

// A team beyond the last row has no packs, and only takes part in the barriers.
inline void differentiate(const Arguments &arguments, int64 row, Sums (&sums)[PARAMETERS][PACKS]) {
    int packs = row < arguments.rows ? arguments.width / LANES : 0;
    int64 start = row * packs;
    Elements xs[PACKS], grads[PACKS];
    for_each_pack(packs, [&](int n, int at) {
        xs[n] = arguments.x[start + at], grads[n] = arguments.grad[start + at];
    });
    auto mean_of = [&](auto term) {
        float32 total = 0;
        for_each_pack(packs, [&](int n, int at) {
            Weights weights = arguments.weight[at];
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) {
                total += term(load(xs[n].lanes + lane),
                              load(grads[n].lanes + lane) * load(weights.lanes + lane));
            }
        });
        return team_total(total) / arguments.width;
    };
    float32 mean = IS_CENTRED ? mean_of([](float32 x, float32) { return x; }) : 0;
    float32 variance = mean_of([&](float32 x, float32) { return (x - mean) * (x - mean); });
    float32 scale = 1 / sqrt(variance + float32(arguments.eps));
    float32 shift = IS_CENTRED ? mean_of([](float32, float32 weighted) { return weighted; }) : 0;
    float32 stretch =
        mean_of([&](float32 x, float32 weighted) { return weighted * ((x - mean) * scale); });
    for_each_pack(packs, [&](int n, int at) {
        Weights weights = arguments.weight[at];
        Elements result;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            float32 grad = load(grads[n].lanes + lane);
            float32 normalised = (load(xs[n].lanes + lane) - mean) * scale;
            store(result.lanes + lane,
                  (grad * load(weights.lanes + lane) - shift - normalised * stretch) * scale);
            sums[0][n].lanes[lane] += grad * normalised;
            if (IS_CENTRED) sums[PARAMETERS - 1][n].lanes[lane] += grad;
        }
        arguments.of_x[start + at] = result;
    });
}

// Adds up the teams' sums, and leaves them in a line of the partials.
inline void leave(Sums (&sums)[PARAMETERS][PACKS], float32 *line, int packs) {
    __shared__ Sums of_teams[TEAMS][MEMBERS];
#pragma unroll
    for (int i = 0; i < PARAMETERS * PACKS; i++) {
        Sums total = of_teams[threadIdx.y][threadIdx.x] = sums[i / PACKS][i % PACKS];
        __syncthreads();
        if (int at = i % PACKS * MEMBERS + threadIdx.x; threadIdx.y == 0 && at < packs) {
#pragma unroll 1
            for (int team = 1; team < TEAMS; team++) {
                Sums other = of_teams[team][threadIdx.x];
                for (int lane = 0; lane < LANES; lane++) total.lanes[lane] += other.lanes[lane];
            }
            reinterpret_cast<Sums *>(line)[i / PACKS * packs + at] = total;
        }
        __syncthreads();
    }
}

inline float4 load_volatile(const float32 *from) {
    float4 four;
    asm volatile("ld.volatile.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "l"(from)
                 : "memory");
    return four;
}

// Calls `keep(column, totals)` for every four columns of `count` lines that lie `step` apart.
template <class Keep>
void add_lines(const float32 *first, int count, int64 step, int length, Keep keep) {
#pragma unroll 1
    for (int column = 4 * (threadIdx.y * MEMBERS + threadIdx.x); column < length;
         column += 4 * THREADS) {
        float4 total = {};
#pragma unroll 8
        for (int line = 0; line < count; line++) {
            float4 each = load_volatile(first + line * step + column);
            total.x += each.x, total.y += each.y, total.z += each.z, total.w += each.w;
        }
        keep(column, total);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    int block = blockIdx.x * gridDim.y + blockIdx.y, width = arguments.width;
    Sums sums[PARAMETERS][PACKS] = {};
#pragma unroll 1
    for (int64 first = block * TEAMS; first < arguments.rows;
         first += gridDim.x * gridDim.y * TEAMS)
        differentiate(arguments, first + threadIdx.y, sums);

    int length = PARAMETERS * width;
    float32 *lines = arguments.partials + blockIdx.x * gridDim.y * length;
    leave(sums, lines + blockIdx.y * length, width / LANES);
    if (!is_last_to_arrive(arguments.arrivals + blockIdx.x)) return;
    add_lines(lines, gridDim.y, length, length, [&](int column, float4 total) {
        *reinterpret_cast<float4 *>(lines + column) = total;
    });
    if (!is_last_to_arrive(arguments.arrivals + gridDim.x, gridDim.x)) return;
    add_lines(arguments.partials, gridDim.x, gridDim.y * length, length,
              [&](int column, float4 total) {
                  PARAMETER *to = arguments.of_parameters[column / width] + column % width;
                  store(to, total.x), store(to + 1, total.y);
                  store(to + 2, total.z), store(to + 3, total.w);
              });
}
