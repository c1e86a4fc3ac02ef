#include "level.hpp"

namespace pilr::forward {
namespace {

// The weights of polynomials through the last one to four levels, the latest first.
constexpr double extrapolations[4][4] = {{1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
// A field without a given size counts as at least this share of the largest, since it may start from zero.
constexpr double faintest = 1e-9;
// A pressure that only balances a force still leaves rounding in the velocities, as if this share of it drove them.
constexpr double balanced = 1e-3;

PILR_INLINE void subtract_from_zero(double* x, Index n) {
    for (Index i = 0; i < n; ++i) x[i] = -x[i];
}

// x and w become the weighted sum of the `count` levels before w, which are `step` apart, plus what that sum misses in
// a solution `near`.
PILR_INLINE void extrapolated(double* __restrict x, double* w, const double* near, Index n, Index step, int count) {
    const double* weights = extrapolations[count - 1];
    for (Index i = 0; i < n; ++i) x[i] = weights[0] * w[i - step];
    for (int k = 1; k < count; ++k) axpy(weights[k], w - (k + 1) * step, x, n);
    for (int k = -1; k < count && near; ++k) axpy(k < 0 ? 1 : -weights[k], near - (k + 1) * step, x, n);
    std::copy_n(x, n, w);
}

PILR_INLINE double square(double scale, const double* x, Index n) { return inner(scale, x, x, n); }

PILR_INLINE void add_and_copy(double share, const double* __restrict f, double* __restrict x, double* __restrict w,
                              Index n) {
    for (Index i = 0; i < n; ++i) w[i] = x[i] += share * f[i];
}

}  // namespace

Level::Level(const Plan& plan, const Request& request, const double* sides, double* w, Parts& parts)
    : plan(plan),
      request(request),
      jacobian(plan, request.theta, w),
      preconditioner(plan),
      metric{0, std::vector<double>(plan.geometry.fields)},
      parts_(parts),
      sides_(sides),
      w_(w),
      linear_(jacobian, preconditioner, parts),
      sizes_(plan.geometry.fields) {
    for (Index k = 0; k < Parts::count(plan.depth * plan.geometry.fields); ++k)
        values_.push_back(evaluators(plan, value, request.theta));
}

void Level::enter(const Stage& next) {
    stage = &next, metric.nodes = next.layout->nodes;
    for (auto* v : {&x, &residual, &step}) v->resize(next.layout->size);
}

void Level::centre() {
    if (stage->layout->gauges.empty()) return;
    remove_levels(*stage->layout, x.data());
    assign(x);
}

void Level::weigh() {
    if (const Saddle& saddle = plan.geometry.saddle) {  // any of these may vanish while the others do not
        double speed = 0;
        for (Index field = 0; field < plan.geometry.fields; ++field)
            if (saddle.axes[field] >= 0) speed = std::max(speed, sizes_[field]);
        speed = std::max(speed, balanced * sizes_[saddle.multiplier] / saddle.ratio);
        for (Index field = 0; field < plan.geometry.fields; ++field)
            if (saddle.axes[field] >= 0) sizes_[field] = speed;
        sizes_[saddle.multiplier] = std::max(sizes_[saddle.multiplier], saddle.ratio * speed);
    }
    const double floor =
        std::max(faintest * *std::max_element(sizes_.begin(), sizes_.end()), std::numeric_limits<double>::min());
    for (Index field = 0; field < plan.geometry.fields; ++field)
        metric.scales[field] =
            1 / std::sqrt(metric.nodes) / std::max(sizes_[field], request.sizes[field] ? request.sizes[field] : floor);
}

void Level::extrapolate(int levels, const double* near) {
    for (Index field = 0; field < plan.geometry.fields; ++field) {
        const double scale = metric.scales[field],
                     total = over_nodes(field, [&](Index at, double* w, Index n) {
                         return PILR_WIDEST(
                                    extrapolated(&x[at], w, near ? near + (w - w_) : nullptr, n, metric.nodes, levels)),
                                PILR_WIDEST(square(scale, &x[at], n));
                     });
        sizes_[field] = std::sqrt(total / metric.nodes) / scale;
    }
    centre(), weigh();
}

void Level::repeat(const double* guess) {
    const Index* first = &plan.geometry.first_node[stage->first_level];
    const Index count = stage->first_level ? first[0] - first[-1] : first[1];
    for (Index field = 0; field < plan.geometry.fields; ++field) {
        const double* before = stage->first_level ? in_w(field) - count : guess + field * count;
        for (Index l = 0; l < stage->levels; ++l)
            if (double* own = &x[field * metric.nodes + first[l] - first[0]]; first[l + 1] - first[l] == count)
                std::copy_n(before, count, own);
            else
                std::fill_n(own, first[l + 1] - first[l], std::accumulate(before, before + count, 0.0) / count);
        sizes_[field] = std::abs(
            *std::max_element(before, before + count, [](double a, double b) { return std::abs(a) < std::abs(b); }));
    }
    assign(x), centre(), weigh();
}

void Level::assign(const std::vector<double>& values) {
    x = values;
    for (Index field = 0; field < plan.geometry.fields; ++field)
        std::copy_n(&x[field * metric.nodes], metric.nodes, in_w(field));
}

void Level::move(double share) {
    for (Index field = 0; field < plan.geometry.fields; ++field)
        over_nodes(field, [&](Index at, double* w, Index n) {
            return PILR_WIDEST(add_and_copy(share, &step[at], &x[at], w, n)), 0.0;
        });
}

void Level::evaluate() {
    const Layout& layout = *stage->layout;
    const Span<double> w{w_, plan.geometry.fields * plan.geometry.nodes()};
    auto evaluate_part = [&](Index a, Index b, Index part) {
        for (std::size_t k = 0; k < plan.terms.size(); ++k) {
            const Index first = std::max<Index>(a, layout.first_row[k]),
                        last = std::min<Index>(b, layout.first_row[k + 1]);
            const Index row = stage->first_line[k] * plan.terms[k].stencil.length() + first - layout.first_row[k];
            if (first < last) values_[part][k].run(w, row, last - first, &residual[first], 0);
        }
        PILR_WIDEST(subtract_from_zero(&residual[a], b - a));
    };
    parts_.run(layout.size, std::min<Index>(layout.size, Index(values_.size()) * Parts::grain), evaluate_part);
    each_side(plan, *stage, request.sides, [&](Index row, Index side) { residual[row] += sides_[side]; });
}

void Level::precondition() { PILR_WIDEST(preconditioner.apply<false>(residual.data(), step.data(), scratch_, parts_)); }

bool Level::solve(double tolerance) {
    std::fill(step.begin(), step.end(), 0.0);
    Progress<double> progress;
    return PILR_WIDEST(linear_.solve<false>(residual.data(), step.data(), metric, tolerance, progress)) >= 0;
}

double Level::size_of_step(Index but) {
    double total = 0;
    for (Index field = 0; field < plan.geometry.fields; ++field)
        if (field != but)
            total += over_nodes(field, [&](Index at, double*, Index n) {
                return PILR_WIDEST(square(metric.scales[field], &step[at], n));
            });
    return std::sqrt(total);
}

double Level::largest_of_step() {
    const Index n = metric.nodes;
    std::vector<double> steps(plan.geometry.fields);
    for (Index field = 0; field < plan.geometry.fields; ++field) {
        double size = 0;
        for (Index i = field * n; i < (field + 1) * n; ++i) {
            if (!std::isfinite(step[i])) return std::numeric_limits<double>::infinity();
            size = std::max({size, std::abs(x[i]), std::abs(x[i] + step[i])});
            steps[field] = std::max(steps[field], std::abs(step[i]));
        }
        sizes_[field] = size;
    }
    weigh();
    for (Index field = 0; field < plan.geometry.fields; ++field) steps[field] *= std::sqrt(n) * metric.scales[field];
    return *std::max_element(steps.begin(), steps.end());
}

}  // namespace pilr::forward
