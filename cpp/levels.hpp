// A sparse matrix whose rows fix each level of its columns from those before, except for a few levels at the head.
#pragma once
#include <vector>

#include "band.hpp"
#include "matrix.hpp"
#include "parallel.hpp"

namespace pilr {

class Levels {
public:
    // Each column has a level, and a rank that makes its level's matrix banded. Nothing is factored yet.
    Levels(const Csr& d, const Index* level, const Index* rank);

    // `d` is the constructor's. False if some level is singular, or its factor has over `most` entries.
    bool factor(const Csr& d, double most, Team& team);

    // Fills the levels past the head in x, (columns, count), so that Dx = sides, (rows, count). Null sides are zero.
    void sweep(double* x, const double* sides, Index count, Team& team) const;

    // The transpose of a sweep without sides: it carries x back into the head, and leaves the rest as it pleases.
    void sweep_back(double* x, Index count) const;

    bool is_factored() const { return is_factored_; }

    Index rows, columns;
    Index head = 0;                // all levels from this one on have as many rows as columns
    std::vector<Index> row_level;  // the last level that each row reaches

private:
    void sweep_part(double* x, const double* sides, Index count, Index first, Index width) const;

    std::vector<Index> first_;            // of each level, among the sorted columns
    std::vector<int> column_, position_;  // the sorted columns, and the place of each among them
    std::vector<int> row_;                // the row that is solved at each of those places
    std::vector<Index> start_;            // the entries of those rows in earlier levels
    std::vector<int> earlier_;
    std::vector<double> weight_;
    std::vector<Band> bands_;
    std::vector<int> band_of_;  // equal levels share a factor
    bool is_factored_ = false;
};

// out = Ax, for row-major x and out with `count` columns.
void product(const Csr& a, const double* x, Index count, double* out);

}  // namespace pilr
