#include "stencil.hpp"

#include "program.hpp"

namespace pilr {
namespace {

// A thread pays from this many rows on.
constexpr Index grain = 30000;

// Calls work(first, last) on one unbroken part for each thread, so that no two fault on the same huge page.
template <class Work>
void in_parts(Index rows, Team& team, Work work) {
    const Index parts = std::clamp<Index>(rows / grain, 1, team.threads());
    team.run(parts, [&](Index k, int) { work(rows * k / parts, rows * (k + 1) / parts); });
}

// Walks along the rows, in runs that have one pattern.
struct Cursor {
    const Stencil& stencil;
    Index segments, line, place, segment;

    Cursor(const Stencil& s, Index row) : stencil(s), segments(s.segments()), line(row / s.length()) {
        place = row % s.length();
        segment =
            std::upper_bound(s.segment_start.data, s.segment_start.data + segments, place) - s.segment_start.data - 1;
    }
    PILR_INLINE Index left() const {
        const Index rows = stencil.segment_start[segment + 1] - place;
        if (rows < 1) throw std::invalid_argument("segments must ascend");
        return rows;
    }
    PILR_INLINE Index pattern() const { return stencil.line_class[line] * segments + segment; }
    PILR_INLINE Index anchor() const { return stencil.line_anchor[line] + place; }
    PILR_INLINE void advance(Index rows) {
        if ((place += rows) == stencil.segment_start.data[segment + 1] && ++segment == segments)
            ++line, place = segment = 0;
    }
    // The values of a packed quantity at the next rows, which are layout[2] apart.
    PILR_INLINE const double* read(const Packed& packed, const std::array<Index, 3>& layout, Index rows) const {
        return packed.data.part(layout[0] + line * layout[1] + place * layout[2], (rows - 1) * layout[2] + 1);
    }
};

struct Evaluation {
    const Stencil& stencil;
    const Packed& known;
    const std::vector<Replacement>& replaced;  // those that vary
    Index jets;
    Span<double> w;
    Index stride;
    const Program& program;
};

struct Term {
    Index offset;
    double weight;
};

// out[i] = the sum of weight * w[i + offset], for U vectors of rows.
template <int W, int U>
PILR_INLINE void weigh(const Term* term, const Term* end, const double* w, double* out) {
    using V = typename Lanes<W>::Vector;
    V sums[U] = {};
    for (; term < end; ++term)
        for (int u = 0; u < U; ++u) sums[u] += term->weight * ((const V*)(w + term->offset))[u];
    for (int u = 0; u < U; ++u) ((V*)out)[u] = sums[u];
}

// The same for any number of rows, which are `step` apart.
PILR_INLINE void weigh_each(const Term* term, const Term* end, const double* w, double* out, Index rows, Index step) {
    Index i = 0;
    for (; i + 4 <= rows; i += 4) {
        double sums[4] = {};
        for (const Term* t = term; t < end; ++t)
            for (int u = 0; u < 4; ++u) sums[u] += t->weight * w[(i + u) * step + t->offset];
        for (int u = 0; u < 4; ++u) out[(i + u) * step] = sums[u];
    }
    for (; i < rows; ++i) {
        double sum = 0;
        for (const Term* t = term; t < end; ++t) sum += t->weight * w[i * step + t->offset];
        out[i * step] = sum;
    }
}

// The terms of one pattern, by jet, so that each jet takes one pass.
class Pattern {
public:
    PILR_INLINE const Pattern& of(const Evaluation& job, Index pattern) {
        if (number_ != pattern) load(job.stencil, pattern, job.jets);
        return *this;
    }

    Index highest() const { return highest_; }

    PILR_INLINE bool fits(const Evaluation& job, Index anchor, Index rows) const {
        return anchor + lowest_ >= 0 && anchor + highest_ + rows <= job.w.size;
    }

    // Sets the jets of `rows` rows from `at` on. They are `step` apart, both in the block and in w.
    template <int W>
    PILR_INLINE void apply(const Evaluation& job, Index anchor, Index at, Index rows, Index step = 1) const {
        if (!terms_.empty()) job.w.part(anchor + lowest_, highest_ - lowest_ + (rows - 1) * step + 1);
        const Term* term = terms_.data();
        const double* w = job.w.data + anchor;
        for (Index k = 0; k < job.jets; ++k) {
            const Term* end = terms_.data() + ends_[k];
            double* out = job.program.input(k) + at;
            if (step > 1 || rows < W) {
                weigh_each(term, end, w, out, rows, step);
            } else {
                Index i = 0;
                for (; i + 8 * W <= rows; i += 8 * W) weigh<W, 8>(term, end, w + i, out + i);
                for (; i < rows; i += W) {  // the last vector overlaps the one before
                    const Index from = std::min(i, rows - W);
                    weigh<W, 1>(term, end, w + from, out + from);
                }
            }
            term = end;
        }
    }

private:
    void load(const Stencil& stencil, Index pattern, Index jets) {
        const Index first = stencil.term_start[pattern], count = stencil.term_start[pattern + 1] - first;
        const int* jet = stencil.term_jet.part(first, count);
        const Index* offset = stencil.term_offset.part(first, count);
        const double* weight = stencil.term_weight.part(first, count);
        number_ = pattern, terms_.resize(count), ends_.assign(jets + 1, 0);
        lowest_ = highest_ = count ? *offset : 0;
        auto jet_of = [&](Index t) { return std::clamp<Index>(jet[t], 0, jets - 1); };
        for (Index t = 0; t < count; ++t)
            lowest_ = std::min(lowest_, offset[t]), highest_ = std::max(highest_, offset[t]), ++ends_[jet_of(t) + 1];
        for (Index k = 1; k < jets; ++k) ends_[k] += ends_[k - 1];
        for (Index t = 0; t < count; ++t) terms_[ends_[jet_of(t)]++] = {offset[t], weight[t]};
    }

    Index number_ = -1, lowest_ = 0, highest_ = 0;
    std::vector<Term> terms_;
    std::vector<int> ends_;
};

// A line of up to this many segments keeps its patterns. They are found by their numbers, among that many.
constexpr Index most_segments = 32, kept_patterns = 128;

PILR_INLINE const Pattern& pattern_of(const Evaluation& job, Pattern* kept, Index number) {
    return kept[std::size_t(number) % kept_patterns].of(job, number);
}

// For a pattern that serves one row, sorting its terms would cost more than it saves.
PILR_INLINE void jets_of_row(const Evaluation& job, const Cursor& cursor, Index at) {
    const Stencil& stencil = job.stencil;
    const Index anchor = cursor.anchor(), pattern = cursor.pattern();
    for (Index k = 0; k < job.jets; ++k) job.program.input(k)[at] = 0;
    for (Index t = stencil.term_start[pattern], end = stencil.term_start[pattern + 1]; t < end; ++t) {
        const Index jet = std::clamp<Index>(stencil.term_jet[t], 0, job.jets - 1);
        job.program.input(jet)[at] += stencil.term_weight[t] * job.w[anchor + stencil.term_offset[t]];
    }
}

PILR_INLINE void read_known(const Evaluation& job, const Cursor& cursor, Index at, Index rows) {
    for (Index k = 0; k < job.known.layout.size; ++k) {
        const auto& layout = job.known.layout.data[k];
        if (!layout[1] && !layout[2]) continue;
        const double* from = cursor.read(job.known, layout, rows);
        double* to = job.program.input(job.jets + k) + at;
        layout[2] ? std::copy_n(from, rows, to) : std::fill_n(to, rows, *from);
    }
    for (const auto& [k, values, of_line, step] : job.replaced) {
        const double* from = values.part(of_line[cursor.line] + cursor.place * step, (rows - 1) * step + 1);
        double* to = job.program.input(job.jets + k) + at;
        step ? std::copy_n(from, rows, to) : std::fill_n(to, rows, *from);
    }
}

// Short lines that follow each other in w and have the same patterns, as on a ring, are taken together: the `longest`
// segment's pattern runs over them all, and the rows at their ends are then put right. Returns the rows that it took.
template <int W>
PILR_INLINE Index take_lines(const Evaluation& job, Cursor& cursor, Pattern* patterns, Index longest, Index most) {
    const Stencil& stencil = job.stencil;
    const Index length = stencil.length(), anchor = cursor.anchor(), first = cursor.pattern();
    Index lines = 1;
    while ((lines + 1) * length <= most && stencil.line_class[cursor.line + lines] == stencil.line_class[cursor.line] &&
           stencil.line_anchor[cursor.line + lines] == anchor + lines * length)
        ++lines;
    const Pattern& inner = pattern_of(job, patterns, first + longest);
    if (!inner.fits(job, anchor, lines * length)) --lines;
    if (lines < 2 || !inner.fits(job, anchor, lines * length)) return 0;
    inner.apply<W>(job, anchor, 0, lines * length);
    for (Index k = 0; k < cursor.segments; ++k)
        for (Index i = stencil.segment_start[k]; i < stencil.segment_start[k + 1] && k != longest; ++i)
            pattern_of(job, patterns, first + k).apply<W>(job, anchor + i, i, lines, length);
    for (Index k = 0; k < lines; ++k, ++cursor.line) read_known(job, cursor, k * length, length);
    return lines * length;
}

template <int W>
PILR_INLINE void evaluate_with(const Evaluation& job, Pattern* patterns, Index first, Index rows, double* out) {
    Cursor cursor(job.stencil, first);
    const Index length = job.stencil.length(), *cuts = job.stencil.segment_start.data;
    const bool is_scattered = cursor.segments == length && (length > most_segments || length == 1);
    const Span<Index>& anchors = job.stencil.line_anchor;
    const bool is_short = !is_scattered && 2 * length <= Program::block && cursor.segments <= most_segments &&
                          anchors.size > 1 && anchors[1] - anchors[0] == length;
    Index longest = 0;
    for (Index k = 0; k < cursor.segments && is_short; ++k) {
        if (cuts[k + 1] <= cuts[k]) throw std::invalid_argument("segments must ascend");
        if (cuts[k + 1] - cuts[k] > cuts[longest + 1] - cuts[longest]) longest = k;
    }
    for (Index done = 0, at; done < rows; done += at) {
        Index size = std::min(Program::block, rows - done);
        at = is_short && !cursor.place ? take_lines<W>(job, cursor, patterns, longest, size) : 0;
        if (is_short) size = at ? at : std::min(size, length - cursor.place);
        for (Index n; at < size; at += n, cursor.advance(n)) {
            n = std::min(cursor.left(), size - at);
            if (is_scattered)
                jets_of_row(job, cursor, at);
            else
                pattern_of(job, patterns, cursor.pattern()).apply<W>(job, cursor.anchor(), at, n);
            read_known(job, cursor, at, n);
        }
        const Index next = done + size < rows && !is_scattered
                               ? cursor.anchor() +
                                     pattern_of(job, patterns, cursor.pattern() - cursor.segment + longest).highest() +
                                     Program::block
                               : 0;
        const auto ahead = std::uintptr_t(job.w.data) + 8 * std::uintptr_t(next);
        size > 2 ? job.program.run<W>(size, out + done, job.stride, ahead)
                 : job.program.run<2, 1>(size, out + done, job.stride, ahead);  // a level of an ODE
    }
}

PILR_INLINE void evaluate_part(const Evaluation& job, Pattern* patterns, Index first, Index rows, double* out) {
    has_avx512() ? evaluate_with<8>(job, patterns, first, rows, out)
                 : evaluate_with<4>(job, patterns, first, rows, out);
}

// Rows of a matrix from entry `at` on, where ends[k] closes row k.
template <class Integer>
struct Writer {
    const Stencil& stencil;
    const Packed& factors;
    Integer *ends, *columns;
    double* values;
    Index at;

    void run(const Cursor& cursor, Index row, Index n) {
        const Index pattern = cursor.pattern(), anchor = cursor.anchor();
        const Index width = stencil.entry_start[pattern + 1] - stencil.entry_start[pattern];
        const Index* offset = stencil.entry_offset.part(stencil.entry_start[pattern], width);
        for (Index i = 0; i < n; ++i) {
            for (Index e = 0; e < width; ++e) columns[at + i * width + e] = Integer(anchor + i + offset[e]);
            ends[row + i] = Integer(at + (i + 1) * width);
        }
        std::fill_n(values + at, n * width, 0.0);
        for (Index t = stencil.term_start[pattern], end = stencil.term_start[pattern + 1]; t < end; ++t) {
            const auto layout = factors.layout[stencil.term_jet[t]];
            const double *factor = cursor.read(factors, layout, n), weight = stencil.term_weight[t];
            double* target = values + at + (Span<Index>{offset, width}.part(stencil.term_entry[t], 1) - offset);
            for (Index i = 0; i < n; ++i) target[i * width] += weight * factor[i * layout[2]];
        }
        at += n * width;
    }

    // The line that starts at the row `model` again, with its columns shifted.
    void copy(Index model, Index model_at, Index row, Integer shift) {
        const Index length = stencil.length(), size = ends[model + length - 1] - model_at;
        const Integer later = Integer(at - model_at);
        std::copy_n(values + model_at, size, values + at);
        std::transform(columns + model_at, columns + model_at + size, columns + at,
                       [=](Integer j) { return j + shift; });
        std::transform(ends + model, ends + model + length, ends + row, [=](Integer e) { return e + later; });
        at += size;
    }

    void write(Index row, Index stop) {
        constexpr Index longest_run = 512;  // its entries stay in cache
        const auto* layouts = factors.layout.data;
        const bool lines_alike = std::none_of(layouts, layouts + factors.layout.size, [](auto one) { return one[1]; });
        const Index length = stencil.length();
        Index model = -1, model_at = 0;  // a whole line already written, which later ones may copy
        for (Cursor cursor(stencil, row); row < stop;) {
            const bool is_whole = lines_alike && !cursor.place && stop - row >= length;
            if (is_whole && model >= 0 && stencil.line_class[cursor.line] == stencil.line_class[model]) {
                copy(model * length, model_at, row, Integer(cursor.anchor() - stencil.line_anchor[model]));
                row += length, ++cursor.line;
                continue;
            }
            if (is_whole) model = cursor.line, model_at = at;
            const Index n = std::min({cursor.left(), stop - row, longest_run});
            run(cursor, row, n);
            row += n, cursor.advance(n);
        }
    }
};

}  // namespace

struct Evaluator::State {
    const Stencil& stencil;
    const Packed& known;
    Index jets;
    Program program;
    std::vector<Replacement> replaced;
    Pattern patterns[kept_patterns];
};

Evaluator::Evaluator(const Stencil& stencil, const Tape& tape, const Packed& known, Index jets,
                     const std::vector<Replacement>& replaced) {
    std::vector<char> varies(jets, true);
    for (Index k = 0; k < known.layout.size; ++k) varies.push_back(known.layout[k][1] || known.layout[k][2]);
    for (const Replacement& one : replaced) varies[jets + one.known] = one.of_line.size > 0;
    state_.reset(new State{stencil, known, jets, Program(tape, varies), {}, {}});
    Program& program = state_->program;
    for (Index k = 0; k < known.layout.size; ++k)
        if (!varies[jets + k]) program.set(jets + k, known.data[known.layout[k][0]]);
    for (const Replacement& one : replaced)
        one.of_line.size ? state_->replaced.push_back(one) : program.set(jets + one.known, one.values[0]);
    program.prepare();
}

Evaluator::Evaluator(Evaluator&&) noexcept = default;
Evaluator::~Evaluator() = default;

void Evaluator::run(Span<double> w, Index first, Index rows, double* out, Index stride) {
    State& state = *state_;
    const Evaluation job{state.stencil, state.known, state.replaced, state.jets, w, stride, state.program};
    PILR_WIDEST(evaluate_part(job, state.patterns, first, rows, out));
}

void evaluate(const Stencil& stencil, const Tape& tape, const Packed& known, Index jets, Span<double> w, Index first,
              Index rows, double* out, Team& team) {
    in_parts(rows, team,
             [&](Index a, Index b) { Evaluator(stencil, tape, known, jets).run(w, first + a, b - a, out + a, rows); });
}

Index entries_before(const Stencil& stencil, Index row) {
    const Index segments = stencil.segments(), length = stencil.length();
    Index total = 0, known_class = -1, known = 0;
    for (Index line = 0; line * length < row; ++line) {
        const Index stop = std::min(length, row - line * length);
        if (stencil.line_class[line] != known_class || stop < length) {
            known_class = stencil.line_class[line], known = 0;
            for (Index k = 0, pattern = known_class * segments; k < segments; ++k, ++pattern) {
                const Index rows =
                    std::min(stencil.segment_start[k + 1], stop) - std::min(stencil.segment_start[k], stop);
                const Index width = stencil.entry_start[pattern + 1] - stencil.entry_start[pattern];
                if (rows < 0 || width < 0) throw std::invalid_argument("segments and entries must ascend");
                known += rows * width;
            }
        }
        total += known;
    }
    return total;
}

template <class Integer>
void assemble(const Stencil& stencil, const Packed& factors, Index rows, Integer* starts, Integer* columns,
              double* values, Team& team) {
    starts[0] = 0;
    if (!rows) return;
    in_parts(rows, team, [&](Index a, Index b) {
        Writer<Integer>{stencil, factors, starts + 1, columns, values, entries_before(stencil, a)}.write(a, b);
    });
}

template void assemble(const Stencil&, const Packed&, Index, int*, int*, double*, Team&);
template void assemble(const Stencil&, const Packed&, Index, Index*, Index*, double*, Team&);

}  // namespace pilr
