// The bindings for rows that repeat: the bands of Fourier and other modes, and the links of cyclic reduction.
#include "../levels/cyclic.hpp"
#include "../levels/modes.hpp"
#include "../levels/tridiagonal.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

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

template <class T>
void solve_tridiagonals(const Array<double>& below, const Array<double>& diagonal, const Array<double>& above,
                        const Array<T>& shifts, Array<T> x) {
    const Index rows = diagonal.size(), columns = shifts.size();
    require(below.size() == rows - 1 && above.size() == rows - 1 && x.size() == rows * columns, "wrong sizes");
    T* values = x.mutable_data();
    const Unlocked unlocked;
    solve_shifted(below.data(), diagonal.data(), above.data(), rows, shifts.data(), columns, values);
}

}  // namespace

void bind_links(py::module_& m) { m.def("gram_of_links", gram_of_links); }

void bind_modes(py::module_& m) {
    using Rows = std::vector<std::tuple<Array<Complex>, Index, Index, std::optional<Array<Complex>>>>;
    m.attr("lanes") = lanes;
    m.def("solve_tridiagonals", solve_tridiagonals<double>, py::arg(), py::arg(), py::arg(), py::arg().noconvert(),
          py::arg().noconvert());
    m.def("solve_tridiagonals", solve_tridiagonals<Complex>, py::arg(), py::arg(), py::arg(), py::arg(),
          py::arg().noconvert());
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

}  // namespace pilr
