// The module, and the bindings of its ranks and factors.
#include <string>

#include "bindings.hpp"
#include "blas.hpp"
#include "cyclic.hpp"
#include "echelon.hpp"
#include "frontal.hpp"
#include "lu.hpp"
#include "modes.hpp"
#include "products.hpp"
#include "rank.hpp"

using namespace pilr;

namespace {

void load_blas() {
    for (int k = 0; k < blas::routines; ++k) {
        auto module = py::module_::import(k < blas::dpotrf ? "scipy.linalg.cython_blas" : "scipy.linalg.cython_lapack");
        py::capsule capsule = module.attr("__pyx_capi__")[blas::names[k]];
        const std::string signature = capsule.name();
        if (signature.find(" int *") == std::string::npos && signature.find("(int *") == std::string::npos)
            throw py::import_error("pilr needs SciPy's BLAS with 32-bit integers, as in its wheels; found " +
                                   signature);
        blas::table[k] = capsule.get_pointer();
    }
}

View view_of(const py::array_t<double, 0>& a) {
    require(a.ndim() == 2 && a.size() > 0 && a.shape(0) < INT_MAX && a.shape(1) < INT_MAX, "not a non-empty matrix");
    require(a.flags() & (py::array::c_style | py::array::f_style), "the matrix is not contiguous");
    if (a.flags() & py::array::c_style) return {a.data(), a.shape(0), a.shape(1), a.shape(1), 1};
    return {a.data(), a.shape(0), a.shape(1), 1, a.shape(0)};
}

// One matrix takes every thread; in a batch each matrix takes one.
py::tuple estimate_ranks(const std::vector<py::array_t<double, 0>>& matrices,
                         const std::vector<std::array<double, 3>>& rules, std::uint64_t seed, bool with_kernel,
                         int threads) {
    require(rules.size() == matrices.size() && (!with_kernel || matrices.size() == 1), "one tolerance for each matrix");
    std::vector<View> views;
    for (const auto& a : matrices) views.push_back(view_of(a));
    Array<double> out({Index(views.size()), Index(sizeof(Estimate) / 8)});
    auto* results = reinterpret_cast<Estimate*>(out.mutable_data());
    std::vector<double> kernel;
    released(threads, [&](Team& team) {
        auto one = [&](Index k, Team& helpers) {
            Random random(seed);
            results[k] = estimate_rank(views[k], {rules[k][0], rules[k][1], rules[k][2]}, random, helpers,
                                       with_kernel ? &kernel : nullptr);
        };
        if (views.size() == 1) return one(0, team);
        team.run(Index(views.size()), [&](Index k, int) {
            Team alone(1, [&] { team.poll(); });
            one(k, alone);
        });
    });
    return py::make_tuple(out, Array<double>(Index(kernel.size()), kernel.data()));
}

Array<double> triangle(const py::array_t<double, 0>& matrix, int threads) {
    const View a = view_of(matrix);
    Array<double> r({std::min(a.rows, a.cols), a.cols});
    double* values = r.mutable_data();
    released(threads, [&](Team& team) { triangle_of(a, values, team); });
    return r;
}

void bind_sparse(py::module_& m) {
    m.def("norm_bound", [](const Sparse& sparse) { return norm_bound(checked(sparse)); });
    m.def("times", [](const Array<double>& x, const Sparse& sparse) {
        const Csr a = checked(sparse);
        require(x.ndim() == 2 && x.shape(1) == a.rows, "wrong shape");
        const Index count = x.shape(0);
        Array<double> out({count, a.cols});
        const double* in = x.data();
        double* sums = out.mutable_data();
        released(1, [&](Team& team) {
            team.run(count, [&](Index k, int) { times(in + k * a.rows, a, sums + k * a.cols); });
        });
        return out;
    });
    m.def("product", [](const Sparse& sparse, const Array<double>& x) {
        const Csr a = checked(sparse);
        require(x.ndim() == 2 && x.shape(0) == a.cols, "wrong shape");
        const Index count = x.shape(1);
        Array<double> out({a.rows, count});
        double* sums = out.mutable_data();
        released(1, [&](Team&) { product(a, x.data(), count, sums); });
        return out;
    });
    m.def("magnitudes", [](const Sparse& sparse, const Array<double>& x) {
        const Csr a = checked(sparse);
        require(x.size() == a.cols, "wrong size");
        Array<double> out(a.rows);
        double* sums = out.mutable_data();
        released(1, [&](Team&) { magnitudes(a, x.data(), sums); });
        return out;
    });
}

void bind_echelon(py::module_& m) {
    auto found_by = [](const Sparse& sparse, auto search) {
        const Csr a = checked(sparse);
        std::vector<int> rows(a.rows), columns(a.rows);
        const Index count = released(1, [&](Team&) { return search(a, rows.data(), columns.data()); });
        Array<int> pivots({Index(2), count});
        std::copy_n(columns.data(), count, std::copy_n(rows.data(), count, pivots.mutable_data()));
        return pivots;
    };
    m.def("peel", [=](const Sparse& sparse, double least) {
        return found_by(sparse, [&](const Csr& a, auto... out) { return peel(a, least, out...); });
    });
    m.def("staircase", [=](const Sparse& sparse, double least, bool from_start) {
        return found_by(sparse, [&](const Csr& a, auto... out) { return staircase(a, least, from_start, out...); });
    });
    auto in_place = [](auto work) {
        return [work](const Sparse& sparse, const Array<int>& pivots, Array<double> x) {
            const Csr a = checked(sparse);
            const Echelon triangle{a, pivots.data(), pivots.data() + pivots.size() / 2, pivots.size() / 2};
            require(x.size() == a.cols, "wrong size");
            for (Index k = 0; k < triangle.count; ++k)
                require(unsigned(triangle.rows[k]) < a.rows && unsigned(triangle.columns[k]) < a.cols, "bad pivot");
            double* values = x.mutable_data();
            released(1, [&](Team&) { work(triangle, values); });
        };
    };
    m.def("solve_echelon", in_place([](const Echelon& t, double* x) { t.solve_normal(x); }), py::arg(), py::arg(),
          py::arg().noconvert());
    m.def("complete_null_vector", in_place([](const Echelon& t, double* x) { t.complete(nullptr, x); }), py::arg(),
          py::arg(), py::arg().noconvert());
}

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

// `admit` is told how many entries the factors will have, and may refuse by raising.
void bind_lu(py::module_& m) {
    py::class_<FrontalLU>(m, "FrontalLU")
        .def(py::init([](const Sparse& sparse, const std::optional<Array<int>>& places, py::function admit,
                         int threads) {
            const Csr a = checked(sparse);
            require(a.rows == a.cols && a.start[a.rows] < INT_MAX,
                    "the matrix must be square, with under 2^31 entries");
            const Places at = places_of(places, a.cols);
            auto tree = released(threads, [&](Team& team) { return FrontalLU::tree_of(a, at.data, at.axes, team); });
            admit(2 * tree->entries);
            return released(threads, [&](Team& team) { return std::make_unique<FrontalLU>(tree, a, team); });
        }))
        .def_readonly("singular", &FrontalLU::singular)
        .def(
            "solve",
            [](const FrontalLU& factor, Array<double> x, int threads) {
                require(!factor.singular && x.size() == Index(factor.tree->order.size()),
                        "wrong size, or a singular factor");
                double* values = x.mutable_data();
                released(threads, [&](Team& team) { factor.solve(values, team); });
            },
            py::arg().noconvert(), py::arg());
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

Bands bands_of(Array<double>& r, Index modes) {
    require(r.ndim() == 4 && r.size() > 0 && r.shape(2) <= widest_band && r.shape(3) == 2 * lanes,
            "bands have the shape (groups, positions, width, 2 * lanes)");
    const Bands bands{reinterpret_cast<Pack*>(r.mutable_data()), modes, r.shape(1), r.shape(2)};
    require(bands.groups() == r.shape(0), "wrong number of modes");
    return bands;
}

using Eliminations = std::vector<std::tuple<std::array<Index, 5>, Array<double>, Array<double>>>;

Array<double> gram_of_links(const Eliminations& listed, Array<double> rows, Array<Index> nodes, int threads) {
    require(rows.ndim() == 3 && rows.shape(1) == 2 && nodes.size() == 2 * rows.shape(0), "wrong shapes");
    const Index n = rows.shape(0), size = rows.shape(2);
    std::vector<Elimination> steps;
    for (const auto& [at, root, gain] : listed) {
        require(at[1] > 0 && root.size() == size * size && gain.size() == 2 * size * size, "bad step");
        steps.push_back({at[0], at[1], at[2], at[3], at[4], root.data(), gain.data()});
    }
    Array<double> out({n, n});
    double *values = rows.mutable_data(), *sums = out.mutable_data();
    Index* ends = nodes.mutable_data();
    released(threads, [&](Team& team) { cyclic_gram(steps, size, n, values, ends, sums, team); });
    return out;
}

void bind_modes(py::module_& m) {
    using Rows = std::vector<std::tuple<Array<Complex>, Index, Index, std::optional<Array<Complex>>>>;
    m.attr("lanes") = lanes;
    m.def(
        "factor_modes",
        [](Array<double> r, const Array<Complex>& diagonal, const Rows& listed, bool with_mean, int threads) {
            require(diagonal.ndim() == 2 && diagonal.size() > 0, "the diagonal has the shape (fields, modes)");
            const Bands bands = bands_of(r, diagonal.shape(1));
            const Index fields = diagonal.shape(0);
            require(bands.positions % fields == 0, "the positions are not whole levels");
            std::vector<Repeated> rows;
            for (const auto& [symbol, start, count, side] : listed) {
                const Index span = symbol.size() / bands.modes;
                require(span <= bands.width && (!side || side->size() == bands.modes * count), "wrong sizes");
                rows.push_back({symbol.data(), span, start, count, side ? side->data() : nullptr});
            }
            Array<Complex> mean({with_mean ? bands.positions : 0, bands.modes});
            Complex* values = with_mean ? mean.mutable_data() : nullptr;
            released(threads, [&](Team& team) { factor_modes(bands, diagonal.data(), fields, rows, values, team); });
            return mean;
        },
        py::arg().noconvert(), py::arg(), py::arg(), py::arg(), py::arg());
    m.def(
        "solve_modes",
        [](Array<double> r, Array<Complex> x, int threads) {
            require(x.ndim() == 2, "x has the shape (positions, modes)");
            const Bands bands = bands_of(r, x.shape(1));
            require(x.shape(0) == bands.positions, "wrong size");
            Complex* values = x.mutable_data();
            released(threads, [&](Team& team) { solve_modes(bands, values, team); });
        },
        py::arg(), py::arg().noconvert(), py::arg());
    m.def("gram_of_modes", [](Array<double> r, const Array<Complex>& h, const Array<Index>& first, int threads) {
        const Index n = first.size(), *at = first.data();
        require(h.ndim() == 3 && h.size() > 0 && h.shape(0) == n && h.shape(1) <= widest_band, "wrong shape");
        const Bands bands = bands_of(r, h.shape(2));
        const Index span = h.shape(1);
        require(std::is_sorted(at, at + n, std::greater<>()) && at[0] < bands.positions && at[n - 1] >= 0,
                "positions must descend");
        Array<double> out({n, n});
        double* values = out.mutable_data();
        released(threads, [&](Team& team) { gram_of_modes(bands, h.data(), at, n, span, values, team); });
        return out;
    });
}

}  // namespace

// Left until a team needs it, because the search for libraries would slow the import.
void pilr::find_blas_limiters() {
    if (blas_limiters) return;
    std::vector<SetThreads> found;
    for (auto address : py::module_::import("pilr._threads").attr("blas_limiters")())
        found.push_back(reinterpret_cast<SetThreads>(address.cast<std::uintptr_t>()));
    if (!blas_limiters) blas_limiters = found;  // Python may have let another thread get here first
}

PYBIND11_MODULE(_native, m) {
    load_blas();
    m.def("estimate_ranks", estimate_ranks);
    m.def("gram_of_links", gram_of_links);
    m.def("triangle", triangle);
    bind_sparse(m);
    bind_echelon(m);
    bind_frontal(m);
    bind_lu(m);
    bind_modes(m);
    bind_stencils(m);
    bind_stepper(m);
    bind_levels(m);
}
