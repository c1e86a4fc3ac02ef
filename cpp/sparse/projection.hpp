// Applies the reflections of a frontal QR to right-hand sides, retracing the way that the rows took.
#pragma once
#include "frontal.hpp"
#include "growth.hpp"

namespace pilr {

// What a front leaves to its parent: constraint rows and other rows, or their right-hand sides.
struct Remainder {
    std::vector<double> heavy, light;
    std::vector<Probes> probes;
};

struct Projector {
    const Frontal& factor;
    const Sides& sides;
    std::vector<Remainder> remainders = std::vector<Remainder>(factor.pieces_.size());

    void operator()(int f) {
        const Tree& tree = *factor.tree;
        const Front& front = tree.fronts[f];
        const Frontal::Piece& piece = factor.pieces_[f];
        const Index count = sides.count;
        std::vector<double> list, vector;
        list.reserve(piece.light.source.size()), vector.reserve(piece.light.source.size());
        for (Index k = 0; k < count; ++k) {
            auto run = [&](const Frontal::Stage& stage, bool is_heavy) {
                for (Index r = front.row_begin; r < front.row_end; ++r) {
                    const auto [b, row] = tree.rows[r];
                    const Index at = k * Index(tree.patterns[b].start.size() - 1) + row;
                    if (factor.blocks_[b].heavy == is_heavy && factor.blocks_[b].weight > 0)
                        list.push_back(sides.blocks[b] ? factor.blocks_[b].weight * sides.blocks[b][at] : 0.0);
                }
                for (int c = 0; c < 2 && front.child[c] >= 0; ++c) {
                    const auto& rest = is_heavy ? remainders[front.child[c]].heavy : remainders[front.child[c]].light;
                    const Index each = Index(rest.size()) / count;
                    list.insert(list.end(), rest.begin() + k * each, rest.begin() + (k + 1) * each);
                }
                vector.clear();
                for (int source : stage.source) vector.push_back(source < 0 ? 0.0 : list[source]);
                reflect(stage.panels, vector.data());
                list.clear();
            };
            run(piece.heavy, true);
            for (int i : piece.heavy_left) remainders[f].heavy.push_back(vector[i]);
            for (int i = 0; i < piece.constraints; ++i) list.push_back(factor.heavy_weight_ * vector[i]);
            run(piece.light, false);
            for (int i = 0; i < piece.pivots; ++i) sides.x[k * Index(tree.order.size()) + piece.columns[i]] = vector[i];
            for (int i = 0; i < piece.light_left; ++i) remainders[f].light.push_back(vector[piece.pivots + i]);
        }
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c) remainders[front.child[c]] = {};
    }
};

}  // namespace pilr
