// The four formulas of a reduction or a scan, which reduction.py defines:
//
//   TERM     what the elements at position i of a row contribute. It names their values
//   START    the total of no terms
//   COMBINE  the total of two totals, a and b
//   FINISH   a statement that assigns the results, from the total a of n terms. It names cells
#pragma once

#include "pointwise/formulas.cuh"
#include "reductions/teams.cuh"

#define VALUE_PARAMETER(position, Type, name) Wide<Type> name,
#define CELL_PARAMETER(position, Type, name) Cell<Type> name,
#define VALUE_ARGUMENT(position, Type, name) *element.name,
#define CELL_ARGUMENT(position, Type, name) element.name,

struct Terms : Constants {
    auto term_of(FOR_EACH_ARRAY(VALUE_PARAMETER) int64 i) const { return TERM; }
    auto term(Element element) const { return term_of(FOR_EACH_ARRAY(VALUE_ARGUMENT) element.i); }
};

using Total = decltype(Terms().term(*static_cast<Element *>(nullptr)));

struct Fold : Terms {
    Total start() const { return START; }
    Total operator()(Total a, Total b) const { return COMBINE; }
    void finish_of(FOR_EACH_ARRAY(CELL_PARAMETER) Total a, int64 n) const { FINISH; }
    void finish(Element element, Total a, int64 n) const {
        finish_of(FOR_EACH_ARRAY(CELL_ARGUMENT) a, n);
    }

    // The team's total of every `step`th term from `first` on.
    Total of_terms(const Row &row, int64 first, int64 step, int64 end) const {
        Total total = start();
        row.each(
            first, step, end, [&](Element element) { return term(element); },
            [&](Element, Total each) { total = (*this)(total, each); });
        return row.join(total, *this);
    }

    // The team's total of the first `count` parts, as the first pass left them.
    Total of_parts(const Row &row, int64 count) const {
        Total total = start();
#pragma unroll 1
        for (int64 i = row.member; row.exists && i < count; i += row.members) {
            total = (*this)(total, row.arguments.partials<Total>(row.index)[i]);
        }
        return row.join(total, *this);
    }
};
