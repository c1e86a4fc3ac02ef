// A team whose threads stay awake between many short rounds of tasks, for which starting them would take too long.
#pragma once
#include <algorithm>

#include "parallel.hpp"

namespace pilr {

class Crew {
public:
    using Task = std::function<void(Index, int)>;

    // Calls lead(crew) on one thread, while up to `most` - 1 others wait for its rounds.
    template <class Lead>
    static void gather(Team& team, Index most, Lead lead) {
        Crew crew;
        team.run(std::clamp<Index>(most, 1, team.threads()), [&](Index k, int) {
            if (k) {
                for (; !crew.is_over_; team.poll())
                    if (!crew.take_one(int(k))) std::this_thread::yield();
                return;
            }
            const Ending ending{crew.is_over_};
            lead(crew);
        });
    }

    // Calls task(i, worker) for each i below `count`, which start in that order. The leader is worker 0.
    void run(Index count, const Task& task) {
        task_ = &task, first_ = limit_;
        limit_ += count;
        while (done_ < limit_)
            if (!take_one(0)) std::this_thread::yield();
        if (error_) std::rethrow_exception(error_);
    }

private:
    struct Ending {
        std::atomic<bool>& is_over;
        ~Ending() { is_over = true; }
    };

    // Tasks are numbered through all the rounds, so a thread that is late cannot take one of an earlier round.
    bool take_one(int worker) {
        Index ticket = next_;
        if (ticket >= limit_ || !next_.compare_exchange_strong(ticket, ticket + 1)) return false;
        try {
            (*task_)(ticket - first_, worker);
        } catch (...) {
            if (!failed_.exchange(true)) error_ = std::current_exception();
        }
        ++done_;
        return true;
    }

    const Task* task_ = nullptr;
    Index first_ = 0;
    std::atomic<Index> next_{0}, limit_{0}, done_{0};
    std::atomic<bool> is_over_{false}, failed_{false};
    std::exception_ptr error_;
};

}  // namespace pilr
