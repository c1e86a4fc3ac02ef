// Each stage is extrapolated from the last few, and corrected with a preconditioner that is kept from stage to stage.
// Where that fails, Newton's method starts from the level before.
//
// A stiff step has several roots. That which belongs to the solution is joined to the level before by the roots of ever
// shorter steps, and along that path the Jacobian never turns a correction around. So a new Jacobian is accepted only
// if it agrees in direction with the one before it. Rate laws have poles just below zero, which a step may leap unseen,
// so a value that changes sign is checked at zero too. If either test fails, the step is lengthened gradually from
// nothing.
#include "level.hpp"

namespace pilr::forward {
namespace {

// A stage is extrapolated from up to this many levels. A guess that is off by more than that share of the fields may
// lead to another root, unless that is in a multiplier, which enters linearly.
constexpr int foresight = 4;
constexpr double foreseen = 0.1;
// Newton's method takes up to so many steps. Each is solved to the share.
constexpr int newton_steps = 100;
constexpr double forcing = 1e-4;
// Steps under the first share that no longer halve are the rounding of an ill-conditioned stage. One under the second
// reaches no other branch, though at a kink it may fail to contract.
constexpr double stagnant = 1e-9, harmless = 1e-3;
// On the way to the whole step, a stride that fails shrinks by this factor. Under the shortest, as a share of the way
// so far, the branch has ended. The roots on the way are found to the rough share.
constexpr double stride_factor = 4, shortest = 1e-6, rough = 1e-4;
// A step takes up to so many strides, and is blowing up once it has passed the ends of that many branches.
constexpr int strides = 200, jumps = 12;
// A second thread pays from this many values in a level.
constexpr Index wide = 2 * Parts::grain;
// Ctrl-C is looked for after about this many values.
constexpr Index values_between_polls = 1 << 14;

class Solver : Level {
public:
    Solver(const Plan& plan, const Request& request, const double* sides, double* w, Parts& parts, Team& team)
        : Level(plan, request, sides, w, parts), team_(team), inertia_(plan, request.theta, w) {}

    Reached run(Start start) {
        Reached reached;
        Index polled = 0;
        int alike = 0;  // how many of the last levels have as many nodes as this stage
        for (Index s = stages_before(plan, request.first); s < Index(plan.stages.size()); ++s) {
            const Stage& next = plan.stages[s];
            if ((reached.levels = next.first_level) >= request.levels) return reached;
            if (next.first_node > polled + values_between_polls) team_.poll(), polled = next.first_node;
            const bool is_alike =
                stage && next.levels == 1 &&
                next.layout->nodes == next.first_node - plan.geometry.first_node[next.first_level - 1];
            alike = is_alike ? std::min(alike + 1, foresight) : 0;
            enter(next);
            const bool is_direct = plan.is_linear && preconditioner.is_exact();
            if (alike && !is_direct && preconditioner.fits(*next.layout) && (extrapolate(alike, start.near), correct()))
                continue;
            repeat(start.guess);
            const int left = plan.is_linear || !next.first_level ? newton(1, false) - 1 : continued(start.may_jump);
            if (left < 0) return repeat(start.guess), reached;
            if (left && reached.jump < 0) reached.jump = next.first_level + next.levels - 1;
        }
        reached.levels = plan.geometry.levels();
        return reached;
    }

private:
    // The residual of a share of the step. False if it is not finite.
    bool evaluate(double share) {
        Level::evaluate();
        if (share < 1) {
            held_.resize(x.size());
            for (std::size_t i = 0; i < x.size(); ++i)
                held_[i] = (1 - share) * (x[i] - origin_[i]), residual[i] *= share;
            inertia_.subtract_product<false, true>(held_.data(), residual.data());
        }
        return std::all_of(residual.begin(), residual.end(), [](double r) { return std::isfinite(r); });
    }

    bool refresh(double share, bool may_keep = false) {
        jacobian.linearise(*stage);
        if (share < 1) jacobian.blend(share, inertia_);
        return (may_keep && preconditioner.is_costly()) || preconditioner.refresh(jacobian);
    }

    // Keeps the step that the present preconditioner would take, for `is_turned`.
    void propose() { precondition(), proposed_ = step; }
    bool is_turned(double change) const { return change > harmless && !(metric(step.data(), proposed_.data()) > 0); }

    bool correct(bool is_stale = false) {
        const bool is_new = is_stale || preconditioner.is_due(*stage->layout);
        Level::evaluate();
        if (is_new && !(propose(), refresh(1))) return false;
        rate_.enter(*stage);
        Iterations iterations(rate_);
        anderson_.restart();
        for (bool is_last = false; !is_last;) {
            if (iterations.count()) Level::evaluate();
            precondition();
            const double change = size_of_step();
            is_last = iterations.have_converged(change, request.tolerance);
            const bool is_far = !(change < foreseen || size_of_step(plan.geometry.saddle.multiplier) < foreseen);
            if (is_far || !std::isfinite(change) || (!is_last && iterations.have_failed()) ||
                (is_new && iterations.count() == 1 && is_turned(change)))
                return rate_ = {}, false;
            if (!is_last && iterations.are_stale(is_new)) return rate_ = {}, correct(true);
            if (anderson_.has_begun() || (!is_last && iterations.is_slow()))
                anderson_.step(x.data(), step.data(), metric, parts_), move(0);
            else
                move(1);
        }
        preconditioner.count(jacobian, iterations.count(), 1);
        if (!plan.has_poles) return true;
        start_.resize(x.size());
        for (Index field = 0, n = metric.nodes; field < plan.geometry.fields; ++field)
            std::copy_n(in_w(field) - n, n, &start_[field * n]);
        return !has_leapt(1, false);
    }

    // Seeks a root from the present values. With `keeps_branch` the present preconditioner must be on the branch.
    bool newton(double share, bool keeps_branch) {
        double previous = std::numeric_limits<double>::infinity();
        for (int k = 0; k < newton_steps; ++k, team_.poll()) {
            if (!evaluate(share)) {  // it left the domain of a root or a logarithm
                if (!k || (keeps_branch && previous > harmless)) return false;
                for (double& entry : step) entry /= 2;
                move(-1);
                continue;
            }
            if (keeps_branch) propose();
            if (!refresh(share, k > 0) || !solve(forcing)) return false;
            // From a guess, the first step may be far larger than the fields, and take their digits.
            if (plan.is_linear && preconditioner.is_exact() && (k || stage->first_level))
                return move(1), std::all_of(x.begin(), x.end(), [](double entry) { return std::isfinite(entry); });
            const double change = largest_of_step();
            if (!std::isfinite(change)) return false;
            if (change > previous / 2 && change < stagnant) return true;
            if (keeps_branch && ((change > previous / 2 && previous > harmless) || is_turned(change))) return false;
            move(1);
            if (change * (k ? std::min(change / previous, 1.0) : 1) <= (share < 1 ? rough : request.tolerance))
                return true;
            previous = change;
        }
        return false;
    }

    // Whether the values that changed sign since the `start_` fail to head for the root when they are put at zero.
    bool has_leapt(double share, bool is_linearised) {
        auto has_crossed = [&](std::size_t i) { return start_[i] * x[i] < 0; };
        std::size_t first = 0;
        while (first < x.size() && !has_crossed(first)) ++first;
        if (first == x.size()) return false;
        root_ = x;
        for (std::size_t i = first; i < x.size(); ++i) x[i] *= !has_crossed(i);
        assign(x);
        bool is_finite = evaluate(share) && (is_linearised ? solve(forcing) : (precondition(), true));
        double miss = 0, distance = 0;
        for (Index field = 0, n = metric.nodes; field < plan.geometry.fields && is_finite; ++field) {
            const double weight = std::sqrt(n) * metric.scales[field];
            for (Index i = field * n; i < (field + 1) * n; ++i) {
                is_finite &= std::isfinite(step[i]);
                miss = std::max(miss, weight * std::abs(x[i] + step[i] - root_[i]));
                distance = std::max(distance, weight * std::abs(x[i] - root_[i]));
            }
        }
        assign(root_);
        return !is_finite || miss > distance / 2 + (share < 1 ? rough : std::max(stagnant, request.tolerance));
    }

    // If it fails, the values are as before.
    bool on_branch(double share) {
        start_ = x;
        if (newton(share, true) && !has_leapt(share, true)) return true;
        assign(start_);
        return false;
    }

    enum Way { whole, ended, singular };

    // Lengthens the step from nothing. If the branch ends, the values are its last root.
    Way lengthen() {
        origin_ = x;
        inertia_.linearise_inertia(*stage);
        if (!refresh(0)) return singular;
        double share = 0, stride = 1;
        for (int attempt = 0; attempt < strides; ++attempt) {
            const double next = std::min(share + stride, 1.0);
            if (on_branch(next)) {
                if (next == 1) return whole;
                share = next, stride *= 2;
                continue;
            }
            stride = (next - share) / stride_factor;
            if (stride < shortest * std::max(share, shortest) || !refresh(share)) break;
        }
        return ended;
    }

    // The number of branches that the step left, or -1 if it has no root.
    int continued(bool may_jump) {
        for (int left = 0; left < (may_jump ? jumps : 1); ++left) {
            const Way way = lengthen();
            if (way == whole) return left;
            if (way == singular) return newton(1, false) ? left : -1;  // its rows have no limit as the step shrinks
        }
        return -1;
    }

    Team& team_;
    Jacobian inertia_;
    Anderson<double> anderson_;
    Rate rate_;
    std::vector<double> proposed_, held_;
    std::vector<double> origin_, start_,
        root_;  // the values before a step is lengthened, before a search, and after it
};

}  // namespace

Reached solve(const Plan& plan, const Request& request, const double* sides, Start start, double* w, Team& team) {
    const Index values = plan.stages.back().layout->size;
    Reached reached;
    Crew::gather(team, values < wide ? 1 : Parts::count(values), [&](Crew& crew) {
        Parts parts(&crew);
        reached = Solver(plan, request, sides, w, parts, team).run(start);
    });
    return reached;
}

}  // namespace pilr::forward
