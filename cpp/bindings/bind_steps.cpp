// The bindings of all that steps from level to level.
#include "../levels/level_factors.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

std::shared_ptr<ModelError> model_error_of(const std::vector<std::array<Array<double>, 2>>& tables,
                                           const Array<int>& of_row) {
    auto model_error = std::make_shared<ModelError>();
    for (const auto& [time, space] : tables) {
        require(time.ndim() == 2 && space.ndim() == 2 && time.size() && space.size(), "tables must be matrices");
        model_error->add({time.shape(1),
                          space.shape(1),
                          {time.data(), time.data() + time.size()},
                          {space.data(), space.data() + space.size()}});
    }
    require(of_row.ndim() == 2 && of_row.shape(1) == 3, "three indices for each row");
    const auto* first = reinterpret_cast<const std::array<int, 3>*>(of_row.data());
    model_error->of_row.assign(first, first + of_row.shape(0));
    for (const auto [g, time, place] : model_error->of_row)
        require(g < 0 || (g < Index(tables.size()) && unsigned(time) < tables[g][0].shape(0) &&
                          unsigned(place) < tables[g][1].shape(0)),
                "a source is out of range");
    return model_error;
}

Index vectors_of(const LevelFactors& factors, const Array<double>& x, Index size) {
    require(factors.is_factored, "the levels are not factored");
    require(x.ndim() == 2 && x.shape(1) == size, "vectors must be the rows of a matrix");
    return x.shape(0);
}

Index starts_of(const LevelFactors& factors, const Array<double>& starts) {
    return vectors_of(factors, starts, factors.width());
}

}  // namespace

void bind_levels(py::module_& m) {
    py::class_<Levels, std::shared_ptr<Levels>>(m, "Levels")
        .def(py::init([](const Sparse& sparse, const Array<Index>& level, const Array<Index>& rank,
                         const Array<Index>& gauge, const Array<Index>& home) {
            const Csr d = checked(sparse);
            require(level.size() == d.cols && rank.size() == d.cols && gauge.size() == d.cols && home.size() == d.rows,
                    "one label for each column, and one home for each row");
            const Labels labels{level.data(), rank.data(), gauge.data(), home.data()};
            return released(1, [&](Team&) { return std::make_shared<Levels>(d, labels); });
        }))
        .def_property_readonly("free",
                               [](const Levels& levels) {
                                   Array<Index> columns(Index(levels.free.size()));
                                   std::transform(levels.free.begin(), levels.free.end(), columns.mutable_data(),
                                                  [&](int slot) { return levels.column[slot]; });
                                   return columns;
                               })
        .def_property_readonly(
            "spare", [](const Levels& levels) { return Array<Index>(Index(levels.spare.size()), levels.spare.data()); })
        .def("start_of",
             [](const Levels& levels, const Array<double>& w) {
                 require(w.size() == levels.columns, "wrong size");
                 Array<double> start(Index(levels.free.size()));
                 levels.start_of(w.data(), start.mutable_data());
                 return start;
             })
        .def("factor", [](std::shared_ptr<Levels> levels, const Sparse& sparse, const std::vector<Sparse>& listed,
                          double most, int threads) {
            const Csr d = checked(sparse);
            require(d.rows == levels->rows && d.cols == levels->columns, "wrong shape");
            std::vector<Csr> coarser;
            for (const Sparse& p : listed) coarser.push_back(checked(p));
            return released(threads,
                            [&](Team& team) { return std::make_unique<LevelFactors>(levels, d, coarser, most, team); });
        });
    py::class_<ModelError, std::shared_ptr<ModelError>>(m, "ModelError")
        .def(py::init(&model_error_of))
        .def_readonly("size", &ModelError::size);
    py::class_<LevelFactors>(m, "LevelFactors")
        .def("with_model_error",
             [](const LevelFactors& factors, std::shared_ptr<ModelError> model_error) {
                 require(model_error && Index(model_error->of_row.size()) == factors.levels->rows,
                         "one source for each row");
                 return factors.with_model_error(model_error);
             })
        .def_readonly("is_factored", &LevelFactors::is_factored)
        .def_readonly("iterates", &LevelFactors::iterates)
        .def("sweep",
             [](const LevelFactors& factors, const Array<double>& starts, const std::optional<Array<double>>& sides,
                double share, int threads) {
                 const Index count = starts_of(factors, starts);
                 require(!sides || vectors_of(factors, *sides, factors.levels->rows) == count, "wrong sizes");
                 Array<double> w({count, factors.levels->columns});
                 double* values = w.mutable_data();
                 const double* given = sides ? sides->data() : nullptr;
                 released(threads,
                          [&](Team& team) { factors.sweep(starts.data(), given, count, share, values, team); });
                 return w;
             })
        .def("adjoint",
             [](const LevelFactors& factors, const Array<double>& cotangents, double share, int threads) {
                 const Index count = vectors_of(factors, cotangents, factors.levels->columns);
                 Array<double> starts({count, factors.width()});
                 double* values = starts.mutable_data();
                 released(threads, [&](Team& team) { factors.adjoint(cotangents.data(), count, share, values, team); });
                 return starts;
             })
        .def("stream", [](const LevelFactors& factors, const Array<double>& starts, const Sparse& design,
                          const std::optional<Sparse>& root, int threads) {
            const Index count = starts_of(factors, starts), squared = root ? count : 0;
            const Csr a = checked(design), l = root ? checked(*root) : a;
            require(count && a.cols == factors.levels->columns && l.cols == a.cols, "wrong shapes");
            Array<double> seen({a.rows, count}), gram({squared, squared});
            double *first = seen.mutable_data(), *second = gram.mutable_data();
            released(threads, [&](Team& team) {
                factors.stream(starts.data(), count, a, root ? &l : nullptr, first, second, team);
            });
            return std::pair(seen, gram);
        });
}

}  // namespace pilr
