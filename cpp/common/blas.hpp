// BLAS and LAPACK, through pointers that the module takes from SciPy. All matrices are column-major.
#pragma once
#include <pthread.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <tuple>
#include <type_traits>

#include "simd.hpp"

namespace pilr::blas {

enum Routine { dgemm, dgemv, dsyrk, dtrsm, dtrsv, dtrmv, dtrmm, dpotrf, dgetrf, dgeqrt, routines };
inline constexpr std::array<const char*, routines> names = {"dgemm", "dgemv", "dsyrk",  "dtrsm",  "dtrsv",
                                                            "dtrmv", "dtrmm", "dpotrf", "dgetrf", "dgeqrt"};
inline std::array<void*, routines> table;

// The right to be inside BLAS. OpenBLAS has 128 buffers and corrupts the heap when they run out. Its own pool may hold
// 64, and `_threads.py` seats 16 callers from Python, which leaves this many for all the teams of a process together.
inline constexpr int seats = 48;

class Seat {
public:
    Seat() {
        if (take()) return;
        std::unique_lock lock(room_->mutex);
        ++room_->waiting;
        room_->vacancy.wait(lock, take);
        --room_->waiting;
    }

    ~Seat() {
        --room_->taken;
        if (!room_->waiting) return;
        const std::lock_guard lock(room_->mutex);
        room_->vacancy.notify_one();
    }

    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;

private:
    struct Room {
        std::atomic<int> taken{0}, waiting{0};
        std::mutex mutex;
        std::condition_variable vacancy;
    };

    static bool take() {
        for (int taken = room_->taken; taken < seats;)
            if (room_->taken.compare_exchange_weak(taken, taken + 1)) return true;
        return false;
    }

    // A forked child has none of the threads that sat or waited, so it gets an empty room. No room is ever freed, since
    // daemon threads may still be in it at exit.
    static Room* open() {
        pthread_atfork(nullptr, nullptr, [] { room_ = new Room; });
        return new Room;
    }
    static inline Room* room_ = open();
};

// Fortran takes every argument by address; integers here are 32 bits wide.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, Index>, int, T>;

template <class T>
void* address(T& value) {
    if constexpr (std::is_pointer_v<T>)
        return const_cast<void*>(static_cast<const void*>(value));
    else
        return &value;
}

template <class... Args>
void call(Routine routine, Args... args) {
    std::tuple<Stored<Args>...> stored{static_cast<Stored<Args>>(args)...};
    auto function = reinterpret_cast<void (*)(std::conditional_t<true, void*, Args>...)>(table[routine]);
    const Seat seat;
    std::apply([&](auto&... each) { function(address(each)...); }, stored);
}

}  // namespace pilr::blas
