// The bindings. Every array is checked here, so that no kernel reads outside one.
#include <pybind11/complex.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <optional>
#include <string>

#include "blas.hpp"
#include "echelon.hpp"
#include "frontal.hpp"
#include "levels.hpp"
#include "lu.hpp"
#include "modes.hpp"
#include "products.hpp"
#include "rank.hpp"
#include "stepper.hpp"

namespace py = pybind11;
using namespace pilr;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Sparse = std::tuple<Array<Index>, Array<int>, Array<double>, Index>;  // indptr, indices, data, columns

void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

Csr checked(const Sparse& sparse) {
    const auto& [start, column, value, cols] = sparse;
    const Csr a{start.size() - 1, cols, start.data(), column.data(), value.data()};
    require(a.rows >= 0 && a.rows < INT_MAX && cols > 0 && cols < INT_MAX,
            "a sparse matrix must have 1 to 2^31 columns");
    require(a.start[0] == 0 && std::is_sorted(a.start, a.start + a.rows + 1) && a.start[a.rows] <= column.size() &&
                a.start[a.rows] <= value.size(),
            "malformed sparse matrix: indptr does not ascend from 0 to the number of entries");
    unsigned highest = 0;
    for (Index e = 0; e < a.start[a.rows]; ++e) highest = std::max(highest, unsigned(a.column[e]));
    require(highest < cols, "malformed sparse matrix: a column index is out of range");
    return a;
}

// Runs work(team) without the GIL, and lets Ctrl-C stop it.
template <class Work>
auto released(int threads, Work work) {
    Team team(std::max(threads, 1), [] {
        py::gil_scoped_acquire gil;
        if (PyErr_CheckSignals()) throw py::error_already_set();
    });
    py::gil_scoped_release unlocked;
    return work(team);
}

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
    m.def("peel", [](const Sparse& sparse, double least) {
        const Csr a = checked(sparse);
        Array<int> pivots({Index(2), a.rows});
        int* out = pivots.mutable_data();
        const Index count = released(1, [&](Team&) { return peel(a, least, out, out + a.rows); });
        return py::make_tuple(count, pivots);
    });
    m.def(
        "solve_peeled",
        [](const Sparse& sparse, const Array<int>& pivots, Array<double> x) {
            const Csr a = checked(sparse);
            require(pivots.size() == 2 * a.rows && x.size() == a.cols, "wrong sizes");
            const int *rows = pivots.data(), *columns = rows + a.rows;
            for (Index k = 0; k < a.rows; ++k)
                require(unsigned(rows[k]) < a.rows && unsigned(columns[k]) < a.cols, "bad pivot");
            double* values = x.mutable_data();
            released(1, [&](Team&) { solve_peeled(a, rows, columns, values); });
        },
        py::arg(), py::arg(), py::arg().noconvert());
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
    require(std::all_of(places->data(), places->data() + places->size(), [](int x) { return x >= 0 && x < INT_MAX; }),
            "places must not be negative");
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

template <class T>
std::vector<T> copied(const py::handle& owner, const char* name) {
    using Item = std::conditional_t<std::is_same_v<T, double>, double, Index>;
    const auto array = owner.attr(name).cast<py::array_t<Item, py::array::c_style | py::array::forcecast>>();
    require(array.nbytes() % sizeof(T) == 0, "an array has the wrong shape");
    const T* first = reinterpret_cast<const T*>(array.data());
    return {first, first + array.nbytes() / sizeof(T)};
}

Tape tape_of(const py::handle& tape) {
    return {copied<std::array<Index, 3>>(tape, "operations"), copied<double>(tape, "constants"),
            copied<Index>(tape, "outputs")};
}

// From a `SteppedTerm` of variety/stepper.py.
Term term_of(const py::handle& term) {
    const py::object stencil = term.attr("stencil"), known = term.attr("known");
    return {copied<Index>(stencil, "line_anchor"),
            copied<Index>(stencil, "line_class"),
            copied<Index>(stencil, "segment_start"),
            copied<Index>(stencil, "term_start"),
            copied<Index>(stencil, "term_jet"),
            copied<Index>(stencil, "term_offset"),
            copied<double>(stencil, "term_weight"),
            copied<double>(known, "data"),
            copied<std::array<Index, 3>>(known, "layout"),
            tape_of(term.attr("gradient")),
            tape_of(term.attr("sensitivities")),
            copied<std::array<Index, 2>>(term, "unknown"),
            term.attr("is_inertial").cast<std::vector<bool>>()};
}

void bind_levels(py::module_& m) {
    py::class_<Levels>(m, "Levels")
        .def(py::init([](const Sparse& sparse, const Array<Index>& level, const Array<Index>& rank) {
            const Csr d = checked(sparse);
            require(level.size() == d.cols && rank.size() == d.cols, "one level and one rank for each column");
            return released(1, [&](Team&) { return std::make_unique<Levels>(d, level.data(), rank.data()); });
        }))
        .def_readonly("head", &Levels::head)
        .def_property_readonly("row_level",
                               [](const Levels& levels) { return Array<Index>(levels.rows, levels.row_level.data()); })
        .def("factor",
             [](Levels& levels, const Sparse& sparse, double most) {
                 const Csr d = checked(sparse);
                 require(d.rows == levels.rows && d.cols == levels.columns, "wrong shape");
                 return released(1, [&](Team& team) { return levels.factor(d, most, team); });
             })
        .def(
            "sweep",
            [](const Levels& levels, Array<double> x, const std::optional<Array<double>>& sides, int threads) {
                require(levels.is_factored(), "the levels are not factored");
                require(x.ndim() == 2 && x.shape(0) == levels.columns &&
                            (!sides || sides->size() == levels.rows * x.shape(1)),
                        "wrong sizes");
                double* values = x.mutable_data();
                const double* given = sides ? sides->data() : nullptr;
                const Index count = x.shape(1);
                released(threads, [&](Team& team) { levels.sweep(values, given, count, team); });
            },
            py::arg().noconvert(), py::arg(), py::arg())
        .def(
            "sweep_back",
            [](const Levels& levels, Array<double> x) {
                require(levels.is_factored(), "the levels are not factored");
                require(x.ndim() == 2 && x.shape(0) == levels.columns && x.shape(1), "wrong sizes");
                double* values = x.mutable_data();
                const Index count = x.shape(1);
                released(1, [&](Team&) { levels.sweep_back(values, count); });
            },
            py::arg().noconvert());
    m.def("product", [](const Sparse& sparse, const Array<double>& x) {
        const Csr a = checked(sparse);
        require(x.ndim() == 2 && x.shape(0) == a.cols, "wrong shape");
        const Index count = x.shape(1);
        Array<double> out({a.rows, count});
        double* sums = out.mutable_data();
        released(1, [&](Team&) { product(a, x.data(), count, sums); });
        return out;
    });
}

void bind_stepper(py::module_& m) {
    py::class_<Stepper>(m, "Stepper")
        .def(py::init([](const py::list& listed, const Array<Index>& table, Index parameters, bool is_linear) {
            std::vector<Term> terms;
            for (const py::handle& term : listed) terms.push_back(term_of(term));
            require(table.ndim() == 2 && table.shape(1) * sizeof(Index) == sizeof(Column), "wrong shape of columns");
            const auto* first = reinterpret_cast<const Column*>(table.data());
            std::vector<Column> columns(first, first + table.shape(0));
            py::gil_scoped_release unlocked;
            return std::make_unique<Stepper>(std::move(terms), std::move(columns), parameters, is_linear);
        }))
        .def_property_readonly("is_square", [](const Stepper& stepper) { return !stepper.stages.empty(); })
        .def_readonly("band_entries", &Stepper::band_entries)
        .def(
            "run",
            [](const Stepper& stepper, const Array<double>& parameters, Index levels, bool may_jump, Array<double> w,
               Array<double> tangents) {
                const Index size = Index(stepper.columns.size());
                require(parameters.size() == stepper.parameters && w.size() == size && tangents.ndim() == 2 &&
                            tangents.shape(0) == size && tangents.shape(1) <= stepper.parameters,
                        "wrong sizes");
                const Request request{
                    parameters.data(),      stepper.parameters - tangents.shape(1), levels, may_jump, w.mutable_data(),
                    tangents.mutable_data()};
                const Reached reached = released(1, [&](Team& team) { return stepper.run(request, team); });
                return std::pair(reached.levels, reached.jump);
            },
            py::arg(), py::arg(), py::arg(), py::arg().noconvert(), py::arg().noconvert());
}

}  // namespace

PYBIND11_MODULE(_native, m) {
    load_blas();
    m.def("estimate_ranks", estimate_ranks);
    m.def("triangle", triangle);
    bind_sparse(m);
    bind_frontal(m);
    bind_lu(m);
    bind_modes(m);
    bind_stepper(m);
    bind_levels(m);
}
