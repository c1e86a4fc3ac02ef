// The bindings of the factors on a tree of fronts: LU, Cholesky and QR.
#include "../sparse/frontal.hpp"
#include "../sparse/lu.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

using Numbers = std::vector<std::tuple<Array<double>, double, bool>>;

std::vector<Block> blocks_of(const Tree& tree, const Numbers& numbers) {
    require(numbers.size() == tree.patterns.size(), "one array for each block of the tree");
    std::vector<Block> blocks;
    for (const auto& [value, weight, heavy] : numbers) {
        require(value.size() >= tree.patterns[blocks.size()].start.back(),
                "the values do not match the tree's pattern");
        blocks.push_back({value.data(), weight, heavy});
    }
    return blocks;
}

Index vectors_in(const Frontal& factor, const Array<double>& x) {
    require(!factor.singular, "the factor is singular");
    require(x.ndim() == 2 && x.shape(1) == Index(factor.tree->order.size()), "vectors must be the rows of a matrix");
    return x.shape(0);
}

using Given = std::pair<std::vector<std::optional<Array<double>>>, Array<double>>;  // the sides, and x

Sides sides_of(const Tree& tree, Given given) {
    auto& [blocks, x] = given;
    require(x.ndim() == 2 && x.shape(1) == Index(tree.order.size()) && blocks.size() == tree.patterns.size(),
            "wrong shapes");
    Sides sides{{}, x.mutable_data(), x.shape(0)};
    for (const auto& side : blocks) {
        const Index rows = Index(tree.patterns[sides.blocks.size()].start.size()) - 1;
        require(!side || side->size() == sides.count * rows, "a right-hand side has the wrong size");
        sides.blocks.push_back(side ? side->data() : nullptr);
    }
    return sides;
}

// That of one pattern, which serves every matrix that has it.
struct SquareTree {
    std::shared_ptr<const Tree> tree;
};

struct Places {
    const int* data = nullptr;
    int axes = 0;
};

Places places_of(const std::optional<Array<int>>& places, Index columns) {
    if (!places) return {};
    require(places->ndim() == 2 && places->shape(0) == columns && places->shape(1) <= max_axes, "bad places");
    require(
        std::all_of(places->data(), places->data() + places->size(), [](int x) { return x >= 0 && x < INT_MAX / 2; }),
        "places must lie from 0 to 2^30");
    return {places->data(), int(places->shape(1))};
}

}  // namespace

void bind_lu(py::module_& m) {
    auto square = [](const Sparse& sparse) {
        const Csr a = checked(sparse);
        require(a.rows == a.cols && a.start[a.rows] < INT_MAX, "the matrix must be square, with under 2^31 entries");
        return a;
    };
    py::class_<SquareTree>(m, "SquareTree")
        .def(py::init([=](const Sparse& sparse, const std::optional<Array<int>>& places, int threads) {
            const Csr a = square(sparse);
            const Places at = places_of(places, a.cols);
            return SquareTree{
                released(threads, [&](Team& team) { return FrontalLU::tree_of(a, at.data, at.axes, team); })};
        }))
        .def_property_readonly("entries", [](const SquareTree& one) { return 2 * one.tree->entries; })
        .def("factor", [](const SquareTree& one, const Array<double>& values, int threads) {
            require(2 * values.size() == one.tree->patterns[0].start.back(), "the values do not match the pattern");
            return released(threads,
                            [&](Team& team) { return std::make_unique<FrontalLU>(one.tree, values.data(), team); });
        });
    py::class_<FrontalLU>(m, "FrontalLU")
        .def_readonly("singular", &FrontalLU::singular)
        .def(
            "solve",
            [](const FrontalLU& factor, Array<double> x, bool transposed, int threads) {
                const Index size = Index(factor.tree->order.size());
                require(!factor.singular && x.size() && x.ndim() && x.shape(0) == size,
                        "wrong size, or a singular factor");
                double* values = x.mutable_data();
                released(threads, [&](Team& team) { factor.solve(values, x.size() / size, transposed, team); });
            },
            py::arg().noconvert(), py::arg(), py::arg());
}

void bind_frontal(py::module_& m) {
    py::class_<Tree, std::shared_ptr<Tree>>(m, "Tree")
        .def(py::init([](const std::vector<Sparse>& matrices, const std::optional<Array<int>>& places, int threads) {
            std::vector<Csr> blocks;
            for (const Sparse& a : matrices)
                blocks.push_back(checked(a)), require(blocks.back().cols == blocks[0].cols, "widths differ");
            require(!blocks.empty(), "no blocks");
            const Places at = places_of(places, blocks[0].cols);
            return released(threads,
                            [&](Team& team) { return std::make_shared<Tree>(blocks, at.data, at.axes, team); });
        }))
        .def_readonly("entries", &Tree::entries)
        .def_readonly("flops", &Tree::flops)
        .def("cholesky",
             [](std::shared_ptr<Tree> tree, const Numbers& numbers, int threads) {
                 const auto blocks = blocks_of(*tree, numbers);
                 return released(threads, [&](Team& team) { return std::make_unique<Frontal>(tree, blocks, team); });
             })
        .def(
            "qr",
            [](std::shared_ptr<Tree> tree, const Numbers& numbers, std::array<double, 3> rule,
               const std::optional<Given>& once, int threads) {
                const auto blocks = blocks_of(*tree, numbers);
                const Sides sides = once ? sides_of(*tree, *once) : Sides{};
                return released(threads, [&](Team& team) {
                    return std::make_unique<Frontal>(tree, blocks, Pivoting{rule[0], rule[1], rule[2]},
                                                     once ? &sides : nullptr, team);
                });
            },
            py::arg(), py::arg(), py::arg().noconvert(), py::arg());

    auto in_place = [](auto member) {
        return [member](const Frontal& factor, Array<double> x, int threads) {
            const Index count = vectors_in(factor, x);
            double* values = x.mutable_data();
            released(threads, [&](Team& team) { (factor.*member)(values, count, team); });
        };
    };
    auto of_rows = [](auto member, int dimensions) {
        return [member, dimensions](const Frontal& factor, const Sparse& sparse, int threads) {
            const Csr rows = checked(sparse);
            require(!factor.singular && rows.cols == Index(factor.tree->order.size()),
                    "wrong width, or a singular factor");
            Array<double> out(std::vector<Index>(dimensions, rows.rows));
            double* values = out.mutable_data();
            released(threads, [&](Team& team) { (factor.*member)(rows, values, team); });
            return out;
        };
    };
    py::class_<Frontal>(m, "Frontal")
        .def_readonly("singular", &Frontal::singular)
        .def_readonly("has_q", &Frontal::has_q)
        .def_property_readonly("logdet", &Frontal::logdet)
        .def_property_readonly("rank", &Frontal::rank)
        .def_property_readonly("dropped", &Frontal::dropped)
        .def("forward", in_place(&Frontal::forward), py::arg().noconvert(), py::arg())
        .def("backward", in_place(&Frontal::backward), py::arg().noconvert(), py::arg())
        .def("variances", of_rows(&Frontal::variances, 1))
        .def("gram", of_rows(&Frontal::gram, 2))
        .def(
            "project",
            [](const Frontal& factor, const Given& given, int threads) {
                require(factor.has_q, "this factor has no Q");
                const Sides sides = sides_of(*factor.tree, given);
                released(threads, [&](Team& team) { factor.project(sides, team); });
            },
            py::arg().noconvert(), py::arg());
}

}  // namespace pilr
