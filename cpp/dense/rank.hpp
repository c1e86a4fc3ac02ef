// The rank of a dense matrix by randomized QR, with estimates of the singular values on both sides of the
// cut.
#pragma once
#include <random>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"

namespace pilr {

using Random = std::mt19937_64;

// The tolerance is the largest of `absolute`, `spectral` times sigma_1, and `frobenius` times |A|_F.
struct Tolerance {
    double absolute, spectral, frobenius;
    double operator()(double largest, double norm) const {
        return std::max({absolute, spectral * largest, frobenius * norm});
    }
};

struct Estimate {
    double rank = 0, tolerance = 0, norm = 0;
    double last = 0, next = 0;  // estimates of sigma_r and sigma_(r+1)
    double last_slack = 1;      // sigma_r is at least last / last_slack
    double next_slack = 1;      // sigma_(r+1) is at most next * next_slack
};

// If `kernel` is given, it receives cols - rank vectors that span the null space.
Estimate estimate_rank(View a, Tolerance tolerance, Random& random, Team& team, std::vector<double>* kernel);

// out = S a for a sparse sign matrix S with out.rows rows. Returns |a|_F^2, and a bound on |S| in `stretch`.
double sketch(View a, Dense& out, Random& random, Team& team, double& stretch);

// Blocked QR of the column-major matrix `a`, with pivots from a sketch. Stops after a block with a pivot
// below `floor`, and returns the number of columns factored.
Index sketch_pivoted_qr(double* a, Index m, Index n, double floor, std::vector<int>& order, Random& random, Team& team);

}  // namespace pilr
