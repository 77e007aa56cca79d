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

    // A total for each row of a pack.
    struct Totals {
        Total lanes[ROW_LANES];
    };

    // The team's totals, of whatever `add` has made each member add to its own.
    template <class Add>
    Totals joined(const Row &row, Add add) const {
        Totals totals;
        for (Total &total : totals.lanes) total = start();
        add(totals.lanes);
#pragma unroll
        for (Total &total : totals.lanes) total = row.join(total, *this);
        return totals;
    }

    // The team's totals of every `step`th pack from `first` on.
    Totals of_terms(const Row &row, Offset first, Offset step, Offset end) const {
        return joined(row, [&](Total *totals) {
            row.each(first, step, end, [&](auto packs) {
#pragma unroll
                for (int lane = 0; lane < packs.COUNT; lane++) {
                    Total &total = totals[lane % ROW_LANES];
                    total = (*this)(total, term(packs.lane(lane)));
                }
            });
        });
    }

#if HAS_PARTS
    void leave(const Row &row, const Totals &totals) const {
        if (!row.exists || row.member != 0) return;
#pragma unroll
        for (int lane = 0; lane < ROW_LANES; lane++) row.leave(lane, totals.lanes[lane]);
    }

    // The team's totals of the first `count` parts, which have been left for it.
    Totals of_parts(const Row &row, Offset count) const {
        return joined(row, [&](Total *totals) {
#pragma unroll 1
            for (Offset part = row.member; row.exists && part < count; part += row.members) {
#pragma unroll
                for (int lane = 0; lane < ROW_LANES; lane++) {
                    totals[lane] = (*this)(totals[lane], row.left<Total>(lane, part));
                }
            }
        });
    }
#endif
};
