// A small banded matrix, and its LU factors with partial pivoting.
#pragma once
#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.hpp"

namespace pilr {

// Row i holds the columns from i - below to i + above + below. The last `below` of them take the fill of pivoting.
class Band {
public:
    int size() const { return size_; }

    void zero(int size, int below, int above) {
        size_ = size, below_ = below, reach_ = std::min(above + below, size - 1), step_ = below + reach_;
        above_ = above;
        values_.assign(Index(size) * (step_ + 1), 0.0);
        scales_.resize(size), inverses_.resize(size), pivots_.resize(size);
    }

    // Indexed by column.
    double* row(int i) { return values_.data() + Index(i) * step_ + below_; }
    const double* row(int i) const { return values_.data() + Index(i) * step_ + below_; }

    bool operator==(const Band& other) const {
        return size_ == other.size_ && below_ == other.below_ && reach_ == other.reach_ && values_ == other.values_;
    }

    // False if the matrix is singular or not finite. Rows compete for a pivot as if each had the largest entry 1.
    PILR_INLINE bool factor() {
        for (int i = 0; i < size_ && below_; ++i) {
            double largest = 0;
            for (int j = i - below_; j <= i + reach_; ++j) largest = std::max(largest, std::abs(row(i)[j]));
            scales_[i] = 1 / largest;
        }
        filled_ = 0;
        for (int k = 0, end = 0; k < size_; ++k) {
            const int last = std::min(k + below_, size_ - 1);
            int best = k;
            for (int i = k + 1; i <= last; ++i)
                if (std::abs(row(i)[k]) * scales_[i] > std::abs(row(best)[k]) * scales_[best]) best = i;
            pivots_[k] = best;
            end = std::max(end, std::min(best + above_ + 1, size_)), filled_ = std::max(filled_, end - k - 1);
            if (best != k) {
                std::swap_ranges(row(k) + k, row(k) + end, row(best) + k);
                std::swap(scales_[k], scales_[best]);
            }
            inverses_[k] = 1 / row(k)[k];
            if (!std::isfinite(inverses_[k]) || !inverses_[k]) return false;
            for (int i = k + 1; i <= last; ++i)
                if (const double share = row(i)[k] *= inverses_[k])
                    axpy(-share, row(k) + k + 1, row(i) + k + 1, end - k - 1);
        }
        return true;
    }

    // In place, for the `count` columns of a row-major x.
    PILR_INLINE void solve(double* x, Index count) const {
        for (int k = 0; k < size_; ++k) {
            double* here = x + k * count;
            if (pivots_[k] != k) std::swap_ranges(here, here + count, x + pivots_[k] * count);
            const int last = std::min(k + below_, size_ - 1);
            if (count == 1)
                for (int i = k + 1; i <= last; ++i) x[i] -= row(i)[k] * *here;
            else
                for (int i = k + 1; i <= last; ++i) axpy(-row(i)[k], here, x + i * count, count);
        }
        for (int k = size_ - 1; k >= 0; --k) {
            double* here = x + k * count;
            const int last = std::min(k + filled_, size_ - 1);
            if (count == 1 && filled_ >= long_row)
                *here -= dot(row(k) + k + 1, here + 1, last - k);
            else
                for (int j = last; j > k; --j) axpy(-row(k)[j], x + j * count, here, count);
            for (Index c = 0; c < count; ++c) here[c] *= inverses_[k];
        }
    }

    // The same, or with the transpose, for an x of numbers or of vector registers.
    template <bool transposed, class T>
    PILR_INLINE void solve_each(T* x) const {
        for (int k = 0; k < size_; ++k) {
            if (!transposed && pivots_[k] != k) std::swap(x[k], x[pivots_[k]]);
            const T here = transposed ? x[k] = inverses_[k] * x[k] : x[k];
            const int last = std::min(k + (transposed ? filled_ : below_), size_ - 1);
            for (int i = k + 1; i <= last; ++i) x[i] -= (transposed ? row(k)[i] : row(i)[k]) * here;
        }
        for (int k = size_ - 1; k >= 0; --k) {
            T sum = x[k];
            for (int i = std::min(k + (transposed ? below_ : filled_), size_ - 1); i > k; --i)
                sum -= (transposed ? row(i)[k] : row(k)[i]) * x[i];
            x[k] = transposed ? sum : inverses_[k] * sum;
            if (transposed && pivots_[k] != k) std::swap(x[k], x[pivots_[k]]);
        }
    }

private:
    static constexpr int long_row = 8;  // from here on a vectorised sum pays
    int size_ = 0, below_ = 0, above_ = 0, reach_ = 0, step_ = 0;
    int filled_ = 0;  // how far U reaches past its diagonal
    std::vector<double> values_, scales_, inverses_;
    std::vector<int> pivots_;
};

}  // namespace pilr
