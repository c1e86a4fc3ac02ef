// A triangular factor R of a stack of weighted sparse matrices, R'R = sum_b weight_b^2 A_b'A_b, by fronts.
#pragma once
#include <memory>

#include "../dense/householder.hpp"
#include "tree.hpp"

namespace pilr {

// The numbers of one block of a tree's pattern.
struct Block {
    const double* value;
    double weight;  // 0 leaves the block out
    bool heavy;     // whether its rows are constraints, to be resolved before the others join them
};

struct Pivoting {
    double heavy_weight;  // of all constraint rows; 0 factors them alone, which reveals their rank
    double tolerance;     // the least pivot, and the least row, among the constraints
    double flush;         // what a column may hold and still count as empty
};

// Projecting sets each of the `count` vectors of x to Q' times the weighted right-hand sides.
struct Sides {
    std::vector<const double*> blocks;  // null for zero
    double* x;
    Index count;
};

class Frontal {
public:
    // Cholesky. `singular` is set if a pivot is not positive.
    Frontal(std::shared_ptr<const Tree> tree, const std::vector<Block>& blocks, Team& team);
    // Householder QR. Q is several times the size of R; given `once`, it is applied to that and not kept.
    Frontal(std::shared_ptr<const Tree> tree, const std::vector<Block>& blocks, Pivoting pivoting, const Sides* once,
            Team& team);

    // Vectors are indexed by column. Where R has no pivot they are zero.
    void forward(double* x, Index count, Team& team) const;   // x <- R'^-1 x
    void backward(double* x, Index count, Team& team) const;  // x <- R^-1 x
    void project(const Sides& sides, Team& team) const;
    // With Z = R'^-1 rows': the squared norms of its columns, or Z'Z.
    void variances(const Csr& rows, double* out, Team& team) const;
    void gram(const Csr& rows, double* out, Team& team) const;

    double logdet() const;   // of R'R
    Index rank() const;      // of the constraints
    double dropped() const;  // the Frobenius norm of what was taken for zero
    bool singular = false, has_q = false;
    std::shared_ptr<const Tree> tree;

private:
    struct Stage {
        std::vector<int> source;  // of each row, in the list that the front collects; -1 for padding
        std::vector<Panel> panels;
    };
    // A front's columns are its pivots, those that it abandons, those that it delays, and its border.
    struct Piece {
        int pivots = 0, passed = 0;  // the columns from `passed` on go to the parent
        std::vector<int> columns;
        std::vector<int> slot;  // of each own column; empty if they are in order
        std::vector<int> into;  // of each passed column, in the parent
        double* r = nullptr;    // pivots x columns
        // The last `merged` columns before `passed` act on the constraints as combinations of the `delayed` ones, so
        // the parent's unknown is x_delayed + W x_merged.
        int merged = 0, delayed = 0;
        double* w = nullptr;  // delayed x merged
        Stage heavy, light;
        std::vector<int> heavy_left;  // the constraint rows that go to the parent
        int constraints = 0, light_left = 0;
        double dropped = 0;
    };
    friend struct Eliminator;
    friend struct Projector;

    template <class Use>
    void sweep(const Csr& rows, const int* chosen, int count, Team& team, Use use) const;

    std::vector<Piece> pieces_;
    std::vector<Arena> arenas_;
    std::vector<Block> blocks_;
    double heavy_weight_ = 0;
};

}  // namespace pilr
