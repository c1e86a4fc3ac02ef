#include "level_factors.hpp"

#include <stdexcept>

namespace pilr {
namespace {

// The levels are factored in up to this many runs, each of at least that many slots.
constexpr Index most_runs = 16;
constexpr Index least_run = 1 << 13;
// Cycles are tried once a band has this many diagonals for each entry of a row.
constexpr int wide = 8;
// Coarser grids are brought in if the cycles on one grid would be more than the first. Past the second, a band is used.
constexpr int plain_cycles = 20;
constexpr int most_cycles = 60;
// Vectors are swept in groups of this many.
constexpr int group = 4;
using Group = Lanes<group>::Vector;

}  // namespace

LevelFactors::LevelFactors(std::shared_ptr<const Levels> plan, const Csr& d, const std::vector<Csr>& coarser,
                           double most, Team& team)
    : levels(plan), solver_of_(plan->count()), scale_(plan->columns) {
    const Index count = levels->count(), parts = std::clamp<Index>(levels->columns / least_run, 1, most_runs);
    for (const Index first : levels->first)
        first_free_.push_back(std::lower_bound(plan->free.begin(), plan->free.end(), first) - plan->free.begin());
    run_length_ = (count + parts - 1) / parts;
    runs_ = std::make_shared<std::vector<Run>>((count + run_length_ - 1) / run_length_);
    std::atomic<Index> budget{Index(most)};
    team.run(Index(runs_->size()), [&](Index k, int) {
        if (!factor_run((*runs_)[k], k * run_length_, std::min(count, (k + 1) * run_length_), d, coarser, budget))
            budget = -1;
    });
    is_factored = budget >= 0;
    for (const Run& run : *runs_) {
        scratch_ = std::max(scratch_, run.scratch), reach_ = std::max(reach_, run.reach);
        for (const Solver& solver : run.solvers) iterates |= bool(solver.cycles);
    }
}

LevelFactors LevelFactors::with_model_error(std::shared_ptr<const ModelError> model_error) const {
    LevelFactors other(*this);
    other.model_error_ = model_error, other.scratch_ += model_error->shapes;
    return other;
}

// The rows are scaled to a unit diagonal. A gauge is tied weakly at one slot, which spoils no coarse grid.
void LevelFactors::split_level(Run& run, Index l, const Csr& d, Rows& own) {
    const int begin = int(levels->first[l]), end = int(levels->first[l + 1]);
    Index next_free = first_free_[l];
    own.clear();
    run.reach = std::max<Index>(run.reach, end - begin);
    for (int k = begin; k < end; own.end_row(), run.earlier.end_row(), ++k) {
        const int i = levels->row[k];
        const std::size_t first_own = own.value.size(), first_earlier = run.earlier.value.size();
        double diagonal = 0;
        for (Index e = i < 0 ? 0 : d.start[i]; i >= 0 && e < d.start[i + 1]; ++e) {
            const int at = levels->slot[d.column[e]];
            if (at >= end) throw std::invalid_argument("the matrix has another pattern");
            if (at == k)
                diagonal += d.value[e];
            else if (d.value[e] && at >= begin)
                own.add(at - begin, d.value[e]);
            else if (d.value[e])
                run.earlier.add(at, d.value[e]), run.reach = std::max<Index>(run.reach, end - at);
        }
        const double scale = scale_[k] = diagonal ? 1 / diagonal : 1;
        for (std::size_t e = first_own; e < own.value.size(); ++e) own.value[e] *= scale;
        for (std::size_t e = first_earlier; e < run.earlier.value.size(); ++e) run.earlier.value[e] *= scale;
        own.add(k - begin, diagonal * scale);
        if (next_free < first_free_[l + 1] && levels->free[next_free] == k)
            own.value.back() += i < 0 ? 1.0 : 1.0 / (end - begin), ++next_free;
        for (std::size_t e = first_own + 1; e < own.value.size(); ++e)
            for (std::size_t g = e; g > first_own && own.column[g] < own.column[g - 1]; --g)
                std::swap(own.column[g], own.column[g - 1]), std::swap(own.value[g], own.value[g - 1]);
    }
}

bool LevelFactors::factor_run(Run& run, Index begin, Index end, const Csr& d, const std::vector<Csr>& coarser,
                              std::atomic<Index>& budget) {
    Rows own, previous;
    run.first_slot = levels->first[begin];
    bool needs_coarser = false;
    for (Index l = begin; l < end && budget >= 0; ++l) {
        split_level(run, l, d, own);
        if (l == begin || !(own == previous)) {
            Solver& solver = run.solvers.emplace_back();
            const auto [below, above] = own.widths();
            if (Index(below + above) * own.size() > wide * Index(own.value.size())) {
                auto cycles = std::make_unique<Multigrid>();
                needs_coarser = needs_coarser || !cycles->factor(own, {}, plain_cycles);
                if (!needs_coarser || cycles->factor(own, coarser, most_cycles)) solver.cycles = std::move(cycles);
            }
            budget -= solver.cycles ? Index(solver.cycles->entries()) : Index(own.size()) * (2 * below + above + 1);
            if (!solver.cycles && (budget < 0 || !own.factor_into(solver.band))) return false;
            run.scratch = std::max(run.scratch, solver.cycles ? solver.cycles->scratch() : own.size());
            std::swap(own, previous);
        }
        solver_of_[l] = int(run.solvers.size()) - 1;
    }
    run.earlier.column.shrink_to_fit(), run.earlier.value.shrink_to_fit();
    return true;
}

template <class T>
PILR_INLINE void LevelFactors::forward(const double* starts, const double* sides, int count, double share, double* w,
                                       Team& team) const {
    const Levels& plan = *levels;
    const Index mask = ring_size(reach_) - 1;
    const Buffer buffer((mask + 1 + scratch_) * (sizeof(T) / 8));
    T *x = reinterpret_cast<T*>(buffer.data()), *work = x + mask + 1;
    for (Index l = 0, polled = 0; l < plan.count(); ++l) {
        const Index begin = plan.first[l], size = plan.first[l + 1] - begin;
        if (begin >= polled + least_run) team.poll(), polled = begin;
        std::fill_n(work, size, T{});
        for (int c = 0; sides && c < count; ++c)
            for (Index k = 0; k < size; ++k)
                if (const int i = plan.row[begin + k]; i >= 0)
                    lanes_of(work[k])[c] = scale_[begin + k] * sides[c * plan.rows + i];
        advance(l, starts, count, x, mask, work, share);
        for (int c = 0; c < count; ++c)
            for (Index k = 0; k < size; ++k) w[c * plan.columns + plan.column[begin + k]] = lanes_of(work[k])[c];
    }
}

template <class T>
PILR_INLINE void LevelFactors::backward(const double* cotangents, int count, double share, double* starts,
                                        Team& team) const {
    const Levels& plan = *levels;
    const Index mask = ring_size(reach_) - 1;
    const Buffer buffer((mask + 1 + scratch_) * (sizeof(T) / 8));
    T *x = reinterpret_cast<T*>(buffer.data()), *work = x + mask + 1;
    std::fill(x, work, T{}), std::fill_n(starts, count * width(), 0.0);
    for (Index l = plan.count() - 1, polled = plan.columns; l >= 0; --l) {
        const Index begin = plan.first[l], size = plan.first[l + 1] - begin;
        if (begin <= polled - least_run) team.poll(), polled = begin;
        for (Index k = 0; k < size; ++k) work[k] = x[(begin + k) & mask], x[(begin + k) & mask] = T{};
        for (int c = 0; c < count; ++c)
            for (Index k = 0; k < size; ++k)
                lanes_of(work[k])[c] += cotangents[c * plan.columns + plan.column[begin + k]];
        auto give = [&](Index j, T value) {
            for (int c = 0; c < count; ++c) starts[c * width() + j] = lanes_of(value)[c];
        };
        for (Index j = first_free_[l]; j < first_free_[l + 1]; ++j)
            if (plan.row[plan.free[j]] >= 0) {
                T sum{};
                const int members = plan.for_gauge(l, plan.free[j], [&](Index k) { sum += work[k - begin]; });
                plan.for_gauge(l, plan.free[j], [&](Index k) { work[k - begin] -= 1.0 / members * sum; });
                give(j, sum);
            }
        solve<true>(l, work, share);
        for (Index j = first_free_[l]; j < first_free_[l + 1]; ++j)
            if (plan.row[plan.free[j]] < 0) give(j, work[plan.free[j] - begin]);
        if (model_error_)
            model_error_->apply<true>(&plan.row[begin], &scale_[begin], size, starts + plan.free.size(), width(), count,
                                      work, work + size);
        const Run& run = (*runs_)[l / run_length_];
        const int *start = &run.earlier.start[begin - run.first_slot], *slot = run.earlier.column.data();
        for (Index k = 0; k < size; ++k)
            for (int e = start[k]; e < start[k + 1]; ++e) x[slot[e] & mask] -= run.earlier.value[e] * work[k];
    }
}

PILR_INLINE void LevelFactors::forward_group(const double* starts, const double* sides, int count, double share,
                                             double* w, Team& team) const {
    count == 1 ? forward<double>(starts, sides, 1, share, w, team)
               : forward<Group>(starts, sides, count, share, w, team);
}

PILR_INLINE void LevelFactors::backward_group(const double* cotangents, int count, double share, double* starts,
                                              Team& team) const {
    count == 1 ? backward<double>(cotangents, 1, share, starts, team)
               : backward<Group>(cotangents, count, share, starts, team);
}

void LevelFactors::sweep(const double* starts, const double* sides, Index count, double share, double* w,
                         Team& team) const {
    team.run((count + group - 1) / group, [&](Index part, int) {
        const Index c = part * group;
        PILR_WIDEST(forward_group(starts + c * width(), sides ? sides + c * levels->rows : nullptr,
                                  int(std::min<Index>(group, count - c)), share, w + c * levels->columns, team));
    });
}

void LevelFactors::adjoint(const double* cotangents, Index count, double share, double* starts, Team& team) const {
    team.run((count + group - 1) / group, [&](Index part, int) {
        const Index c = part * group;
        PILR_WIDEST(backward_group(cotangents + c * levels->columns, int(std::min<Index>(group, count - c)), share,
                                   starts + c * width(), team));
    });
}

}  // namespace pilr
