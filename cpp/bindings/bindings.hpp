// What the bindings share. They check every array, so that no kernel reads outside one.
#pragma once
#include <pybind11/complex.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <climits>
#include <optional>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"
#include "../stencil/stencil.hpp"

namespace py = pybind11;

namespace pilr {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Sparse = std::tuple<Array<Index>, Array<int>, Array<double>, Index>;  // indptr, indices, data, columns

inline void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

inline Csr checked(const Sparse& sparse) {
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

void find_blas_limiters();

template <class T>
std::vector<T> copied(const py::handle& owner, const char* name) {
    using Item = std::conditional_t<std::is_same_v<T, double>, double, Index>;
    const auto array = owner.attr(name).cast<py::array_t<Item, py::array::c_style | py::array::forcecast>>();
    require(array.nbytes() % sizeof(T) == 0, "an array has the wrong shape");
    const T* first = reinterpret_cast<const T*>(array.data());
    return {first, first + array.nbytes() / sizeof(T)};
}

inline Tape tape_of(const py::handle& recorded, Index inputs) {
    const Tape tape{copied<std::array<Index, 3>>(recorded, "operations"), copied<double>(recorded, "constants"),
                    copied<Index>(recorded, "outputs")};
    Index registers = inputs + Index(tape.constants.size());
    for (const auto& [code, a, b] : tape.operations) {
        require(unsigned(code) < Tape::codes && std::min(a, b) >= 0 && std::max(a, b) < registers,
                "malformed tape: bad operation");
        ++registers;
    }
    for (Index output : tape.outputs) require(output >= 0 && output < registers, "malformed tape: bad output");
    return tape;
}

// An item of a tuple, which keeps it alive. `Item` is what the array holds, and T may be several of those.
template <class T, class Item = T>
Span<T> span_of(const py::tuple& tuple, int k) {
    require(py::isinstance<Array<Item>>(tuple[k]), "an array has the wrong type or layout");
    const auto array = py::reinterpret_borrow<py::array>(tuple[k]);
    return {static_cast<const T*>(array.data()), Index(array.nbytes() / sizeof(T))};
}

inline Stencil stencil_of(const py::tuple& t) {
    const Stencil stencil{span_of<Index>(t, 0), span_of<Index>(t, 1), span_of<Index>(t, 2),  span_of<Index>(t, 3),
                          span_of<int>(t, 4),   span_of<Index>(t, 5), span_of<double>(t, 6), span_of<int>(t, 7),
                          span_of<Index>(t, 8), span_of<Index>(t, 9)};
    require(stencil.segment_start[0] == 0, "the first segment must start a line");
    return stencil;
}

inline Packed packed_of(const py::tuple& t) {
    const Packed packed{span_of<double>(t, 0), span_of<std::array<Index, 3>, Index>(t, 1)};
    for (Index k = 0; k < packed.layout.size; ++k) require(unsigned(packed.layout[k][2]) < 2, "bad layout");
    return packed;
}

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. C++ would abort on that, or
// free Python's objects without the GIL. So such a thread waits until the process is gone, as Python 3.14 has it do.
template <class Call>
void or_wait_for_exit(Call call) {
    struct Waiting {
        bool is_ended = true;
        ~Waiting() {
            while (is_ended) pause();
        }
    } waiting;
    try {
        call();
    } catch (const std::exception&) {
        waiting.is_ended = false;
        throw;
    }
    waiting.is_ended = false;
}

inline void take_gil(PyThreadState* thread) {
    or_wait_for_exit([&] { PyEval_RestoreThread(thread); });
}

// Tells a Python function a size, which it may refuse by raising.
inline void ask(const py::function& admit, double size) {
    or_wait_for_exit([&] { admit(size); });
}

// Gives up the GIL while it lives.
class Unlocked {
public:
    Unlocked() : thread_(PyEval_SaveThread()) {}
    ~Unlocked() { take_gil(thread_); }
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;

    // From the thread that made it.
    void check_signals() const {
        take_gil(thread_);
        std::optional<py::error_already_set> error;
        if (PyErr_CheckSignals()) error.emplace();
        PyEval_SaveThread();
        if (error) throw *error;
    }

private:
    PyThreadState* thread_;
};

// Runs work(team) without the GIL, and lets Ctrl-C stop it.
template <class Work>
auto released(int threads, Work work) {
    if (threads > 1) find_blas_limiters();
    const Unlocked unlocked;
    Team team(std::max(threads, 1), [&] { unlocked.check_signals(); });
    return work(team);
}

void bind_dense(py::module_& m);
void bind_sparse(py::module_& m);
void bind_echelon(py::module_& m);
void bind_frontal(py::module_& m);
void bind_lu(py::module_& m);
void bind_modes(py::module_& m);
void bind_links(py::module_& m);
void bind_stencils(py::module_& m);
void bind_levels(py::module_& m);
void bind_forward(py::module_& m);

}  // namespace pilr
