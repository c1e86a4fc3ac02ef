// The values of the stage that is being solved, their residual, and a step for them.
#pragma once
#include <numeric>

#include "stage_solver.hpp"
#include "sweeps.hpp"

namespace pilr::forward {

class Level {
public:
    Level(const Plan& plan, const Request& request, const double* sides, double* w, Parts& parts);

    void enter(const Stage& next);

    // x becomes the polynomial through so many of the last levels, or that of their difference from a solution `near`.
    void extrapolate(int levels, const double* near);
    // x becomes the level before, or at the start the `guess`; or their mean where those have other nodes.
    void repeat(const double* guess);
    void assign(const std::vector<double>& values);
    void move(double share);

    // The sides less the rows, at x.
    void evaluate();
    void precondition();
    // The step from the present Jacobian, to this share. False if that is singular.
    bool solve(double tolerance);

    // The step's root mean square, beside the sizes that the fields had when they were extrapolated. One field may be
    // left out.
    double size_of_step(Index but = -1);
    // Its largest entry, beside the largest that its field has before or after it. That sets the metric.
    double largest_of_step();

    const Plan& plan;
    const Request& request;
    const Stage* stage = nullptr;
    Jacobian jacobian;
    Preconditioner preconditioner;
    Metric metric;
    std::vector<double> x, residual, step;

    // The field's values at the stage. Those of the level before end there.
    double* in_w(Index field) const { return w_ + field * plan.geometry.nodes() + stage->first_node; }

protected:
    Parts& parts_;

private:
    // The sum of work(place in x, place in w, count) over parts of the field's nodes.
    template <class Work>
    double over_nodes(Index field, Work work) {
        double sums[Parts::most] = {};
        parts_.run(metric.nodes, metric.nodes, [&](Index a, Index b, Index part) {
            sums[part] = work(field * metric.nodes + a, in_w(field) + a, b - a);
        });
        return std::accumulate(sums, sums + Parts::most, 0.0);
    }
    void centre();
    void weigh();

    const double* sides_;
    double* w_;
    std::vector<std::vector<TermEvaluator>> values_;  // for each part
    StageSolver<double> linear_;
    std::vector<double> sizes_, scratch_;  // the first are those of the fields at this stage
};

}  // namespace pilr::forward
