// Loops over a wide level, in parts that depend on its size alone, so that sums do not depend on the threads.
#pragma once
#include "../common/crew.hpp"

namespace pilr::forward {

class Parts {
public:
    // A part has at least this many values, and there are at most that many.
    static constexpr Index grain = 2048, most = 8;

    // Without a crew they run in turn.
    explicit Parts(Crew* crew = nullptr) : crew_(crew) {}

    static Index count(Index values) { return std::clamp<Index>(values / grain, 1, most); }

    // Calls work(first, last, part) over so many items, which hold so many values in all.
    template <class Work>
    void run(Index items, Index values, Work work) {
        const Index parts = std::min(count(values), items);
        auto task = [&](Index k, int) { work(items * k / parts, items * (k + 1) / parts, k); };
        if (crew_ && parts > 1) return crew_->run(parts, task);
        for (Index k = 0; k < parts; ++k) task(k, 0);
    }

private:
    Crew* crew_;
};

}  // namespace pilr::forward
