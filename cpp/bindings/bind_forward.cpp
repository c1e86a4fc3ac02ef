// The bindings of the forward model.
#include "../forward/sweeps.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

using forward::Plan;
using Levels = std::pair<Index, Index>;

// From a `Term` of forward/terms.py, which must outlive it.
forward::Term term_of(const py::tuple& t) {
    const Packed known = packed_of(t[1]);
    const Index jets = t[2].cast<Index>(), inputs = jets + known.layout.size;
    forward::Term term{stencil_of(t[0]),
                       known,
                       jets,
                       {tape_of(t[3], inputs), tape_of(t[4], inputs), tape_of(t[5], inputs)},
                       {},
                       span_of<Index>(t, 7),
                       t[8].cast<bool>(),
                       t[9].cast<std::vector<bool>>(),
                       {}};
    for (const py::handle& item : t[6]) {
        const auto input = py::reinterpret_borrow<py::tuple>(item);
        term.unknown.push_back(
            {input[0].cast<Index>(), input[1].cast<Index>(), span_of<Index>(input, 2), input[3].cast<Index>()});
    }
    const std::array<Index, 3> outputs{1, jets, Index(term.unknown.size())};
    if (const py::handle law = t[10]; !law.is_none())
        term.law = [=](forward::Output output, Span<double> theta, const double* given, Index rows, double* out) {
            or_wait_for_exit([&] {
                const py::gil_scoped_acquire locked;
                const auto found =
                    law(int(output), Array<double>(theta.size, theta.data), Array<double>({inputs, rows}, given))
                        .cast<Array<double>>();
                require(found.size() == outputs[output] * rows, "a law gave the wrong number of values");
                std::copy_n(found.data(), found.size(), out);
            });
        };
    return term;
}

// A plan reads its arrays where they are, so it keeps them alive.
struct Model {
    py::tuple terms;
    Array<Index> rank;
    py::function coarsen;
    std::unique_ptr<const Plan> plan;
    std::vector<Sparse> interpolations;
    std::optional<std::vector<Csr>> coarser;

    // From any thread. The GIL guards what it keeps.
    const std::vector<Csr>& coarsened() {
        or_wait_for_exit([&] {
            const py::gil_scoped_acquire locked;
            auto found = coarser ? std::vector<Sparse>() : coarsen().cast<std::vector<Sparse>>();
            if (coarser) return;
            std::vector<Csr> matrices;
            for (const Sparse& p : interpolations = std::move(found)) matrices.push_back(checked(p));
            coarser = std::move(matrices);
        });
        return *coarser;
    }

    Index values() const { return plan->geometry.fields * plan->geometry.nodes(); }

    forward::Request request(const Array<double>& theta, const Array<double>& sizes, double tolerance, Levels levels,
                             Index sides, Index runs = 1) const {
        require(!plan->stages.empty(), "the rows do not step");
        require(theta.size() == runs * plan->unknowns && sizes.size() == plan->geometry.fields && sides <= plan->sides,
                "wrong sizes");
        return {theta.data(), sizes.data(), tolerance, levels.first, levels.second, sides};
    }
};

struct Readings {
    std::shared_ptr<const Model> model;
    forward::Readings sorted;
};

struct Step {
    std::shared_ptr<const Model> model;
    Array<double> w;
    std::unique_ptr<forward::Step> step;
};

template <auto sweep, bool are_squared = false>
bool derivatives(const Readings& readings, const Array<double>& theta, const Array<double>& sizes, double tolerance,
                 Levels levels, const Array<double>& w, Array<double> by_theta, Array<double> by_side,
                 Array<double> by_reading, Array<double> history, int threads) {
    const Model& model = *readings.model;
    require(by_theta.ndim() == 2 && by_side.ndim() == 2 && by_reading.ndim() == 2, "columns must be matrices");
    const Index count = by_theta.shape(1);
    const Index sums = are_squared && count >= forward::least_panel ? count / forward::width<forward::Panel> : count;
    require(w.size() == model.values() && by_theta.shape(0) == model.plan->unknowns && by_side.shape(1) == count &&
                by_reading.shape(are_squared) == readings.sorted.rows && by_reading.shape(!are_squared) == sums &&
                (!history.size() || history.size() == model.plan->geometry.fields * model.plan->depth * count) &&
                (count < forward::least_panel || count % forward::width<forward::Panel> == 0),
            "wrong sizes");
    const forward::Request request = model.request(theta, sizes, tolerance, levels, by_side.shape(0));
    const forward::Columns columns{count,
                                   by_theta.mutable_data(),
                                   by_side.mutable_data(),
                                   by_reading.mutable_data(),
                                   history.size() ? history.mutable_data() : nullptr,
                                   are_squared};
    return released(threads,
                    [&](Team& team) { return sweep(*model.plan, request, w.data(), readings.sorted, columns, team); });
}

// Each run has a row of theta, of the sides, of `near` and of w. False if one of them blows up.
bool solve_runs(const Model& model, const Array<double>& theta, const Array<double>& sizes, double tolerance,
                Index levels, const Array<double>& sides, const Array<double>& guess,
                const std::optional<Array<double>>& near, Array<double> w, int threads) {
    require(theta.ndim() == 2 && sides.ndim() == 2, "each run has a row");
    const Index runs = theta.shape(0), unknowns = theta.shape(1), count = sides.shape(1), values = model.values();
    const forward::Request first = model.request(theta, sizes, tolerance, {0, levels}, count, runs);
    require(sides.shape(0) == runs && guess.size() == sizes.size() * model.plan->geometry.first_node[1] &&
                w.size() == runs * values && (!near || near->size() == w.size()),
            "wrong sizes");
    double* out = w.mutable_data();
    std::atomic<bool> is_solved = true;
    released(threads, [&](Team& team) {
        team.run(runs, [&](Index k, int) {
            forward::Request request = first;
            request.theta += k * unknowns;
            const forward::Start start{guess.data(), near ? near->data() + k * values : nullptr, false};
            if (is_solved &&
                forward::solve(*model.plan, request, sides.data() + k * count, start, out + k * values, team).levels <
                    levels)
                is_solved = false;
        });
    });
    return is_solved;
}

// The same columns of changes to each run. The changes of each one's rows follow those of the last.
bool tangent_of_runs(const Model& model, const std::vector<const Readings*>& readings, const Array<double>& theta,
                     const Array<double>& sizes, double tolerance, Index levels, const Array<double>& w,
                     Array<double> by_theta, Array<double> by_side, Array<double> by_reading, int threads) {
    require(by_theta.ndim() == 2 && by_side.ndim() == 2 && by_reading.ndim() == 2, "columns must be matrices");
    const Index runs = Index(readings.size()), count = by_theta.shape(1), values = model.values();
    std::vector<Index> firsts{0};
    for (const Readings* one : readings) {
        require(one && one->model.get() == &model, "the rows are another plan's");
        firsts.push_back(firsts.back() + one->sorted.rows);
    }
    require(w.size() == runs * values && by_theta.shape(0) == model.plan->unknowns && by_side.shape(1) == count &&
                by_reading.shape(0) == firsts.back() && by_reading.shape(1) == count &&
                (count < forward::least_panel || count % forward::width<forward::Panel> == 0),
            "wrong sizes");
    const forward::Request first = model.request(theta, sizes, tolerance, {0, levels}, by_side.shape(0), runs);
    const forward::Columns all{count, by_theta.mutable_data(), by_side.mutable_data(), by_reading.mutable_data(),
                               nullptr};
    std::atomic<bool> is_solved = true;
    released(threads, [&](Team& team) {
        team.run(runs, [&](Index k, int) {
            forward::Request request = first;
            forward::Columns columns = all;
            request.theta += k * model.plan->unknowns, columns.readings += firsts[k] * count;
            if (!forward::tangent(*model.plan, request, w.data() + k * values, readings[k]->sorted, columns, team))
                is_solved = false;
        });
    });
    return is_solved;
}

}  // namespace

void bind_forward(py::module_& m) {
    m.attr("PANEL") = forward::width<forward::Panel>;
    m.attr("LEAST_PANEL") = forward::least_panel;
    py::class_<Model, std::shared_ptr<Model>>(m, "Plan")
        .def(py::init([](const py::tuple& listed, Index fields, std::vector<Index> first_node, const Array<Index>& rank,
                         std::vector<int> torus, const py::function& coarsen,
                         const std::vector<std::tuple<Index, std::vector<int>, bool>>& floating,
                         const std::tuple<Index, std::vector<int>, double>& saddle, bool is_elliptic, Index unknowns,
                         bool is_linear) {
            std::vector<forward::Floating> gauges;
            for (const auto& [field, own, leaks] : floating) gauges.push_back({field, own, leaks});
            auto model = std::make_shared<Model>(Model{listed, rank, coarsen, nullptr, {}, {}});
            std::vector<forward::Term> terms;
            for (const py::handle& term : listed) terms.push_back(term_of(py::reinterpret_borrow<py::object>(term)));
            forward::Geometry geometry{fields,
                                       std::move(first_node),
                                       {rank.data(), rank.size()},
                                       std::move(torus),
                                       [own = model.get()]() -> const auto& { return own->coarsened(); },
                                       std::move(gauges),
                                       {std::get<0>(saddle), std::get<1>(saddle), std::get<2>(saddle)},
                                       is_elliptic};
            const Unlocked unlocked;
            model->plan = std::make_unique<Plan>(std::move(terms), std::move(geometry), unknowns, is_linear);
            return model;
        }))
        .def_property_readonly("steps", [](const Model& model) { return !model.plan->stages.empty(); })
        .def_property_readonly("sides", [](const Model& model) { return model.plan->sides; })
        .def_property_readonly("depth", [](const Model& model) { return model.plan->depth; })
        .def("step",
             [](std::shared_ptr<Model> model, const Array<double>& theta, const Array<double>& sizes, double tolerance,
                Index level, const Array<double>& w) {
                 const forward::Request request = model->request(theta, sizes, tolerance, {0, level}, 0);
                 require(w.size() == model->values(), "wrong sizes");
                 return Step{model, w, released(1, [&](Team&) {
                                 return forward::Step::at(*model->plan, request, w.data(), level);
                             })};
             })
        .def("solve_runs", &solve_runs, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg().noconvert(), py::arg())
        .def("tangent_of_runs", &tangent_of_runs, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg(), py::arg(), py::arg().noconvert(), py::arg())
        .def("sorted",
             [](std::shared_ptr<Model> model, const Sparse& sparse) {
                 const Csr rows = checked(sparse);
                 return Readings{model, released(1, [&](Team&) { return model->plan->sorted(rows); })};
             })
        .def(
            "solve",
            [](const Model& model, const Array<double>& theta, const Array<double>& sizes, double tolerance,
               Levels levels, const Array<double>& sides, const Array<double>& guess,
               const std::optional<Array<double>>& near, bool may_jump, Array<double> w, int threads) {
                const forward::Request request = model.request(theta, sizes, tolerance, levels, sides.size());
                require(guess.size() == sizes.size() * model.plan->geometry.first_node[1] &&
                            w.size() == model.values() && (!near || near->size() == w.size()),
                        "wrong sizes");
                double* values = w.mutable_data();
                const forward::Reached reached = released(threads, [&](Team& team) {
                    return forward::solve(*model.plan, request, sides.data(),
                                          {guess.data(), near ? near->data() : nullptr, may_jump}, values, team);
                });
                return std::pair(reached.levels, reached.jump);
            },
            py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
            py::arg().noconvert(), py::arg());
    py::class_<Step>(m, "Step")
        .def(
            "advance",
            [](Step& one, Array<double> history) {
                require(history.size() == one.model->plan->geometry.fields * one.model->plan->depth, "wrong sizes");
                double* values = history.mutable_data();
                return released(1, [&](Team&) { return one.step->advance(values); });
            },
            py::arg().noconvert())
        .def("sensitivity", [](Step& one) { return released(1, [&](Team&) { return one.step->sensitivity(); }); });
    py::class_<Readings> readings(m, "SortedRows");
    readings.def_property_readonly("rows", [](const Readings& one) { return one.sorted.rows; });
    for (const auto& [name, sweep] :
         {std::pair("tangent", &derivatives<forward::tangent>), std::pair("adjoint", &derivatives<forward::adjoint>),
          std::pair("tangent_squares", &derivatives<forward::tangent, true>)})
        readings.def(name, sweep, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg().noconvert(),
                     py::arg().noconvert(), py::arg().noconvert(), py::arg().noconvert(), py::arg());
}

}  // namespace pilr
