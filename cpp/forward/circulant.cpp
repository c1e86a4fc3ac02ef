#include "circulant.hpp"

#include <numeric>

namespace pilr::forward {
namespace {

// So many lines are transformed side by side.
using Lines = Vectors<2>;
constexpr int lines = width<Lines>;

// Bracewell's recursion, from transforms of the odd size. `x` has been read in the axis's order.
PILR_INLINE void hartley(const Circulant::Axis& axis, Lines* x, Lines* scratch) {
    const int n = axis.size, m = axis.odd;
    for (int first = 0; first < n && m > 1; first += m) {
        std::copy_n(x + first, m, scratch);
        for (int k = 0; k < m; ++k) {
            Lines sum;
            for (int j = 0; j < m; ++j) sum += axis.base[k * m + j] * scratch[j];
            x[first + k] = sum;
        }
    }
    int half = m;
    if (m == 1 && n >= 4) {
        for (Lines* at = x; at < x + n; at += 4) {
            const Lines a = at[0] + at[1], b = at[0] - at[1], c = at[2] + at[3], d = at[2] - at[3];
            at[0] = a + c, at[1] = b + d, at[2] = a - c, at[3] = b - d;
        }
        half = 4;
    }
    for (; half < n; half *= 2)
        for (Lines* even = x; even < x + n; even += 2 * half) {
            Lines* odd = even + half;
            auto join = [&](int k, const Lines& turned) __attribute__((always_inline)) {
                const Lines plain = even[k];
                even[k] = plain + turned, odd[k] = plain - turned;
            };
            join(0, Lines(odd[0]));
            if (half % 2 == 0) join(half / 2, Lines(odd[half / 2]));
            for (int k = 1, step = n / 2 / half; 2 * k < half; ++k) {
                const double c = axis.cos[k * step], s = axis.sin[k * step];
                const Lines a = odd[k], b = odd[half - k];
                join(k, c * a + s * b), join(half - k, s * a - c * b);
            }
        }
}

// x has the shape (outer, axis.size, inner), and so outer * inner lines. These groups of them are transformed.
PILR_INLINE void transform_lines(const Circulant::Axis& axis, double* x, Index outer, Index inner, Index first,
                                 Index last, Lines* scratch) {
    const int n = axis.size;
    for (Index group = first; group < last; ++group) {
        double* start[lines];
        for (int k = 0; k < lines; ++k) {  // the last line may be taken several times
            const Index line = std::min(group * lines + k, outer * inner - 1);
            start[k] = x + (inner == 1 ? line * n : line / inner * inner * n + line % inner);
        }
        const bool are_adjacent = inner >= lines && start[lines - 1] == start[0] + lines - 1;
        if (are_adjacent)
            for (int j = 0; j < n; ++j) scratch[j] = Lines::load(start[0] + axis.order[j] * inner);
        else
            for (int j = 0; j < n; ++j) {
                const Index at = axis.order[j] * inner;
                for (int k = 0; k < lines; k += 4)
                    scratch[j].part[k / 4] =
                        Lanes<4>::Vector{start[k][at], start[k + 1][at], start[k + 2][at], start[k + 3][at]};
            }
        hartley(axis, scratch, scratch + n);
        if (are_adjacent)
            for (int j = 0; j < n; ++j) scratch[j].store(start[0] + j * inner);
        else
            for (int j = 0; j < n; ++j)
                for (int k = 0; k < lines; ++k) start[k][j * inner] = scratch[j].part[k / 4][k % 4];
    }
}

template <class T>
PILR_INLINE void multiply_with(const double* inverses, int blocks, Index nodes, bool transposed, T* x, Index first,
                               Index last, T* scratch) {
    if (blocks == 1) {
        for (Index k = first; k < last; ++k) x[k] = inverses[k] * x[k];
        return;
    }
    const Index count = last - first;
    for (int b = 0; b < blocks; ++b) std::copy_n(x + b * nodes + first, count, scratch + b * count);
    for (int a = 0; a < blocks; ++a)
        for (int b = 0; b < blocks; ++b) {
            const double* entry = inverses + (transposed ? b * blocks + a : a * blocks + b) * nodes + first;
            T* to = x + a * nodes + first;
            for (Index k = 0; k < count; ++k) to[k] = (b ? to[k] : T{}) + entry[k] * scratch[b * count + k];
        }
}

// Waves are multiplied by their blocks in strips of this many.
constexpr Index strip = 64;

PILR_INLINE void multiply(const double* inverses, int blocks, Index nodes, bool transposed, double* x, int lanes,
                          Index first, Index last, double* scratch) {
    for (Index at = first; at < last; at += strip) {
        const Index end = std::min(at + strip, last);
        if (lanes == 1)
            multiply_with(inverses, blocks, nodes, transposed, x, at, end, scratch);
        else
            multiply_with(inverses, blocks, nodes, transposed, (Panel*)x, at, end, (Panel*)scratch);
    }
}

double* room_for(Index doubles) {
    thread_local Buffer scratch;
    scratch.reserve(doubles);
    return scratch.data();
}

}  // namespace

Circulant::Circulant(const std::vector<int>& shape, std::vector<int> odd_axes) : odd_axes_(std::move(odd_axes)) {
    for (const int n : shape) {
        Axis axis{n, n, {}, {}, {}, {}};
        while (axis.odd % 2 == 0) axis.odd /= 2;
        for (int k = 0; k < n; ++k)
            axis.cos.push_back(std::cos(2 * M_PI * k / n)), axis.sin.push_back(std::sin(2 * M_PI * k / n));
        const int m = axis.odd, pieces = n / m;
        for (Index j = 0; j < Index(m) * m; ++j) {
            const Index k = j / m * (j % m) % m * pieces;
            axis.base.push_back(axis.cos[k] + axis.sin[k]);
        }
        for (int piece = 0; piece < pieces; ++piece) {
            int reversed = 0;
            for (int bit = 1; bit < pieces; bit *= 2) reversed = 2 * reversed + bool(piece & bit);
            for (int j = 0; j < m; ++j) axis.order.push_back(reversed + pieces * j);
        }
        axes_.push_back(std::move(axis));
        nodes_ *= n;
    }
}

void Circulant::transform(double* x, Index blocks, int lanes, Parts& parts) const {
    const Index values = blocks * nodes_ * lanes;
    Index outer = blocks;
    for (const Axis& axis : axes_) {
        const Index inner = values / outer / axis.size;
        parts.run((outer * inner + lines - 1) / lines, values, [&](Index first, Index last, Index) {
            PILR_WIDEST(transform_lines(axis, x, outer, inner, first, last, (Lines*)room_for(2 * lines * axis.size)));
        });
        outer *= axis.size;
    }
}

// For each entry of a block, the sum of the matrix's entries at each shift, shared evenly with its mirror images.
std::vector<double> Circulant::mean_stencils(const Jacobian& jacobian) const {
    const Layout& layout = *jacobian.layout;
    std::vector<double> stencils(Index(blocks_) * blocks_ * nodes_);
    for (const Run& run : layout.runs)
        for (int e = 0; e < run.own; ++e) {
            const double* value = jacobian.values.data() + run.at + Index(e) * run.count;
            int row = layout.column_at[layout.slot_of_row[run.row]], column = layout.columns[run.entries + e];
            double* block = &stencils[(row / int(nodes_) * blocks_ + column / int(nodes_)) * nodes_];
            int shift = 0, stride = 1;
            for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
                const int n = axis->size, lag = column % n - row % n;
                shift += (lag < 0 ? lag + n : lag) * stride;
                row /= n, column /= n, stride *= n;
            }
            block[shift] += std::accumulate(value, value + run.count, 0.0);
        }
    Index inner = nodes_;
    for (int along = 0; along < int(axes_.size()); ++along) {
        const int n = axes_[along].size;
        inner /= n;
        for (Index at = 0; at < Index(stencils.size()); at += n * inner) {
            const bool is_mirrored = odd_axis(at / nodes_ % blocks_) == along;
            const double sign = (odd_axis(at / nodes_ / blocks_) == along) == is_mirrored ? 1 : -1;
            for (int k = 0; 2 * k <= n; ++k)
                for (double *a = &stencils[at + k * inner], *b = &stencils[at + (n - k) % n * inner], *end = a + inner;
                     a < end; ++a, ++b) {
                    const double mean = (*a + sign * *b) / 2 * (is_mirrored ? sign : 1);
                    *a = mean, *b = sign * mean;
                }
        }
    }
    return stencils;
}

void Circulant::mirror(double* x, int lanes) const {
    for (int block = 0; block < blocks_; ++block) {
        const int along = odd_axis(block);
        if (along < 0 || along >= int(axes_.size())) continue;
        const int n = axes_[along].size;
        Index inner = lanes;
        for (std::size_t k = along + 1; k < axes_.size(); ++k) inner *= axes_[k].size;
        for (double* line = x + block * nodes_ * lanes; line < x + (block + 1) * nodes_ * lanes; line += n * inner)
            for (int k = 1; 2 * k < n; ++k)
                std::swap_ranges(line + k * inner, line + (k + 1) * inner, line + (n - k) * inner);
    }
}

bool Circulant::factor(const Jacobian& jacobian) {
    const int n = blocks_ = int(jacobian.layout->size / nodes_);
    Parts parts;
    inverses_ = mean_stencils(jacobian);
    transform(inverses_.data(), n * n, 1, parts);
    auto entry = [&](int a, int b) { return &inverses_[(a * n + b) * nodes_]; };
    for (const Gauge& gauge : jacobian.layout->gauges) {  // its mean is taken out afterwards
        const int own = int(gauge.first / nodes_);
        for (int b = 0; b < n; ++b) *entry(own, b) = *entry(b, own) = own == b;
    }
    // Gauss-Jordan for all the waves at once. Each row sets its own column, so it needs no pivoting.
    for (int p = 0; p < n; ++p) {
        double* pivot = entry(p, p);
        for (Index k = 0; k < nodes_; ++k) pivot[k] = 1 / pivot[k];
        for (int b = 0; b < n; ++b)
            for (Index k = 0; k < nodes_ && b != p; ++k) entry(p, b)[k] *= pivot[k];
        for (int a = 0; a < n; ++a) {
            if (a == p) continue;
            for (int b = 0; b < n; ++b)
                for (Index k = 0; k < nodes_ && b != p; ++k) entry(a, b)[k] -= entry(a, p)[k] * entry(p, b)[k];
            for (Index k = 0; k < nodes_; ++k) entry(a, p)[k] *= -pivot[k];
        }
    }
    // The sums are nodes times the means, which is the factor that two transforms leave.
    return std::all_of(inverses_.begin(), inverses_.end(), [](double x) { return std::isfinite(x); });
}

void Circulant::solve(double* x, int lanes, bool transposed, Parts& parts) const {
    mirror(x, lanes);
    transform(x, blocks_, lanes, parts);
    parts.run(nodes_, blocks_ * nodes_ * lanes, [&](Index first, Index last, Index) {
        PILR_WIDEST(multiply(inverses_.data(), blocks_, nodes_, transposed, x, lanes, first, last,
                             room_for(blocks_ * strip * lanes)));
    });
    transform(x, blocks_, lanes, parts);
    mirror(x, lanes);
}

}  // namespace pilr::forward
