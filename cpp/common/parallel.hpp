// Tasks on threads that live for one call, which keeps the library safe to fork and to call concurrently.
#pragma once
#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.hpp"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace pilr {

// Decaying solutions underflow, and arithmetic on subnormal numbers is a hundred times slower.
class FlushSubnormals {
#ifdef __SSE2__
    unsigned saved_ = _mm_getcsr();

public:
    FlushSubnormals() { _mm_setcsr(saved_ | 0x8000); }
    ~FlushSubnormals() { _mm_setcsr(saved_); }
#else
public:
    FlushSubnormals() {}
#endif
};

// OpenMP and MKL keep a limit for each thread, and a new thread starts with none. These functions set it. The list is
// written once, before the first worker starts.
using SetThreads = void (*)(int);
inline std::optional<std::vector<SetThreads>> blas_limiters;

class Team {
public:
    // `interrupt` runs on the calling thread now and then, and stops the work by throwing.
    explicit Team(int threads = 1, std::function<void()> interrupt = {})
        : threads_(threads), interrupt_(std::move(interrupt)) {}

    int threads() const { return threads_; }

    // The threads that one task may start for itself. It rises as the other workers run out of tasks.
    int share() const { return threads_ / std::max(busy_.load(), 1); }

    // A point at which long work may be abandoned.
    void poll() {
        if (failed_) throw Abandoned();
        if (!interrupt_ || std::this_thread::get_id() != owner_ || Clock::now() < next_poll_) return;
        next_poll_ = Clock::now() + interval;
        interrupt_();
    }

    // Calls task(i, worker) for each i below `count`. Results must not depend on the worker.
    template <class Task>
    void run(Index count, Task task) {
        std::atomic<Index> next{0};
        auto guarded = [&](auto work) {
            try {
                work();
            } catch (const Abandoned&) {
            } catch (...) {
                if (!failed_.exchange(true)) error_ = std::current_exception();
            }
        };
        auto drain = [&](int worker) {
            FlushSubnormals flush;
            ++busy_;
            guarded([&] {
                for (Index i; (i = next++) < count; poll()) task(i, worker);
            });
            --busy_;
        };
        auto help = [&](int worker) {
            if (blas_limiters)
                for (SetThreads limit : *blas_limiters) limit(1);
            drain(worker);
        };
        std::vector<std::future<void>> others;
        try {
            for (int worker = 1; worker < threads_ && worker < count; ++worker)
                others.push_back(std::async(std::launch::async, help, worker));
        } catch (const std::system_error&) {  // out of threads: those that started share the work
        }
        drain(0);
        for (auto& other : others)
            while (other.wait_for(interval) != std::future_status::ready) guarded([&] { poll(); });
        if (error_) std::rethrow_exception(error_);
    }

private:
    using Clock = std::chrono::steady_clock;
    struct Abandoned {};
    static constexpr std::chrono::milliseconds interval{100};
    int threads_;
    std::function<void()> interrupt_;
    std::thread::id owner_ = std::this_thread::get_id();
    Clock::time_point next_poll_ = Clock::now() + interval;
    std::atomic<int> busy_{0};
    std::atomic<bool> failed_{false};
    std::exception_ptr error_;
};

}  // namespace pilr
