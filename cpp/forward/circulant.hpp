// The matrix of a stage on a torus, averaged over its nodes (T. Chan's optimal circulant, 1988). Hartley transforms
// along the axes leave of its even part one small real block for each wave. A gradient and a divergence are odd, and
// turn a wave round, so the velocity along each axis is first mirrored in it.
#pragma once
#include "jacobian.hpp"
#include "parts.hpp"

namespace pilr::forward {

class Circulant {
public:
    // Each field is odd along that axis, or -1.
    Circulant(const std::vector<int>& shape, std::vector<int> odd_axes);

    // False if a block is singular.
    bool factor(const Jacobian& jacobian);

    // In place, for `lanes` columns side by side. Rows are in the order of the columns that they set.
    void solve(double* x, int lanes, bool transposed, Parts& parts) const;

    struct Axis {
        int size, odd;                 // the second is what is left of the first without its factors of two
        std::vector<int> order;        // in which a line is read
        std::vector<double> base;      // the transform of that odd size
        std::vector<double> cos, sin;  // of 2 pi k / size
    };

private:
    void transform(double* x, Index blocks, int lanes, Parts& parts) const;
    std::vector<double> mean_stencils(const Jacobian& jacobian) const;
    int odd_axis(Index block) const { return odd_axes_[block * odd_axes_.size() / blocks_]; }
    void mirror(double* x, int lanes) const;

    std::vector<Axis> axes_;
    std::vector<int> odd_axes_;
    Index nodes_ = 1;
    int blocks_ = 0;
    std::vector<double> inverses_;  // entry (a, b) of the block of wave k is at (a * blocks + b) * nodes + k
};

}  // namespace pilr::forward
