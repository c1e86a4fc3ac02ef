// Residuals and CSR Jacobians of local bases, from the table of row patterns that _kernels/stencil.py describes.
// Indices that come from the table are checked where they are used, since a call may read only a few of its rows.
#pragma once
#include <memory>
#include <stdexcept>

#include "../common/parallel.hpp"
#include "tape.hpp"

namespace pilr {

// Someone else's array.
template <class T>
struct Span {
    const T* data;
    Index size;

    PILR_INLINE const T* part(Index first, Index count) const {
        if (first < 0 || count < 0 || count > size - first) throw std::invalid_argument("a stencil is out of range");
        return data + first;
    }
    PILR_INLINE T operator[](Index i) const { return *part(i, 1); }
};

struct Stencil {
    Span<Index> line_anchor, line_class, segment_start, term_start;
    Span<int> term_jet;
    Span<Index> term_offset;
    Span<double> term_weight;
    Span<int> term_entry;
    Span<Index> entry_start, entry_offset;

    Index segments() const { return segment_start.size - 1; }
    Index length() const { return segment_start[segments()]; }
};

struct Packed {
    Span<double> data;
    Span<std::array<Index, 3>> layout;
};

// Other values for a known quantity. At place i of line l it is values[of_line[l] + i * step]; or with no lines, the
// first of them everywhere.
struct Replacement {
    Index known;
    Span<double> values;
    Span<Index> of_line;
    Index step;
};

// A tape on the rows of a stencil. Its inputs are the jets, then `known`. It serves one thread.
class Evaluator {
public:
    Evaluator(const Stencil& stencil, const Tape& tape, const Packed& known, Index jets,
              const std::vector<Replacement>& replaced = {});
    Evaluator(Evaluator&&) noexcept;
    ~Evaluator();

    // Writes output k for `rows` rows from `first` on to out + k * stride.
    void run(Span<double> w, Index first, Index rows, double* out, Index stride);

private:
    struct State;
    std::unique_ptr<State> state_;
};

// The same on threads, with the outputs as the rows of `out`.
void evaluate(const Stencil& stencil, const Tape& tape, const Packed& known, Index jets, Span<double> w, Index first,
              Index rows, double* out, Team& team);

// The number of stored entries in the rows before this one.
Index entries_before(const Stencil& stencil, Index row);

// Writes the first rows of sum_a diag(factors[a]) B_a.
template <class Integer>
void assemble(const Stencil& stencil, const Packed& factors, Index rows, Integer* starts, Integer* columns,
              double* values, Team& team);

}  // namespace pilr
