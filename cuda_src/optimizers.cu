// One step of an optimizer for many parameters in one launch. optimizers.py defines these:
//
//   KERNEL    its name
//   STEP      the rule to apply, such as adam_step
//   ELEMENT   the element type of all the tensors
//   BUFFERS   how many kinds of state the optimizer has
//   CAPACITY  the most parameters in a launch
//   CHUNK     how many elements a block takes
//
// A parameter, its gradient and its buffers are dense and laid out alike. The formulas are in
// shared/optimizer_rules.h.
#include "common/arrays.cuh"

using T = Wide<ELEMENT>;

struct Arguments {
    ELEMENT *result;  // always 0
    const float64 *numbers;
    int64 used;  // of the entries
    int64 is_nesterov;
    struct Entry {
        int64 first_block, count;
        ELEMENT *parameter, *grad, *buffers[BUFFERS];  // null for one that is switched off
    } entries[CAPACITY];
};

// The address of a buffer, or null if it is switched off or this optimizer has no such buffer.
template <int WHICH>
ELEMENT *buffer_of(const Arguments::Entry &entry) {
    if constexpr (WHICH < BUFFERS) return entry.buffers[WHICH];
    return nullptr;
}

// Defines NAME_step, in which a block updates the elements from `begin` to `end` of one parameter.
#define DEFINE_RULE(name, hyperparameters, constants, buffers, a, b, c, ...)                      \
    inline void name##_step(const Arguments::Entry &entry, const float64 *numbers, bool nesterov, \
                            int64 begin, int64 end) {                                             \
        struct Numbers {                                                                          \
            float64 sign, weight_decay, shrink, UNWRAP hyperparameters;                           \
        };                                                                                        \
        const Numbers *h = (const Numbers *)numbers;                                              \
        const T sign = h->sign, weight_decay = h->weight_decay, shrink = h->shrink,               \
                UNWRAP constants;                                                                 \
        ELEMENT *as = buffer_of<0>(entry), *bs = buffer_of<1>(entry), *cs = buffer_of<2>(entry);  \
        const bool has_##a = as, has_##b = bs, has_##c = cs;                                      \
        _Pragma("unroll 1") for (int64 i = begin + threadIdx.x; i < end; i += blockDim.x) {       \
            T param = load(entry.parameter + i), grad = sign * load(entry.grad + i);              \
            T a = has_##a ? load(as + i) : 0, b = has_##b ? load(bs + i) : 0,                     \
              c = has_##c ? load(cs + i) : 0;                                                     \
            if (weight_decay != 0) grad += weight_decay * param;                                  \
            param *= shrink;                                                                      \
            __VA_ARGS__                                                                           \
            store(entry.parameter + i, param);                                                    \
            if (has_##a) store(as + i, a);                                                        \
            if (has_##b) store(bs + i, b);                                                        \
            if (has_##c) store(cs + i, c);                                                        \
        }                                                                                         \
    }

#include "shared/optimizer_rules.h"

extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    if (first_of_thread() == 0) store(arguments.result, 0);
    int low = 0;
    for (int high = arguments.used; high - low > 1;) {
        int middle = (low + high) / 2;
        (arguments.entries[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    const Arguments::Entry entry = arguments.entries[low];
    int64 begin = (blockIdx.x - entry.first_block) * CHUNK, end = min(begin + CHUNK, entry.count);
    STEP(entry, arguments.numbers, arguments.is_nesterov, begin, end);
}
