// One run of a Stepper. Each step keeps to the branch that continues the previous level, by the tests and with the
// thresholds of variety/steps.py. A banded factor is cheap, so every iteration takes a new Jacobian.
#include <limits>

#include "band.hpp"
#include "stepper.hpp"

namespace pilr {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity(), tiny = std::numeric_limits<double>::min();
constexpr double rounding = 4e-15, stagnant = 1e-9, negligible = 1e-13, harmless = 1e-3, faintest = 1e-9;
constexpr double stride_factor = 4, shortest = 1e-6, rough = 1e-4;
constexpr int newton_steps = 100, strides = 200, jumps = 12;
// The tangents use the slopes from before the last change, which must therefore be under this share of the values.
constexpr double last_change = 1e-7;
// A level is foreseen by a cubic through the last four, if that is right to this share. After a miss it is tried again
// only once in so many levels.
constexpr double extrapolation[] = {4, -6, 4, -1}, foreseen = 1e-3;
constexpr Index retry = 8;
// From this size on, a matrix is compared with the one before, to spare its factorisation.
constexpr int worth_comparing = 16;
// Ctrl-C is looked for after about this many rows.
constexpr Index rows_between_polls = 1 << 14;

double finite_or_zero(double slope) { return std::isfinite(slope) ? slope : 0; }

class Sweep {
public:
    Sweep(const Stepper& plan, const Request& request)
        : plan_(plan), request_(request), w_(request.w), count_(plan.parameters - request.first_tangent) {
        for (const Term& term : plan.terms) {
            jets_ = std::max(jets_, term.jets());
            gradients_.push_back(prepared(term, term.gradient));
            sensitivities_.push_back(prepared(term, term.sensitivities));
            varying_.emplace_back();
            for (Index k = 0; k < Index(term.layout.size()); ++k)
                if (term.layout[k][1] || term.layout[k][2]) varying_.back().push_back(k);
        }
        sizes_.resize(plan.fields);
    }

    Reached run(Team& team) {
        Reached reached;
        Index polled = 0;
        for (const Stepper::Stage& stage : plan_.stages) {
            if (reached.levels >= request_.levels) break;
            if (stage.first > polled + rows_between_polls) team.poll(), polled = stage.first;
            enter(stage);
            const int jumped = plan_.is_linear ? solve_linear() : stage.first ? continued() : newton(1, false) - 1;
            if (jumped < 0) break;
            if (jumped && reached.jump < 0) reached.jump = stage.levels - 1;
            if (count_) carry_tangents();
            reached.levels = stage.levels;
        }
        return reached;
    }

private:
    using Row = Stepper::Row;

    Machine prepared(const Term& term, const Tape& tape) const {
        Machine machine(tape, term.jets() + Index(term.layout.size()));
        for (Index k = 0; k < Index(term.layout.size()); ++k)
            machine.fill(term.jets() + k, term.known[term.layout[k][0]]);
        for (const auto& [k, parameter] : term.unknown) machine.fill(term.jets() + k, request_.parameters[parameter]);
        return machine;
    }

    double& value(int k) { return w_[own_[k]]; }
    void save(std::vector<double>& values) {
        for (int k = 0; k < n_; ++k) values[k] = value(k);
    }
    void restore(const std::vector<double>& values) {
        for (int k = 0; k < n_; ++k) value(k) = values[k];
    }

    void enter(const Stepper::Stage& stage) {
        stage_ = &stage, rows_ = plan_.rows.data() + stage.first, own_ = plan_.order.data() + stage.first;
        if (stage.size != n_) {
            n_ = stage.size, has_factor_ = false;
            for (auto* v : {&residual_, &step_, &proposed_, &weights_, &start_, &origin_, &kept_}) v->resize(n_);
            slopes_.resize(n_ * jets_), held_.resize(n_ * jets_), sides_.resize(n_ * count_);
        }
        for (int k = 0; k < n_; ++k)
            if (const Index earlier = plan_.columns[own_[k]].earlier; earlier >= 0) value(k) = w_[earlier];
    }

    // Runs each term's tape on its rows, a block at a time, and calls use(machine, first row, rows).
    template <class Use>
    PILR_INLINE void each_block(std::vector<Machine>& machines, Use use) {
        for (int first = 0, rows; first < n_; first += rows) {
            const int k = rows_[first].term;
            for (rows = 1; rows < Machine::block && first + rows < n_ && rows_[first + rows].term == k;) ++rows;
            const Term& term = plan_.terms[k];
            Machine& machine = machines[k];
            for (int i = 0; i < rows; ++i) {
                const Row& row = rows_[first + i];
                for (Index jet = 0; jet < term.jets(); ++jet) machine[jet][i] = 0;
                plan_.each_weight(row, [&](Index jet, Index j, double weight) { machine[jet][i] += weight * w_[j]; });
                for (Index v : varying_[k]) {
                    const auto& [at, by_line, by_place] = term.layout[v];
                    machine[term.jets() + v][i] = term.known[at + row.line * by_line + row.place * by_place];
                }
            }
            rows == 1 ? machine.run(1) : machine.run(rows);
            use(machine, first, rows);
        }
    }

    // The residual of a share of the step, and unless `slopes` is null those of the whole. False if it is not finite.
    PILR_CLONES bool evaluate(double share, double* slopes) {
        bool is_finite = true;
        each_block(gradients_, [&](Machine& machine, int first, int rows) {
            const Index jets = slopes ? plan_.terms[rows_[first].term].jets() : 0;
            for (int i = 0; i < rows; ++i) {
                is_finite &= std::isfinite(residual_[rows_[first + i].slot] = share * machine.output(0)[i]);
                for (Index jet = 0; jet < jets; ++jet)
                    slopes[(first + i) * jets_ + jet] = finite_or_zero(machine.output(1 + jet)[i]);
            }
        });
        for (int k = 0; k < n_ && share < 1; ++k)
            plan_.each_weight(rows_[k], [&](Index jet, Index j, double weight) {
                if (const Index at = plan_.position[j] - stage_->first; at >= 0)
                    residual_[rows_[k].slot] += (1 - share) * held_[k * jets_ + jet] * weight * (w_[j] - origin_[at]);
            });
        return is_finite;
    }

    // Factors the Jacobian of a share of the step. The factor before it stays in `former_`.
    PILR_CLONES bool refactor(double share) {
        Band& matrix = n_ < worth_comparing ? *former_ : assembled_;
        matrix.zero(n_, stage_->below, stage_->above);
        for (int k = 0; k < n_; ++k) {
            double* row = matrix.row(rows_[k].slot);
            const double *slopes = &slopes_[k * jets_], *held = &held_[k * jets_];
            plan_.each_weight(rows_[k], [&](Index jet, Index j, double weight) {
                if (const Index at = plan_.position[j] - stage_->first; at >= 0)
                    row[at] += weight * (share < 1 ? share * slopes[jet] + (1 - share) * held[jet] : slopes[jet]);
            });
        }
        is_same_ = n_ >= worth_comparing && has_factor_ && assembled_ == factored_;
        if (is_same_) return true;
        if (n_ >= worth_comparing) *former_ = factored_ = assembled_;
        std::swap(factor_, former_);
        return has_factor_ = factor_->factor();
    }

    PILR_CLONES void solve(const Band& factor, std::vector<double>& x) const {
        std::copy_n(residual_.begin(), n_, x.begin());
        factor.solve(x.data(), 1);
    }

    // Sets each value's weight to the reciprocal of its field's size, and gives the largest weighted step.
    double weigh(const std::vector<double>& step) {
        std::fill(sizes_.begin(), sizes_.end(), tiny);
        largest_ = 0;
        for (int k = 0; k < n_; ++k) {
            double& size = sizes_[plan_.columns[own_[k]].field];
            size = std::max({size, std::abs(value(k)), std::abs(value(k) - step[k])});
            largest_ = std::max(largest_, size);
        }
        for (double& size : sizes_) size = 1 / std::max(size, faintest * largest_);
        double change = 0;
        for (int k = 0; k < n_; ++k) {
            if (!std::isfinite(step[k])) return infinity;
            weights_[k] = sizes_[plan_.columns[own_[k]].field];
            change = std::max(change, std::abs(weights_[k] * step[k]));
        }
        return change;
    }

    bool is_turned() {
        solve(*former_, proposed_);
        double agreement = 0;
        for (int k = 0; k < n_; ++k) agreement += (weights_[k] * step_[k]) * (weights_[k] * proposed_[k]);
        return !(agreement > 0);
    }

    bool is_stagnant() const {
        return std::all_of(step_.begin(), step_.end(), [&](double x) { return std::abs(x) < stagnant * largest_; });
    }

    // Seeks a root from the present values. With `keeps_branch` the present factor must be on the branch.
    bool newton(double share, bool keeps_branch, double reach = infinity) {
        const double tolerance = share < 1 ? rough : rounding;
        double previous = infinity;
        for (int iteration = 0; iteration < newton_steps; ++iteration) {
            if (!evaluate(share, slopes_.data())) {  // it left the domain of a root or a logarithm
                if (!iteration || (keeps_branch && previous > harmless)) return false;
                for (int k = 0; k < n_; ++k) value(k) += step_[k] /= 2;
                continue;
            }
            if (!refactor(share)) return false;
            solve(*factor_, step_);
            const double change = weigh(step_);
            if (!(change < reach)) return false;
            if (change > previous / 2) {
                if (change <= negligible || is_stagnant()) return true;
                if (keeps_branch && previous > harmless) return false;
            }
            if (keeps_branch && change > harmless && !is_same_ && is_turned()) return false;
            for (int k = 0; k < n_; ++k) value(k) -= step_[k];
            if (change <= tolerance) return true;
            if (iteration && change <= last_change && change * change <= tolerance * previous) return true;
            previous = change;
        }
        return false;
    }

    // Whether the values that changed sign fail to head for the root when they are put at zero.
    bool has_leapt(double share) {
        bool has_crossed = false;
        for (int k = 0; k < n_; ++k) has_crossed |= start_[k] * value(k) < 0;
        if (!has_crossed) return false;
        save(kept_);
        for (int k = 0; k < n_; ++k) step_[k] = value(k) - start_[k];
        weigh(step_);
        for (int k = 0; k < n_; ++k) value(k) *= start_[k] * value(k) >= 0;
        bool is_finite = evaluate(share, nullptr);
        solve(*factor_, step_);
        double miss = 0, distance = 0;
        for (int k = 0; k < n_; ++k) {
            is_finite &= std::isfinite(step_[k]);
            miss = std::max(miss, std::abs(weights_[k] * (value(k) - step_[k] - kept_[k])));
            distance = std::max(distance, std::abs(weights_[k] * (value(k) - kept_[k])));
        }
        restore(kept_);
        return !is_finite || miss > distance / 2 + (share < 1 ? rough : stagnant);
    }

    // If it fails, the values are as before.
    bool on_branch(double share) {
        save(start_);
        if (newton(share, true) && !has_leapt(share)) return true;
        restore(start_);
        return false;
    }

    // Where the last levels foretell the next one, it is on their branch, and takes fewer iterations from there.
    bool as_foreseen() {
        save(start_);
        bool is_known = true;
        for (int k = 0; k < n_ && is_known; ++k) {
            double guess = 0;
            Index j = own_[k];
            for (const double weight : extrapolation)
                if ((is_known = is_known && (j = plan_.columns[j].earlier) >= 0)) guess += weight * w_[j];
            value(k) = guess;
        }
        if (is_known && is_smooth_ && newton(1, true, foreseen)) return true;
        is_smooth_ = is_known && !is_smooth_ && stage_->levels % retry == 0;
        restore(start_);
        return false;
    }

    enum Way { whole, ended, singular };

    // Lengthens the step from nothing. If the branch ends, the values are its last root.
    Way lengthen() {
        save(origin_);
        evaluate(1, slopes_.data());
        for (int k = 0; k < n_; ++k) {
            const Term& term = plan_.terms[rows_[k].term];
            for (Index jet = 0; jet < term.jets(); ++jet)
                held_[k * jets_ + jet] = slopes_[k * jets_ + jet] * term.is_inertial[jet];
        }
        if (!refactor(0)) return singular;
        double share = 0, stride = 1;
        for (int attempt = 0; attempt < strides; ++attempt) {
            const double next = std::min(share + stride, 1.0);
            if (on_branch(next)) {
                if (next == 1) return whole;
                share = next, stride *= 2;
                continue;
            }
            stride = (next - share) / stride_factor;
            if (stride < shortest * std::max(share, shortest) || !evaluate(share, slopes_.data()) || !refactor(share))
                break;
        }
        return ended;
    }

    // The number of branches that the step left, or -1 if it has no root.
    int continued() {
        if (has_factor_ && (as_foreseen() || on_branch(1))) return 0;
        for (int left = 0; left < (request_.may_jump ? jumps : 1); ++left) {
            const Way way = lengthen();
            if (way == whole) return left;
            if (way == singular) return newton(1, false) ? left : -1;  // a multiplier has no limit as the step shrinks
        }
        return -1;
    }

    int solve_linear() {
        if (!stage_->first) restore(std::vector<double>(n_));  // a guess in other units would cost digits
        if (!evaluate(1, slopes_.data()) || !refactor(1)) return -1;
        solve(*factor_, step_);
        for (int k = 0; k < n_; ++k)
            if (!std::isfinite(value(k) -= step_[k])) return -1;
        return 0;
    }

    PILR_CLONES void carry_tangents() {
        const Index count = count_;
        std::fill(sides_.begin(), sides_.end(), 0.0);
        each_block(sensitivities_, [&](Machine& machine, int first, int rows) {
            const auto& unknown = plan_.terms[rows_[first].term].unknown;
            for (Index u = 0; u < Index(unknown.size()); ++u)
                if (const Index c = unknown[u][1] - request_.first_tangent; c >= 0)
                    for (int i = 0; i < rows; ++i)
                        sides_[rows_[first + i].slot * count + c] -= finite_or_zero(machine.output(u)[i]);
        });
        for (int k = 0; k < n_; ++k)
            plan_.each_weight(rows_[k], [&](Index jet, Index j, double weight) {
                if (plan_.position[j] < stage_->first)
                    axpy(-weight * slopes_[k * jets_ + jet], request_.tangents + j * count,
                         &sides_[rows_[k].slot * count], count);
            });
        factor_->solve(sides_.data(), count);
        for (int k = 0; k < n_; ++k) std::copy_n(&sides_[k * count], count, request_.tangents + own_[k] * count);
    }

    const Stepper& plan_;
    const Request& request_;
    double* w_;
    Index count_, jets_ = 0;
    std::vector<Machine> gradients_, sensitivities_;
    std::vector<std::vector<Index>> varying_;

    const Stepper::Stage* stage_ = nullptr;
    const Row* rows_ = nullptr;
    const Index* own_ = nullptr;
    int n_ = 0;
    Band bands_[2], *factor_ = bands_, *former_ = bands_ + 1, assembled_, factored_;
    bool has_factor_ = false, is_same_ = false, is_smooth_ = false;
    double largest_ = 0;
    std::vector<double> residual_, step_, proposed_, weights_, sizes_, slopes_, sides_;
    std::vector<double> start_, kept_;   // the values before a search, and its root
    std::vector<double> origin_, held_;  // the values and the inertia from which a step is lengthened
};

}  // namespace

Reached Stepper::run(const Request& request, Team& team) const {
    FlushSubnormals flush;
    return Sweep(*this, request).run(team);
}

}  // namespace pilr
