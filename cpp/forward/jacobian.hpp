// The rows of one stage, linearised at a solution.
#pragma once
#include "panel.hpp"
#include "plan.hpp"

namespace pilr::forward {

// One output of a term, at given values of the unknowns. It serves one thread.
class TermEvaluator {
public:
    // The first rows are `settled` if the values that they read no longer change. Many of those are evaluated at once.
    TermEvaluator(const Term& term, Output output, Span<double> theta, Index settled);

    // As Evaluator::run.
    void run(Span<double> w, Index first, Index rows, double* out, Index stride);

private:
    const Term& term_;
    Span<double> theta_;
    Output output_;
    std::unique_ptr<const Tape> identity_;  // which gives a law its inputs
    Evaluator evaluator_;
    Index settled_, first_ = 0, rows_ = 0;  // the last two are those of the outputs that are at hand
    std::vector<double> inputs_, outputs_;
};

// One for each term. So many levels are `settled`.
std::vector<TermEvaluator> evaluators(const Plan& plan, Output output, const double* theta, Index settled = 0);

class Jacobian {
public:
    Jacobian(const Plan& plan, const double* theta, const double* w, Index settled = 0);

    // The slopes in the values. Those that are not finite count as zero.
    void linearise(const Stage& stage);

    // What is left of those as the step shrinks to nothing.
    void linearise_inertia(const Stage& stage);

    // Leaves this share of the slopes, and takes the rest from another Jacobian of the same stage.
    void blend(double share, const Jacobian& other);

    // The slopes in the unknowns, of the same stage. That of a term's unknown u at a row is sensitivity(u)[row].
    void differentiate();
    const double* sensitivity(Index u) const { return sensitivities_.data() + u * layout->size; }

    // y -= Ax, or the same with the transpose. A has the entries in the stage's own values, or in the history.
    template <bool transposed, bool own, class T>
    PILR_INLINE void subtract_product(const T* __restrict x, T* __restrict y) const {
        for (const Run& run : layout->runs) {
            const int first = own ? 0 : run.own, count = run.count, entries = (own ? run.own : run.width) - first;
            const int* column = layout->columns.data() + run.entries + first;
            const double* value = values.data() + run.at + Index(first) * count;
            if (width<T> == 1 && count >= long_run) {
                for (int e = 0; e < entries; ++e, value += count) {
                    const T* from = x + (transposed ? run.row : column[e]);
                    T* to = y + (transposed ? column[e] : run.row);
                    for (int i = 0; i < count; ++i) to[i] -= value[i] * from[i];
                }
                continue;
            }
            for (int i = 0; i < count; ++i) {
                T here = transposed ? x[run.row + i] : y[run.row + i];
                for (int e = 0; e < entries; ++e)
                    if constexpr (transposed)
                        y[column[e] + i] -= value[e * count + i] * here;
                    else
                        here -= value[e * count + i] * x[column[e] + i];
                if constexpr (!transposed) y[run.row + i] = here;
            }
        }
    }

    // Calls use(row, column, value) for each of the own entries.
    template <class Use>
    PILR_INLINE void each_own(Use use) const {
        for (const Run& run : layout->runs)
            for (int e = 0; e < run.own; ++e) {
                const double* value = values.data() + run.at + Index(e) * run.count;
                for (int i = 0, column = layout->columns[run.entries + e]; i < run.count; ++i)
                    use(run.row + i, column + i, value[i]);
            }
    }

    const Stage* stage = nullptr;
    const Layout* layout = nullptr;
    std::vector<double> values;
    Index version = 0;  // changes when the values may have

private:
    static constexpr int long_run = 4;  // from here on a vector loop pays

    void evaluate(std::vector<TermEvaluator>& tapes, Output output, std::vector<double>& out);
    bool is_as_before(const Stage& next) const;
    void assemble();

    const Plan& plan_;
    Span<double> w_;
    std::vector<TermEvaluator> partials_, by_unknown_;
    std::vector<double> slopes_, slopes_before_, sensitivities_;
};

}  // namespace pilr::forward
