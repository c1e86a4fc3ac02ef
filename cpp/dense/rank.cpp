#include "rank.hpp"

#include <cmath>
#include <numeric>

#include "../common/blas.hpp"
#include "householder.hpp"

namespace pilr {
namespace {

constexpr int probes = 8;

PILR_INLINE double norm_of(const double* x, Index n) { return std::sqrt(dot(x, x, n)); }

double normalize(double* x, Index n) {
    const double norm = PILR_WIDEST(norm_of(x, n));
    for (Index i = 0; i < n && norm > 0; ++i) x[i] /= norm;
    return norm;
}

std::vector<double> gaussian(Index n, Random& random) {
    std::vector<double> x(n);
    std::generate(x.begin(), x.end(),
                  [&, normal = std::normal_distribution<double>()]() mutable { return normal(random); });
    return x;
}

// Copies into the row-major `out`, in tiles, and returns the largest row norm and the Frobenius norm.
std::pair<double, double> copy(View a, double* out, Index stride, Team& team) {
    std::vector<double> norms(a.rows);
    team.run(a.rows * a.cols > 1 << 18 ? (a.rows + 31) / 32 : 1, [&](Index task, int) {
        const Index first = 32 * task, last = a.rows * a.cols > 1 << 18 ? std::min(first + 32, a.rows) : a.rows;
        for (Index j = 0; j < a.cols && !a.row_major(); j += 8)
            for (Index i = first; i < last; ++i)
                for (Index k = j; k < std::min(j + 8, a.cols); ++k) out[i * stride + k] = a(i, k);
        for (Index i = first; i < last; ++i) {
            if (a.row_major()) std::copy_n(a.data + i * a.row_step, a.cols, out + i * stride);
            norms[i] = PILR_WIDEST(norm_of(out + i * stride, a.cols));
        }
    });
    return {*std::max_element(norms.begin(), norms.end()), PILR_WIDEST(norm_of(norms.data(), a.rows))};
}

// A column-pivoted QR, complete or stopped early.
struct Pivoted {
    Dense storage;
    View r{};  // the first r.rows rows are done
    std::vector<int> order;
    double unfactored = 0;  // the squared norm of the rest
    double norm = 0;

    Pivoted(View a, Tolerance tolerance, Random& random, Team& team) {
        const bool small = a.rows * a.cols <= 150000;  // it stays in cache, where plain pivoting is fastest
        small ? storage.zero(int(a.rows), int(a.cols)) : storage.buffer.reserve(a.rows * a.cols);
        const auto [longest, total] =
            copy(small ? a : a.transposed(), storage[0], small ? storage.stride : a.rows, team);
        norm = total;
        if (!(norm > 1e-100 && norm < 1e100)) return;
        const double floor = tolerance(longest, norm) / std::sqrt(double(a.cols));
        if (small) {
            std::vector<double> left;
            r = {storage[0], pivoted_qr(storage, floor, order, left), a.cols, storage.stride, 1};
            if (r.rows < a.rows) unfactored = std::accumulate(left.begin() + r.rows, left.begin() + a.cols, 0.0);
            return;
        }
        r = {storage[0], sketch_pivoted_qr(storage[0], a.rows, a.cols, floor, order, random, team), a.cols, 1, a.rows};
        for (Index j = r.rows; j < a.cols; ++j)
            unfactored += std::pow(PILR_WIDEST(norm_of(r.data + j * a.rows + r.rows, a.rows - r.rows)), 2);
    }

    // BLAS sees a row-major matrix as its transpose.
    char flip(char op) const { return r.row_major() == (op == 'N') ? 'T' : 'N'; }
    Index stride() const { return r.row_major() ? r.row_step : r.col_step; }

    void triangle(blas::Routine routine, char op, Index size, double* x) const {
        blas::call(routine, r.row_major() ? 'L' : 'U', flip(op), 'N', size, r.data, stride(), x, 1);
    }

    // y <- beta y + op(R[:size, size:]) x
    void rectangle(char op, Index size, const double* x, double beta, double* y) const {
        const Index rest = r.cols - size;
        if (size && rest)
            blas::call(blas::dgemv, flip(op), r.row_major() ? rest : size, r.row_major() ? size : rest, 1.0,
                       r.data + size * r.col_step, stride(), x, 1, beta, y, 1);
    }

    // Power iteration from the first row of R. Leaves the singular vector in x.
    double largest(std::vector<double>& x) const {
        x.assign(r.cols, 0.0);
        x[0] = 1;
        double value = 0;
        for (int step = 0; step < 8 && r.rows; ++step) {
            rectangle('T', r.rows, x.data(), 0.0, x.data() + r.rows);
            triangle(blas::dtrmv, 'T', r.rows, x.data());
            const double previous = std::exchange(value, normalize(x.data(), r.cols));
            if (value < 1.005 * previous || step == 7) break;
            triangle(blas::dtrmv, 'N', r.rows, x.data());
            rectangle('N', r.rows, x.data() + r.rows, 1.0, x.data());
            normalize(x.data(), r.rows);
        }
        return value;
    }

    // Inverse iteration on the leading triangle. After six solves the estimate is ten times too high only if
    // the start had a component under 1e-6 along the singular vector, and it goes on while it still falls.
    double smallest(Index size, Random& random) const {
        std::vector<double> x = gaussian(size, random);
        normalize(x.data(), size);
        double value = HUGE_VAL;
        for (int step = 0; step < 20; ++step) {
            triangle(blas::dtrsv, step % 2 ? 'T' : 'N', size, x.data());
            const double previous = std::exchange(value, 1 / normalize(x.data(), size));
            if (!(value > 0) || (step >= 5 && value > 0.9 * previous)) break;
        }
        return value > 0 ? value : 0;
    }

    // The null vector with the given entries at the columns that are not pivots.
    void null_vector(Index rank, std::vector<double> free, double* out) const {
        std::vector<double> x(rank);
        rectangle('N', rank, free.data(), 0.0, x.data());
        if (rank) triangle(blas::dtrsv, 'N', rank, x.data());
        for (Index j = 0; j < r.cols; ++j) out[order[j]] = j < rank ? -x[j] : free[j - rank];
    }
};

// The squared norms of the columns of a x, for the column-major x with `probes` columns.
std::array<double, probes> squares_of_product(View a, const double* x, Team& team) {
    const Index chunk = std::max<Index>(100000 / a.cols, 64), tasks = (a.rows + chunk - 1) / chunk;
    std::vector<std::array<double, probes>> parts(tasks);
    team.run(tasks, [&](Index task, int) {
        const Index size = std::min(chunk, a.rows - task * chunk);
        std::vector<double> y(size * probes);
        blas::call(blas::dgemm, 'T', a.row_major() ? 'N' : 'T', probes, size, a.cols, 1.0, x, a.cols,
                   a.data + task * chunk * a.row_step, a.row_major() ? a.row_step : a.col_step, 0.0, y.data(), probes);
        for (Index i = 0; i < size * probes; ++i) parts[task][i % probes] += y[i] * y[i];
    });
    for (Index task = 1; task < tasks; ++task) axpy(1.0, parts[task].data(), parts[0].data(), probes);
    return parts[0];
}

}  // namespace

Estimate estimate_rank(View a, Tolerance tolerance, Random& random, Team& team, std::vector<double>* kernel) {
    if (a.rows < a.cols && !kernel) a = a.transposed();
    Estimate result;
    const Index height = a.cols + std::clamp<Index>(a.cols, 32, 64) + a.cols / 4;
    const bool tall = a.rows >= 2 * height;
    Dense short_form;
    View subject = a;
    if (tall) {
        short_form.rows = int(height);
        result.norm = std::sqrt(sketch(a, short_form, random, team, result.last_slack));
        subject = {short_form[0], height, a.cols, short_form.stride, 1};
    }
    const Pivoted qr(subject, tolerance, random, team);
    if (!tall) result.norm = qr.norm;
    if (!qr.r.data) return result;  // the caller must rescale

    std::vector<double> top;
    result.tolerance = tolerance(qr.largest(top), result.norm);
    Index rank = qr.r.rows;
    double tail = qr.unfactored;
    for (; rank > 0; --rank) {
        double row = 0;
        for (Index j = rank - 1; j < a.cols; ++j) row += qr.r(rank - 1, j) * qr.r(rank - 1, j);
        if (std::sqrt(tail + row) > result.tolerance) break;
        tail += row;
    }
    result.rank = double(rank), result.next = std::sqrt(tail);
    result.last = rank ? qr.smallest(rank, random) : HUGE_VAL;
    result.last_slack *= 10;

    const Index nullity = a.cols - rank;
    auto unit = [&](Index k) {
        std::vector<double> x(nullity);
        return x[k] = 1, x;
    };
    if (tall) {  // the sketch may have missed a direction, so its null vectors are tried on the matrix itself
        std::vector<double> x(a.cols * probes);
        for (Index j = 0; j < a.cols; ++j) x[qr.order[j]] = top[j];
        const bool sampled = nullity >= probes;
        for (Index k = 0; k < std::min<Index>(nullity, probes - 1); ++k)
            qr.null_vector(rank, sampled ? gaussian(nullity, random) : unit(k), x.data() + (k + 1) * a.cols);
        const auto squares = squares_of_product(a, x.data(), team);
        result.tolerance = tolerance(std::sqrt(squares[0]), result.norm);
        result.next = std::sqrt(std::accumulate(squares.begin() + 1, squares.end(), 0.0) / (sampled ? probes - 1 : 1));
        result.next_slack = sampled ? 10 : 1;
    }
    if (kernel) {
        kernel->resize(a.cols * nullity);
        for (Index k = 0; k < nullity; ++k, team.poll()) qr.null_vector(rank, unit(k), kernel->data() + k * a.cols);
    }
    return result;
}

}  // namespace pilr
