#include "schur.hpp"

#include <cmath>
#include <numeric>

namespace pilr::forward {
namespace {

// Inertia counts as at least this share of the diagonal. Under the second, the velocities need coarser grids.
constexpr double least_inertia = 1e-3, stiff = 0.25;
// Where viscosity rules, the Schur complement is about the diagonal of the stabilisation over this.
constexpr double stabilised = 0.375;

double diagonal(const Rows& a, int i) {
    const int *first = &a.column[a.start[i]], *last = first + a.start[i + 1] - a.start[i];
    const int* at = std::find(first, last, i);
    return at == last ? 0 : a.value[at - a.column.data()];
}

// Gauss-Jordan, for a row-major matrix.
void invert(double* a, int n) {
    for (int p = 0; p < n; ++p) {
        const double pivot = 1 / std::exchange(a[p * n + p], 1);
        for (int j = 0; j < n; ++j) a[p * n + j] *= pivot;
        for (int i = 0; i < n; ++i)
            if (const double factor = i == p ? 0 : std::exchange(a[i * n + p], 0))
                for (int j = 0; j < n; ++j) a[i * n + j] -= factor * a[p * n + j];
    }
}

}  // namespace

bool Schur::prepare(const Rows& a, const std::vector<int>& field, int multiplier, int levels,
                    const std::function<std::vector<Csr>(int)>& coarser) {
    std::vector<int> place(a.size());
    for (auto& own : own_) own.clear();
    for (int i = 0; i < a.size(); ++i) {
        std::vector<int>& own = own_[field[i] == multiplier];
        place[i] = int(own.size()), own.push_back(i);
    }
    const int n = int(own_[0].size()), m = int(own_[1].size());
    Rows momentum, stabilisation;
    Rows* blocks[2][2] = {{&momentum, &gradient_}, {&divergence_, &stabilisation}};
    gradient_.clear(), divergence_.clear();
    std::vector<double> inertia(Index(n) * levels);  // the sums of a row's entries in its own field, at each level
    for (int i = 0; i < a.size(); ++i) {
        const bool is_constraint = field[i] == multiplier;
        for (int e = a.start[i]; e < a.start[i + 1]; ++e) {
            const int j = a.column[e];
            blocks[is_constraint][field[j] == multiplier]->add(place[j], a.value[e]);
            if (!is_constraint && field[j] == field[i]) inertia[Index(place[i]) * levels + j % levels] += a.value[e];
        }
        for (Rows* block : blocks[is_constraint]) block->end_row();
    }
    std::vector<double> share(n);  // that of inertia in the diagonal
    for (int i = 0; i < n; ++i) {
        double& own = inertia[Index(i) * levels + i % levels];
        const double whole = diagonal(momentum, i);
        own = whole * (share[i] = std::max(own / whole, least_inertia));
    }
    for (int i = 0; i < n; i += levels) invert(&inertia[Index(i) * levels], levels);

    Rows complement;
    Accumulator row(m);
    viscous_.resize(m);
    for (int i = 0; i < m; row.sort(), row.move_into(complement), ++i) {
        double least = 1;
        for (int e = divergence_.start[i]; e < divergence_.start[i + 1]; ++e) {
            const int j = divergence_.column[e];
            if (gradient_.start[j] < gradient_.start[j + 1]) least = std::min(least, share[j]);
            for (int l = 0; l < levels && divergence_.value[e]; ++l)
                row.add_row(-divergence_.value[e] * inertia[Index(j) * levels + l], gradient_, j - j % levels + l);
        }
        row.add_row(1 / least, stabilisation, i);
        viscous_[i] = least < 1 ? stabilised * (1 - least) / diagonal(stabilisation, i) : 0;
    }
    const bool is_stiff = std::count_if(share.begin(), share.end(), [](double x) { return x < stiff; }) > n / 10;
    return cycles_[0].prepare(momentum, is_stiff ? coarser(n) : std::vector<Csr>()) &&
           cycles_[1].prepare(complement, coarser(m));
}

}  // namespace pilr::forward
