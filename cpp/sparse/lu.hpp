// Multifrontal LU of a square sparse matrix. Rows are exchanged only within a front, so the caller puts strong entries
// on the diagonal, and checks what it solves.
#pragma once
#include "tree.hpp"

namespace pilr {

class FrontalLU {
public:
    // The tree is from `tree_of`, and the values are in the order of that matrix. `singular` is set if a front has no
    // pivot.
    FrontalLU(std::shared_ptr<const Tree> tree, const double* values, Team& team);

    // The tree of the pattern of a + a'. `places` are as for any Tree.
    static std::shared_ptr<Tree> tree_of(const Csr& a, const int* places, int axes, Team& team);

    // x <- a^-1 x, or the same with the transpose, for the `count` columns of a row-major x.
    void solve(double* x, Index count, bool transposed, Team& team) const;

    bool singular = false;
    std::shared_ptr<const Tree> tree;

private:
    // Column-major. `left` is the front's first `own` columns: L and U on top, and the rest of L below.
    struct Piece {
        double *left = nullptr, *right = nullptr;  // size x own, and own x border
        std::vector<int> exchanged;                // with each pivot's row
    };
    std::vector<Piece> pieces_;
    std::vector<Arena> arenas_;
};

}  // namespace pilr
