// The matrix types that the kernels share.
#pragma once
#include <algorithm>
#include <map>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "simd.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pilr {

// Uninitialised doubles on a cache line. Large buffers ask for huge pages, since faults cost more than
// filling.
class Buffer {
public:
    Buffer() = default;
    explicit Buffer(Index size) { reserve(size); }
    void reserve(Index size) {
        if (size <= capacity_) return;
        const std::size_t align = size >= (1 << 18) ? 1 << 21 : 64, bytes = (size * 8 + align - 1) / align * align;
        data_.reset(static_cast<double*>(std::aligned_alloc(align, bytes)));
        capacity_ = data_ ? size : 0;
        if (!data_) throw std::bad_alloc();
#ifdef __linux__
        if (align > 64) madvise(data_.get(), bytes, MADV_HUGEPAGE);
#endif
    }
    double* data() const { return data_.get(); }
    Index capacity() const { return capacity_; }

private:
    struct Free {
        void operator()(double* p) const { std::free(p); }
    };
    std::unique_ptr<double, Free> data_;
    Index capacity_ = 0;
};

// Buffers that wait to be used again, since fresh memory costs its page faults.
class Spares {
public:
    // The smallest that is large enough, or a new one with room to spare.
    Buffer take(Index size) {
        const auto found = buffers_.lower_bound(size);
        if (found == buffers_.end() || found->first > 4 * size) return Buffer(size + size / 8);
        return std::move(buffers_.extract(found).mapped());
    }
    void give(Buffer buffer) { buffers_.emplace(buffer.capacity(), std::move(buffer)); }

private:
    std::multimap<Index, Buffer> buffers_;
};

// Hands out pieces of growing blocks, which live as long as it does.
class Arena {
public:
    double* take(Index size) {
        size = (size + 7) / 8 * 8;
        if (size > left_) {
            left_ = std::max(size, std::clamp<Index>(total_, 1 << 13, 1 << 22));
            total_ += left_;
            blocks_.emplace_back(left_);
            next_ = blocks_.back().data();
        }
        left_ -= size, next_ += size;
        return next_ - size;
    }

    // Takes everything back, and keeps the latest block for reuse.
    void reset() {
        if (blocks_.empty()) return;
        blocks_.erase(blocks_.begin(), blocks_.end() - 1);
        left_ += next_ - blocks_[0].data(), next_ = blocks_[0].data();
    }

private:
    std::vector<Buffer> blocks_;
    double* next_ = nullptr;
    Index left_ = 0, total_ = 0;
};

// A row-major workspace. Rows are padded with zeros to a multiple of 8, so vector loops need no tail.
struct Dense {
    int rows = 0, cols = 0;
    Index stride = 0;
    Buffer buffer;

    void shape(int m, int n) {
        rows = m, cols = n, stride = (n + 7) / 8 * 8;
        if (stride % 64 == 0) stride += 8;  // or a column would fall into a few cache sets
        buffer.reserve(std::max<Index>(m * stride, 8));
    }
    void zero(int m, int n) {
        shape(m, n);
        std::fill_n(buffer.data(), m * stride, 0.0);
    }
    double* operator[](Index i) const { return buffer.data() + i * stride; }
};

// Someone else's dense matrix. One of the two steps is 1.
struct View {
    const double* data;
    Index rows, cols, row_step, col_step;

    View transposed() const { return {data, cols, rows, col_step, row_step}; }
    bool row_major() const { return col_step == 1; }
    double operator()(Index i, Index j) const { return data[i * row_step + j * col_step]; }
};

// Someone else's sparse matrix, already checked.
struct Csr {
    Index rows, cols;
    const Index* start;
    const int* column;
    const double* value;
};

}  // namespace pilr
