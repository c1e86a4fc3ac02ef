#include "jacobian.hpp"

#include <numeric>

namespace pilr::forward {
namespace {

// A call of a law costs about as much as this many rows of it.
constexpr Index law_rows = 4096;
// Settled rows go through a tape this many at a time, if a stage has under that many.
constexpr Index tape_rows = 128, few_rows = 16;

PILR_INLINE void keep_finite(double* x, Index n) {
    for (Index i = 0; i < n; ++i) x[i] = x[i] - x[i] == 0 ? x[i] : 0;
}

std::unique_ptr<const Tape> identity(const Term& term) {
    Tape tape{{}, {}, std::vector<Index>(term.jets + term.known.layout.size)};
    std::iota(tape.outputs.begin(), tape.outputs.end(), 0);
    return std::make_unique<const Tape>(tape);
}

std::vector<Replacement> replacements(const Term& term, Span<double> theta) {
    std::vector<Replacement> replaced;
    for (const auto& [known, first, of_line, step] : term.unknown)
        if (known >= 0) replaced.push_back({known, {theta.data + first, theta.size - first}, of_line, step});
    return replaced;
}

}  // namespace

TermEvaluator::TermEvaluator(const Term& term, Output output, Span<double> theta, Index settled)
    : term_(term),
      theta_(theta),
      output_(output),
      identity_(term.law ? identity(term) : nullptr),
      evaluator_(term.stencil, identity_ ? *identity_ : term.tapes[output], term.known, term.jets,
                 replacements(term, theta)),
      settled_(settled) {}

void TermEvaluator::run(Span<double> w, Index first, Index rows, double* out, Index stride) {
    if (!identity_ && (rows >= few_rows || !settled_)) return evaluator_.run(w, first, rows, out, stride);
    if (first < first_ || first + rows > std::min(first_ + rows_, settled_)) {
        const Index batch = identity_ ? law_rows : tape_rows;
        first_ = settled_ ? first / batch * batch : first;
        rows_ = std::max(first + rows, std::min(first_ + (identity_ ? 2 : 1) * batch, settled_)) - first_;
        inputs_.resize(identity_ ? identity_->outputs.size() * rows_ : 0),
            outputs_.resize(term_.outputs(output_) * rows_);
        evaluator_.run(w, first_, rows_, (identity_ ? inputs_ : outputs_).data(), rows_);
        if (identity_) term_.law(output_, theta_, inputs_.data(), rows_, outputs_.data());
    }
    for (Index k = 0; k < term_.outputs(output_); ++k)
        for (Index i = 0; i < rows; ++i) out[k * stride + i] = outputs_[k * rows_ + first - first_ + i];
}

std::vector<TermEvaluator> evaluators(const Plan& plan, Output output, const double* theta, Index settled) {
    const auto after = std::partition_point(plan.stages.begin(), plan.stages.end(),
                                            [&](const Stage& s) { return s.first_level < settled; });
    std::vector<TermEvaluator> found;
    for (const Term& term : plan.terms) {
        const Index lines = after == plan.stages.end() ? term.lines() : after->first_line[found.size()];
        found.emplace_back(term, output, Span<double>{theta, plan.unknowns}, lines * term.stencil.length());
    }
    return found;
}

Jacobian::Jacobian(const Plan& plan, const double* theta, const double* w, Index settled)
    : plan_(plan),
      w_{w, plan.geometry.fields * plan.geometry.nodes()},
      partials_(evaluators(plan, partials, theta, settled)),
      by_unknown_(evaluators(plan, sensitivities, theta, settled)) {}

void Jacobian::evaluate(std::vector<TermEvaluator>& tapes, Output output, std::vector<double>& out) {
    Index outputs = 0;
    for (const Term& term : plan_.terms) outputs = std::max(outputs, term.outputs(output));
    out.resize(outputs * layout->size);
    for (std::size_t k = 0; k < tapes.size(); ++k) {
        const Term& term = plan_.terms[k];
        if (const int rows = layout->first_row[k + 1] - layout->first_row[k]; rows && term.outputs(output))
            tapes[k].run(w_, stage->first_line[k] * term.stencil.length(), rows, &out[layout->first_row[k]],
                         layout->size);
    }
    PILR_WIDEST(keep_finite(out.data(), Index(out.size())));
}

// Whether the next stage has the stencils of the present one, whichever way the sweep goes.
bool Jacobian::is_as_before(const Stage& next) const {
    return stage && (&next == stage || (std::abs(&next - stage) == 1 && std::max(&next, stage)->has_same_weights));
}

void Jacobian::linearise(const Stage& next) {
    const bool has_same_weights = is_as_before(next);
    stage = &next, layout = next.layout.get();
    if (has_same_weights && std::none_of(plan_.terms.begin(), plan_.terms.end(), [](auto& t) { return t.varies; }))
        return;
    if (plan_.is_linear) slopes_before_ = slopes_;
    evaluate(partials_, partials, slopes_);
    if (has_same_weights && plan_.is_linear && slopes_ == slopes_before_) return;
    values.resize(layout->entries);
    PILR_WIDEST(assemble());
    ++version;
}

void Jacobian::linearise_inertia(const Stage& next) {
    stage = &next, layout = next.layout.get();
    evaluate(partials_, partials, slopes_);
    for (std::size_t k = 0; k < plan_.terms.size(); ++k)
        for (Index jet = 0; jet < plan_.terms[k].jets; ++jet)
            if (double* slopes = &slopes_[jet * layout->size]; !plan_.terms[k].is_inertial[jet])
                std::fill(slopes + layout->first_row[k], slopes + layout->first_row[k + 1], 0.0);
    values.resize(layout->entries);
    PILR_WIDEST(assemble());
    ++version;
}

void Jacobian::blend(double share, const Jacobian& other) {
    for (std::size_t e = 0; e < values.size(); ++e) values[e] = share * values[e] + (1 - share) * other.values[e];
    ++version;
}

void Jacobian::differentiate() { evaluate(by_unknown_, sensitivities, sensitivities_); }

PILR_INLINE void Jacobian::assemble() {
    for (const Run& run : layout->runs) {
        const Stencil& s = plan_.terms[run.term].stencil;
        const Index pattern = s.line_class.data[stage->first_line[run.term] + run.line] * s.segments() + run.segment;
        const int *places = layout->places.data() + run.entries, count = run.count;
        double* own = values.data() + run.at;
        std::fill_n(own, Index(run.width) * count, 0.0);
        for (Index t = s.term_start.data[pattern]; t < s.term_start.data[pattern + 1]; ++t) {
            const double* slope = &slopes_[Index(s.term_jet.data[t]) * layout->size + run.row];
            if (count == 1)
                own[places[s.term_entry.data[t]]] += s.term_weight.data[t] * *slope;
            else
                axpy(s.term_weight.data[t], slope, own + Index(places[s.term_entry.data[t]]) * count, count);
        }
    }
}

}  // namespace pilr::forward
