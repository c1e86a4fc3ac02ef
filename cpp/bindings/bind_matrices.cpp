// The bindings of what works on one matrix: its rank, its triangle, its products and its echelon form.
#include "../dense/householder.hpp"
#include "../dense/rank.hpp"
#include "../sparse/echelon.hpp"
#include "../sparse/products.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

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

}  // namespace

void bind_dense(py::module_& m) {
    m.def("estimate_ranks", estimate_ranks);
    m.def("triangle", triangle);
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

}  // namespace pilr
