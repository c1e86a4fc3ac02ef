// The module, and how it finds BLAS. What it exports is bound in the bind_*.cpp files.
#include <string>

#include "../common/blas.hpp"
#include "bindings.hpp"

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
    bind_dense(m);
    bind_sparse(m);
    bind_echelon(m);
    bind_frontal(m);
    bind_lu(m);
    bind_modes(m);
    bind_links(m);
    bind_stencils(m);
    bind_levels(m);
    bind_forward(m);
}
