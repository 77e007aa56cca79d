// One step of an optimizer for many parameters in one launch. See common/lists.cuh; besides,
// optimizers.py defines STEP, the rule to apply, such as adam_step.
//
// The lists are the parameters, their gradients and up to three kinds of buffer. The formulas are
// in shared/optimizer_rules.h.
#include "common/lists.cuh"

enum { PARAMETERS, GRADS, BUFFERS };

struct Arguments {
    ELEMENT *result;  // always 0
    const float64 *numbers;
    Table table;
    int64 is_nesterov;
};

// A pack of one kind of buffer, which reads as zeros if that kind is switched off or absent.
template <int LIST, int N>
struct Buffer {
    bool exists = false;
    Pack<ELEMENT, N> pack = {};

    Buffer(const Group<N> &group) {
        if constexpr (LIST < LISTS) {
            if ((exists = group.arrays[LIST])) pack = group[LIST];
        }
    }
    void write(const Group<N> &group) const {
        if constexpr (LIST < LISTS) {
            if (exists) group[LIST] = pack;
        }
    }
};

// Defines NAME_step, in which a block updates its chunk of one parameter.
#define DEFINE_RULE(name, hyperparameters, constants, buffers, a, b, c, ...)             \
    inline void name##_step(const Entry &entry, const float64 *numbers, bool nesterov) { \
        struct Numbers {                                                                 \
            float64 sign, weight_decay, shrink, UNWRAP hyperparameters;                  \
        };                                                                               \
        const Numbers *h = (const Numbers *)numbers;                                     \
        const T sign = h->sign, weight_decay = h->weight_decay, shrink = h->shrink,      \
                UNWRAP constants;                                                        \
        entry.each([&](auto group) {                                                     \
            auto params = group[PARAMETERS], grads = group[GRADS];                       \
            Buffer<BUFFERS, group.COUNT> as(group);                                      \
            Buffer<BUFFERS + 1, group.COUNT> bs(group);                                  \
            Buffer<BUFFERS + 2, group.COUNT> cs(group);                                  \
            const bool has_##a = as.exists, has_##b = bs.exists, has_##c = cs.exists;    \
            _Pragma("unroll") for (int i = 0; i < group.COUNT; i++) {                    \
                T param = load(params.lanes + i), grad = sign * load(grads.lanes + i);   \
                T a = load(as.pack.lanes + i), b = load(bs.pack.lanes + i),              \
                  c = load(cs.pack.lanes + i);                                           \
                if (weight_decay != 0) grad += weight_decay * param;                     \
                param *= shrink;                                                         \
                __VA_ARGS__                                                              \
                store(params.lanes + i, param), store(as.pack.lanes + i, a);             \
                store(bs.pack.lanes + i, b), store(cs.pack.lanes + i, c);                \
            }                                                                            \
            group[PARAMETERS] = params;                                                  \
            as.write(group), bs.write(group), cs.write(group);                           \
        });                                                                              \
    }

#include "shared/optimizer_rules.h"

extern "C" __global__ void __launch_bounds__(256, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    if (first_of_thread() == 0) store(arguments.result, 0);
    STEP(arguments.table.of_block(), arguments.numbers, arguments.is_nesterov);
}
