// The tangent and the adjoint. A group of columns goes through the stages on one thread, and shares their Jacobians.
// Only the history of each column is held.
#include <utility>

#include "stage_solver.hpp"
#include "sweeps.hpp"

namespace pilr::forward {
namespace {

// A group has up to this many panels. Each linearises the stages for itself, which costs about as much as one or two.
constexpr Index group_panels = 8;
// From so many columns on, a new sparse factor at each stage costs less than iterations with an old one.
constexpr std::size_t factor_columns = 32;
// Ctrl-C is looked for after about this many values.
constexpr Index values_between_polls = 1 << 12;

// Puts the values x of a stage with n nodes at the end of the history.
template <class T>
PILR_INLINE void remember(const Plan& plan, Index n, const T* x, T* history) {
    const Index depth = plan.depth, kept = std::min(n, depth);
    for (Index field = 0; field < plan.geometry.fields; ++field, history += depth) {
        for (Index i = kept; i < depth; ++i) history[i - kept] = history[i];
        for (Index i = 0; i < kept; ++i) history[depth - kept + i] = x[(field + 1) * n - kept + i];
    }
}

// Where the sums of the readings that span several stages are kept, until the last of those.
struct Slots {
    Slots() = default;
    explicit Slots(const Readings& readings) : of_row(readings.rows, -1), last_stage(readings.rows) {
        const Index stages = Index(readings.start.size()) - 2;
        for (Index s = 0; s < stages; ++s)
            for (Index e = readings.start[s]; e < readings.start[s + 1]; ++e)
                last_stage[readings.entries[e].row] = int(s);
        std::vector<int> unused, freed;
        for (Index s = 0; s < stages; ++s) {
            for (Index e = readings.start[s], row = -1; e < readings.start[s + 1]; ++e) {
                if (std::exchange(row, readings.entries[e].row) == readings.entries[e].row) continue;
                if (last_stage[row] == s && of_row[row] >= 0) freed.push_back(of_row[row]);
                if (last_stage[row] == s || of_row[row] >= 0) continue;
                if (unused.empty()) unused.push_back(count++);
                of_row[row] = unused.back(), unused.pop_back();
            }
            unused.insert(unused.end(), freed.begin(), freed.end()), freed.clear();
        }
    }

    std::vector<int> of_row, last_stage;
    int count = 0;
};

template <class T, bool transposed>
class Group {
public:
    // Its columns are `count` of type T, from the column `first` on.
    Group(const Plan& plan, const Request& request, const double* w, const Readings& readings, const Slots& slots,
          Columns columns, Index first, Index count)
        : plan_(plan),
          request_(request),
          readings_(readings),
          slots_(slots),
          columns_(columns),
          first_(first),
          jacobian_(plan, request.theta, w, request.levels),
          preconditioner_(plan),
          solver_(jacobian_, preconditioner_, parts_),
          progress_(count),
          histories_(count),
          before_(count),
          theta_(count),
          sums_(count, std::vector<T>(slots.count)) {
        for (auto& history : histories_) history.resize(plan.geometry.fields * plan.depth);
        for (Index field = 0; field < plan.geometry.fields; ++field)
            metric_.scales.push_back(transposed ? request.sizes[field] : 1 / request.sizes[field]);
        for (Index k = 0; k < count; ++k) {
            const double* theta = columns.theta + first + k * width<T>;
            double moved = transposed;
            for (Index u = 0; u < plan.unknowns; ++u)
                for (int c = 0; c < width<T>; ++c) moved += std::abs(theta[u * columns.count + c]);
            has_unknowns_.push_back(moved && plan.unknowns);
            theta_[k].resize(plan.unknowns);
        }
    }

    PILR_INLINE bool run(Team& team) {
        const auto& stages = plan_.stages;
        const Index first = stages_before(plan_, request_.first), count = stages_before(plan_, request_.levels) - first;
        each_state([](T& own, double* given) __attribute__((always_inline)) { own = load<T>(given); });
        for (Index done = 0, values = 0; done < count; ++done) {
            const Index s = first + (transposed ? count - 1 - done : done);
            const Layout& layout = *stages[s].layout;
            if ((values += layout.size) > values_between_polls) team.poll(), values = 0;
            jacobian_.linearise(stages[s]);
            if (std::count(has_unknowns_.begin(), has_unknowns_.end(), true)) jacobian_.differentiate();
            const bool pays = preconditioner_.is_exact() ||
                              (preconditioner_.is_sparse_factor() && histories_.size() * width<T> >= factor_columns);
            if ((pays || preconditioner_.is_due(layout)) && !preconditioner_.refresh(jacobian_)) return false;
            metric_.nodes = layout.nodes, side_.resize(layout.size), x_.resize(layout.size);
            int total = 0;
            for (Index k = 0; k < Index(histories_.size()); ++k) {
                const int iterations = transposed ? step_back(s, k) : step(s, k);
                if (iterations < 0) return false;
                total += iterations;
            }
            preconditioner_.count(jacobian_, total, int(histories_.size()));
        }
        each_state([](T& own, double* given) __attribute__((always_inline)) { store(own, given); }, transposed);
        return true;
    }

private:
    PILR_INLINE double* at(double* matrix, Index row, Index k) const {
        return matrix + row * columns_.count + first_ + k * width<T>;
    }

    // Calls use(own, given) for each value of the histories, and of theta.
    template <class Use>
    PILR_INLINE void each_state(Use use, bool with_theta = true) {
        for (Index k = 0; k < Index(theta_.size()); ++k) {
            for (Index u = 0; u < plan_.unknowns && with_theta; ++u) use(theta_[k][u], at(columns_.theta, u, k));
            for (Index i = 0; i < Index(histories_[k].size()) && columns_.history; ++i)
                use(histories_[k][i], at(columns_.history, i, k));
        }
    }

    // Calls use(unknown, step, first row, last row, slopes by row). Each further row reads the unknown a step on.
    template <class Use>
    PILR_INLINE void each_sensitivity(Use use) const {
        const auto& first_row = jacobian_.layout->first_row;
        for (std::size_t t = 0; t < plan_.terms.size(); ++t) {
            const Term& term = plan_.terms[t];
            for (Index u = 0; u < Index(term.unknown.size()); ++u) {
                const auto& [known, first, of_line, step] = term.unknown[u];
                const int length = of_line.size ? int(term.stencil.length()) : first_row[t + 1] - first_row[t];
                Index line = jacobian_.stage->first_line[t];
                for (int row = first_row[t]; row < first_row[t + 1]; row += length)
                    use(first + (of_line.size ? of_line.data[line++] : 0), step, row, row + length,
                        jacobian_.sensitivity(u));
            }
        }
    }

    // A straight line through the last two stages, where they are like this one.
    PILR_INLINE void guess(Index s, Index k) {
        const Index n = metric_.nodes, depth = plan_.depth;
        const bool is_alike = s && plan_.stages[s - 1].layout->nodes == n && n <= depth;
        std::vector<T>& before = before_[k];
        const bool has_slope = is_alike && before.size() == x_.size();
        before.resize(is_alike ? x_.size() : 0);
        if (!is_alike) return std::fill(x_.begin(), x_.end(), T{});
        for (Index field = 0; field < plan_.geometry.fields; ++field)
            for (Index i = 0; i < n; ++i) {
                const T last = histories_[k][(field + 1) * depth - n + i];
                x_[field * n + i] = has_slope ? 2.0 * last - before[field * n + i] : last;
                before[field * n + i] = last;
            }
    }

    PILR_INLINE int step(Index s, Index k) {
        T *b = side_.data(), *x = x_.data(), *history = histories_[k].data();
        std::fill(side_.begin(), side_.end(), T{});
        jacobian_.subtract_product<false, false>(history, b);
        if (has_unknowns_[k])
            each_sensitivity([&](Index unknown, Index step, int first, int last, const double* slopes)
                                 __attribute__((always_inline)) {
                                     const T* move = &theta_[k][unknown];
                                     for (int i = first; i < last; ++i, move += step) b[i] -= slopes[i] * *move;
                                 });
        each_side(plan_, plan_.stages[s], request_.sides, [&](Index row, Index side) __attribute__((always_inline)) {
            b[row] += load<T>(at(columns_.sides, side, k));
        });
        if (!preconditioner_.is_exact()) guess(s, k);
        const int iterations = solver_.template solve<false>(b, x, metric_, request_.tolerance, progress_[k]);
        remember(plan_, metric_.nodes, x, history);
        const Readings::Entry *entry = readings_.entries.data() + readings_.start[s],
                              *end = readings_.entries.data() + readings_.start[s + 1];
        while (entry < end) {
            const int row = entry->row;
            T sum;
            for (sum = T{}; entry < end && entry->row == row; ++entry) sum += entry->weight * x[entry->column];
            if (columns_.are_squared)
                add_square(s, k, row, sum);
            else
                store(sum + load<T>(at(columns_.readings, row, k)), at(columns_.readings, row, k));
        }
        return iterations;
    }

    PILR_INLINE void add_square(Index s, Index k, int row, const T& part) {
        T sum = part;
        if (const int slot = slots_.of_row[row]; slot >= 0) {
            sum += sums_[k][slot];
            sums_[k][slot] = slots_.last_stage[row] == s ? T{} : sum;
        }
        if (slots_.last_stage[row] == s)
            columns_.readings[(first_ / width<T> + k) * readings_.rows + row] = total(sum * sum);
    }

    PILR_INLINE int step_back(Index s, Index k) {
        T *b = side_.data(), *x = x_.data(), *history = histories_[k].data();
        const Index n = metric_.nodes, depth = plan_.depth, kept = std::min(n, depth);
        std::fill(side_.begin(), side_.end(), T{});
        for (Index field = 0; field < plan_.geometry.fields; ++field) {
            T* own = history + field * depth;
            for (Index i = 0; i < kept; ++i) b[(field + 1) * n - kept + i] = own[depth - kept + i];
            for (Index i = depth - 1; i >= kept; --i) own[i] = own[i - kept];
            std::fill_n(own, kept, T{});
        }
        for (Index e = readings_.start[s]; e < readings_.start[s + 1]; ++e) {
            const Readings::Entry& entry = readings_.entries[e];
            b[entry.column] += entry.weight * load<T>(at(columns_.readings, entry.row, k));
        }
        const int iterations = solver_.template solve<true>(b, x, metric_, request_.tolerance, progress_[k]);
        jacobian_.subtract_product<true, false>(x, history);
        if (has_unknowns_[k])
            each_sensitivity([&](Index unknown, Index step, int first, int last, const double* slopes)
                                 __attribute__((always_inline)) {
                                     T *sums = &theta_[k][unknown], sum{};
                                     for (int i = first; i < last && step; ++i) sums[i - first] -= slopes[i] * x[i];
                                     for (int i = first; i < last && !step; ++i) sum += slopes[i] * x[i];
                                     *sums -= sum;
                                 });
        each_side(plan_, plan_.stages[s], request_.sides, [&](Index row, Index side) __attribute__((always_inline)) {
            store(x[row], at(columns_.sides, side, k));
        });
        return iterations;
    }

    const Plan& plan_;
    const Request& request_;
    const Readings& readings_;
    const Slots& slots_;
    Columns columns_;
    Index first_;
    Parts parts_;
    Jacobian jacobian_;
    Preconditioner preconditioner_;
    StageSolver<T> solver_;
    Metric metric_;
    std::vector<Progress<T>> progress_;
    std::vector<std::vector<T>> histories_, before_, theta_, sums_;
    std::vector<char> has_unknowns_;
    std::vector<T> side_, x_;
};

// Its solves begin afresh, so that it is one linear map.
class LinearStep : public Step {
public:
    LinearStep(const Plan& plan, const Request& request, const double* w, const Stage& stage)
        : plan_(plan),
          tolerance_(request.tolerance),
          jacobian_(plan, request.theta, w),
          preconditioner_(plan),
          solver_(jacobian_, preconditioner_, parts_),
          metric_{stage.layout->nodes, {}} {
        for (Index field = 0; field < plan.geometry.fields; ++field) metric_.scales.push_back(1 / request.sizes[field]);
        jacobian_.linearise(stage);
        is_regular_ = preconditioner_.refresh(jacobian_);
    }

    bool advance(double* history) override {
        side_.assign(metric_.size(), 0.0);
        jacobian_.subtract_product<false, false>(history, side_.data());
        if (!solve()) return false;
        remember(plan_, metric_.nodes, x_.data(), history);
        return true;
    }

    double sensitivity() override {
        side_.assign(metric_.size(), 0.0);
        jacobian_.each_own([&](int row, int, double value) { side_[row] = std::hypot(side_[row], value); });
        const double size = 1 / *std::max_element(metric_.scales.begin(), metric_.scales.end());
        for (Index i = 0; i < metric_.size(); ++i) side_[i] *= size * std::cos(double(i) * i);
        return solve() ? std::sqrt(inner(1 / size, x_.data(), x_.data(), metric_.size()))
                       : std::numeric_limits<double>::infinity();
    }

private:
    bool solve() {
        Progress<double> progress;
        x_.assign(metric_.size(), 0.0);
        return is_regular_ =
                   is_regular_ && solver_.solve<false>(side_.data(), x_.data(), metric_, tolerance_, progress) >= 0;
    }

    const Plan& plan_;
    double tolerance_;
    Parts parts_;
    Jacobian jacobian_;
    Preconditioner preconditioner_;
    StageSolver<double> solver_;
    Metric metric_;
    bool is_regular_;
    std::vector<double> side_, x_;
};

template <class T, bool transposed>
bool in_groups(const Plan& plan, const Request& request, const double* w, const Readings& readings, Columns columns,
               Team& team) {
    const Index count = columns.count / width<T>;
    const Index groups =
        width<T> == 1 ? count : std::min(count, 2 * ((count + 2 * group_panels - 1) / (2 * group_panels)));
    const Slots slots = columns.are_squared ? Slots(readings) : Slots();
    std::atomic<bool> is_solved{true};
    team.run(groups, [&](Index g, int) {
        const Index first = count * g / groups, last = count * (g + 1) / groups;
        Group<T, transposed> group(plan, request, w, readings, slots, columns, first * width<T>, last - first);
        if (!PILR_WIDEST(group.run(team))) is_solved = false;
    });
    return is_solved;
}

}  // namespace

std::unique_ptr<Step> Step::at(const Plan& plan, const Request& request, const double* w, Index level) {
    const auto after = std::partition_point(plan.stages.begin() + 1, plan.stages.end(),
                                            [&](const Stage& s) { return s.first_level <= level; });
    return std::make_unique<LinearStep>(plan, request, w, after[-1]);
}

bool tangent(const Plan& plan, const Request& request, const double* w, const Readings& readings, Columns columns,
             Team& team) {
    return (columns.count < least_panel ? in_groups<double, false> : in_groups<Panel, false>)(plan, request, w,
                                                                                              readings, columns, team);
}

bool adjoint(const Plan& plan, const Request& request, const double* w, const Readings& readings, Columns columns,
             Team& team) {
    return (columns.count < least_panel ? in_groups<double, true> : in_groups<Panel, true>)(plan, request, w, readings,
                                                                                            columns, team);
}

}  // namespace pilr::forward
