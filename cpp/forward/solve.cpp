// Each stage is extrapolated from the last few, and corrected with a preconditioner that is kept from stage to stage.
// Where that fails, Newton's method starts from the stage before.
#include <numeric>

#include "stage_solver.hpp"
#include "sweeps.hpp"

namespace pilr::forward {
namespace {

// The weights of polynomials through the last one to four levels, the latest first.
constexpr int foresight = 4;
constexpr double extrapolations[foresight][foresight] = {{1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
// A guess that is off by more than this share of the fields may lead to another root.
constexpr double foreseen = 0.1;
// Newton's method takes up to so many steps, of which that many may fail to shrink. Each is solved to the share.
constexpr int newton_steps = 40, setbacks = 5;
constexpr double forcing = 1e-4;
// Steps under this share that no longer halve are the rounding of an ill-conditioned stage.
constexpr double stagnant = 1e-9;
// A second thread pays from this many values in a level.
constexpr Index wide = 2 * Parts::grain;
// Ctrl-C is looked for after about this many values.
constexpr Index values_between_polls = 1 << 14;

PILR_CLONES void subtract_from_zero(double* x, Index n) {
    for (Index i = 0; i < n; ++i) x[i] = -x[i];
}

// x and w become the weighted sum of the `count` levels before w, which are `step` apart. Returns its square.
PILR_CLONES double extrapolate(double* __restrict x, double* w, Index n, Index step, int count) {
    const double* weights = extrapolations[count - 1];
    for (Index i = 0; i < n; ++i) x[i] = weights[0] * w[i - step];
    for (int k = 1; k < count; ++k) axpy(weights[k], w - (k + 1) * step, x, n);
    std::copy_n(x, n, w);
    return dot(x, x, n);
}

PILR_CLONES double square(const double* x, Index n) { return dot(x, x, n); }

PILR_CLONES void add_and_copy(double share, const double* __restrict f, double* __restrict x, double* __restrict w,
                              Index n) {
    for (Index i = 0; i < n; ++i) w[i] = x[i] += share * f[i];
}

class Solver {
public:
    Solver(const Plan& plan, const Request& request, const double* sides, double* w, Parts& parts)
        : plan_(plan),
          request_(request),
          sides_(sides),
          w_(w),
          parts_(parts),
          jacobian_(plan, request.theta, w),
          preconditioner_(plan),
          linear_(jacobian_, preconditioner_, parts) {
        for (Index k = 0; k < Parts::count(plan.depth * plan.geometry.fields); ++k)
            values_.push_back(evaluators(plan, &Term::value, request.theta));
        metric_.weights.resize(plan.geometry.fields);
    }

    Index run(const double* guess, Team& team) {
        Index polled = 0;
        int alike = 0;  // how many of the last levels have as many nodes as this stage
        for (const Stage& stage : plan_.stages) {
            if (stage.first_level >= request_.levels) return stage.first_level;
            if (stage.first_node > polled + values_between_polls) team.poll(), polled = stage.first_node;
            alike = stage_ && stage.levels == 1 && stage.layout->nodes == last_nodes(stage)
                        ? std::min(alike + 1, foresight)
                        : 0;
            enter(stage);
            const bool is_direct = plan_.is_linear && preconditioner_.is_band();
            if (alike && !is_direct && (start(alike), correct())) continue;
            alike ? start(1) : start_level(guess);
            if (!newton()) return stage.first_level;
        }
        return plan_.geometry.levels();
    }

private:
    Index last_nodes(const Stage& stage) const {
        return stage.first_node - plan_.geometry.first_node[stage.first_level - 1];
    }
    double* in_w(Index field) const { return w_ + field * plan_.geometry.nodes() + stage_->first_node; }

    void enter(const Stage& stage) {
        stage_ = &stage, metric_.nodes = stage.layout->nodes;
        for (auto* v : {&x_, &residual_, &step_}) v->resize(stage.layout->size);
    }

    // The sum of work(field, first, count) over parts of the field's nodes.
    template <class Work>
    double over_nodes(Index field, Work work) {
        double sums[Parts::most] = {};
        parts_.run(metric_.nodes, metric_.nodes, [&](Index a, Index b, Index part) {
            sums[part] = work(field * metric_.nodes + a, in_w(field) + a, b - a);
        });
        return std::accumulate(sums, sums + Parts::most, 0.0);
    }

    // Errors are measured beside a field's given size, or its own if that is larger.
    void weigh(Index field, double square) {
        const double size = request_.sizes[field];
        metric_.weights[field] = 1 / std::max(square, metric_.nodes * size * size);
    }

    void start(int levels) {
        for (Index field = 0; field < plan_.geometry.fields; ++field)
            weigh(field, over_nodes(field, [&](Index at, double* w, Index n) {
                      return extrapolate(&x_[at], w, n, metric_.nodes, levels);
                  }));
    }

    // From each field's mean at the level before.
    void start_level(const double* guess) {
        const Index n = metric_.nodes, before = stage_->first_level ? last_nodes(*stage_) : 0;
        for (Index field = 0; field < plan_.geometry.fields; ++field) {
            double* w = in_w(field);
            const double mean = before ? std::accumulate(w - before, w, 0.0) / before : guess[field];
            std::fill_n(w, n, mean), std::fill_n(&x_[field * n], n, mean);
            weigh(field, n * mean * mean);
        }
    }

    // The sides less the rows, at w.
    void evaluate() {
        const Layout& layout = *stage_->layout;
        const Span<double> w{w_, plan_.geometry.fields * plan_.geometry.nodes()};
        parts_.run(layout.size, std::min<Index>(layout.size, Index(values_.size()) * Parts::grain),
                   [&](Index a, Index b, Index part) {
                       for (std::size_t k = 0; k < plan_.terms.size(); ++k) {
                           const Index first = std::max<Index>(a, layout.first_row[k]),
                                       last = std::min<Index>(b, layout.first_row[k + 1]);
                           const Index row =
                               stage_->first_line[k] * plan_.terms[k].stencil.length() + first - layout.first_row[k];
                           if (first < last) values_[part][k].run(w, row, last - first, &residual_[first], 0);
                       }
                       subtract_from_zero(&residual_[a], b - a);
                   });
        for (const Gauge& gauge : layout.gauges)
            residual_[gauge.row] =
                -std::accumulate(&x_[gauge.first], &x_[gauge.first] + gauge.count, 0.0) / gauge.count;
        each_side(plan_, *stage_, request_.sides, [&](Index row, Index side) { residual_[row] += sides_[side]; });
    }

    double size_of_step() {
        double total = 0;
        for (Index field = 0; field < plan_.geometry.fields; ++field)
            total += metric_.weights[field] *
                     over_nodes(field, [&](Index at, double*, Index n) { return square(&step_[at], n); });
        return std::sqrt(total);
    }

    void move(double share) {
        for (Index field = 0; field < plan_.geometry.fields; ++field)
            over_nodes(field, [&](Index at, double* w, Index n) {
                return add_and_copy(share, &step_[at], &x_[at], w, n), 0.0;
            });
    }

    PILR_CLONES void precondition() { preconditioner_.apply<false>(residual_.data(), step_.data(), room_, parts_); }
    PILR_CLONES void accelerate() { anderson_.step(x_.data(), step_.data(), metric_); }
    PILR_CLONES int solve_linear(double tolerance) {
        Progress<double> progress;
        std::fill(step_.begin(), step_.end(), 0.0);
        return linear_.solve<false>(residual_.data(), step_.data(), metric_, tolerance, progress);
    }

    bool correct() {
        if (preconditioner_.is_due(*stage_->layout) &&
            !(jacobian_.linearise(*stage_), preconditioner_.refresh(jacobian_)))
            return false;
        Iterations iterations(rate_);
        anderson_.restart();
        for (bool is_last = false; !is_last;) {
            evaluate(), precondition();
            const double change = size_of_step();
            is_last = iterations.have_converged(change, request_.tolerance);
            if (!(change < foreseen) || (!is_last && iterations.have_failed())) return rate_ = 1, false;
            if (anderson_.has_begun() || (!is_last && iterations.is_slow()))
                accelerate(), move(0);
            else
                move(1);
        }
        preconditioner_.count(iterations.count());
        return true;
    }

    bool newton() {
        double previous = std::numeric_limits<double>::infinity();
        for (int k = 0, failures = 0; k < newton_steps && failures <= setbacks; ++k) {
            evaluate();
            if (!std::all_of(residual_.begin(), residual_.end(), [](double r) { return std::isfinite(r); })) {
                if (!k) return false;
                for (double& x : step_) x /= 2;  // it left the domain of a root or a logarithm
                move(-1), ++failures;
                continue;
            }
            jacobian_.linearise(*stage_);
            if (!preconditioner_.refresh(jacobian_) || solve_linear(forcing) < 0) return false;
            const double change = size_of_step();
            if (!std::isfinite(change)) return false;
            move(1);
            // From a constant, the first step may be far larger than the fields, and take their digits.
            if (plan_.is_linear && preconditioner_.is_band() && (k || stage_->first_level)) return true;
            if (change * (k ? std::min(change / previous, 1.0) : 1) <= request_.tolerance) return true;
            if (change < stagnant && change > previous / 2) return true;
            failures += change > previous;
            previous = change;
        }
        return false;
    }

    const Plan& plan_;
    const Request& request_;
    const double* sides_;
    double* w_;
    Parts& parts_;
    std::vector<std::vector<Evaluator>> values_;  // for each part
    Jacobian jacobian_;
    Preconditioner preconditioner_;
    StageSolver<double> linear_;
    Anderson<double> anderson_;
    Metric metric_;
    const Stage* stage_ = nullptr;
    double rate_ = 1;
    std::vector<double> x_, residual_, step_, room_;
};

}  // namespace

Index solve(const Plan& plan, const Request& request, const double* sides, const double* guess, double* w, Team& team) {
    const Index values = plan.stages.back().layout->size;
    Index levels = 0;
    Crew::gather(team, values < wide ? 1 : Parts::count(values), [&](Crew& crew) {
        Parts parts(&crew);
        levels = Solver(plan, request, sides, w, parts).run(guess, team);
    });
    return levels;
}

}  // namespace pilr::forward
