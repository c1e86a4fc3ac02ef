// A matrix D that steps, with each level factored. Its sweeps give the w that has given values at the free slots and
// meets Dw = b in the rows that set the others. Write N for the sweeps of some such values, with b = 0.
#pragma once
#include <memory>
#include <vector>

#include "../common/parallel.hpp"
#include "../sparse/multigrid.hpp"
#include "levels.hpp"
#include "model_error.hpp"

namespace pilr {

// The least power of two that holds so many slots.
inline Index ring_size(Index slots) {
    Index size = 1;
    while (size < slots) size *= 2;
    return size;
}

class LevelFactors {
public:
    // `coarser` is as for a Multigrid, on the slots of a level. The factors may have the `most` entries.
    LevelFactors(std::shared_ptr<const Levels> levels, const Csr& d, const std::vector<Csr>& coarser, double most,
                 Team& team);

    // The same factors, with starts that end in the amplitudes of this model error.
    LevelFactors with_model_error(std::shared_ptr<const ModelError> model_error) const;

    // The length of a start.
    Index width() const { return Index(levels->free.size()) + (model_error_ ? model_error_->size : 0); }

    // Each vector is a row of its array. Null sides are zero. Wide levels are solved to a `share` of the digits.
    void sweep(const double* starts, const double* sides, Index count, double share, double* w, Team& team) const;

    // The transpose of a sweep without sides.
    void adjoint(const double* cotangents, Index count, double share, double* starts, Team& team) const;

    // seen = AN and, if L is given, gram = (LN)'(LN). Only a few levels of N are held at a time.
    void stream(const double* starts, Index count, const Csr& a, const Csr* l, double* seen, double* gram,
                Team& team) const;

    std::shared_ptr<const Levels> levels;
    bool is_factored = true;  // false if a level is singular, or the factors would be too large
    bool iterates = false;    // whether some level is solved by cycles

private:
    friend class Stream;

    struct Solver {
        Band band;
        std::unique_ptr<Multigrid> cycles;  // if the band would be wide
    };

    // The levels of one task of the factorisation.
    struct Run {
        Rows earlier;  // the entries of its rows in earlier levels, by slot
        Index first_slot = 0, scratch = 0, reach = 0;
        std::vector<Solver> solvers;
    };

    bool factor_run(Run& run, Index begin, Index end, const Csr& d, const std::vector<Csr>& coarser,
                    std::atomic<Index>& budget);
    void split_level(Run& run, Index l, const Csr& d, Rows& own);

    template <bool transposed, class T>
    PILR_INLINE void solve(Index l, T* work, double share) const {
        const Solver& solver = (*runs_)[l / run_length_].solvers[solver_of_[l]];
        if (solver.cycles)
            solver.cycles->solve<transposed>(work, share);
        else
            solver.band.solve_each<transposed>(work);
    }

    // Finds level l of x, which is a ring indexed by slot & mask. `work` has the sides, and `starts` a row for
    // each of the first `count` lanes.
    template <class T>
    PILR_INLINE void advance(Index l, const double* starts, int count, T* x, Index mask, T* work, double share) const {
        const Run& run = (*runs_)[l / run_length_];
        const Index begin = levels->first[l], size = levels->first[l + 1] - begin;
        const int *start = &run.earlier.start[begin - run.first_slot], *slot = run.earlier.column.data();
        const double* weight = run.earlier.value.data();
        for (Index k = 0; k < size; ++k) {
            T sum = work[k];
            for (int e = start[k]; e < start[k + 1]; ++e) sum -= weight[e] * x[slot[e] & mask];
            work[k] = sum;
        }
        if (model_error_)
            model_error_->apply<false>(&levels->row[begin], &scale_[begin], size, starts + levels->free.size(), width(),
                                       count, work, work + size);
        auto given = [&](Index j) {
            T value{};
            for (int c = 0; c < count; ++c) lanes_of(value)[c] = starts[c * width() + j];
            return value;
        };
        for (Index j = first_free_[l]; j < first_free_[l + 1]; ++j)
            if (levels->row[levels->free[j]] < 0) work[levels->free[j] - begin] = given(j);
        solve<false>(l, work, share);
        for (Index j = first_free_[l]; j < first_free_[l + 1]; ++j)
            if (levels->row[levels->free[j]] >= 0) {
                T sum{};
                const int members = levels->for_gauge(l, levels->free[j], [&](Index k) { sum += work[k - begin]; });
                const T shift = given(j) - 1.0 / members * sum;
                levels->for_gauge(l, levels->free[j], [&](Index k) { work[k - begin] += shift; });
            }
        for (Index k = 0; k < size; ++k) x[(begin + k) & mask] = work[k];
    }

    template <class T>
    void forward(const double* starts, const double* sides, int count, double share, double* w, Team& team) const;
    template <class T>
    void backward(const double* cotangents, int count, double share, double* starts, Team& team) const;
    void forward_group(const double* starts, const double* sides, int count, double share, double* w, Team& team) const;
    void backward_group(const double* cotangents, int count, double share, double* starts, Team& team) const;

    std::shared_ptr<std::vector<Run>> runs_;
    std::shared_ptr<const ModelError> model_error_;
    Index run_length_ = 1;
    std::vector<int> solver_of_;     // within its run, where equal levels share one
    std::vector<double> scale_;      // of the row at each slot
    std::vector<Index> first_free_;  // of each level
    Index scratch_ = 0;              // that a solve needs
    Index reach_ = 0;                // the most slots from a row's first entry to the end of its level
};

}  // namespace pilr
