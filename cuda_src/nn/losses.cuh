// Bodies for elements.cu: the negative log-likelihood and its gradient.
#pragma once

#include "common/arrays.cuh"

// Arrays from FIRST on: the target, then the weights if IS_WEIGHTED.
template <class T, bool IS_WEIGHTED, int FIRST>
struct Samples {
    int64 classes, ignored, weight_stride;

    // Returns the sample's class, or -1 if it is ignored.
    template <class Position>
    int64 class_of(const Position &at) const {
        int64 given = *at.template cell<int64>(FIRST);
        if (given == ignored) return -1;
        if (uint64(given) < uint64(classes)) return given;
        at.arguments.failure.report(given);
        return -1;
    }

    template <class Position>
    Wide<T> share(const Position &at, int64 chosen) const {
        if constexpr (IS_WEIGHTED) {
            if (chosen >= 0) return *at.template cell<T>(FIRST + 1, chosen * weight_stride);
        }
        return chosen >= 0;
    }
};

// Arrays: each sample's loss, its weight, the logarithms.
template <class Loss, class T, bool IS_WEIGHTED>
struct Nll : Samples<T, IS_WEIGHTED, 3> {
    int64 class_stride;

    template <class Position>
    void operator()(const Position &at) const {
        int64 chosen = this->class_of(at);
        Wide<T> share = this->share(at, chosen);
        at.template cell<Loss>(0) =
            chosen < 0 ? 0 : -*at.template cell<T>(2, chosen * class_stride) * share;
        at.template cell<Wide<T>>(1) = share;
    }
};

// Arrays: each sample's weight.
template <class T, bool IS_WEIGHTED>
struct Shares : Samples<T, IS_WEIGHTED, 1> {
    template <class Position>
    void operator()(const Position &at) const {
        at.template cell<Wide<T>>(0) = this->share(at, this->class_of(at));
    }
};

// Arrays: the result, the gradient of each sample's loss. The column after them is the class.
template <class Grad, class T, bool IS_WEIGHTED>
struct NllBackward : Samples<T, IS_WEIGHTED, 2> {
    template <class Position>
    void operator()(const Position &at) const {
        int64 chosen = this->class_of(at);
        bool is_chosen = chosen == at.columns[ARRAYS];
        at.template cell<T>(0) =
            is_chosen ? -this->share(at, chosen) * *at.template cell<Grad>(1) : 0;
    }
};
