// The pattern of a matrix that steps: which row sets each column from the earlier levels, and which columns are free.
#pragma once
#include <vector>

#include "../common/matrix.hpp"

namespace pilr {

// What is known of each column, and of each row.
struct Labels {
    const Index* level;
    const Index* rank;   // an order within the level in which neighbours are near
    const Index* gauge;  // the columns of a level with the same value may all shift together; 0 for none
    const Index* home;   // for each row, the rank of the column that it should set, or -1 if it is spare
};

// A slot is a column's place in the order of levels and ranks.
class Levels {
public:
    // Earlier rows have the first choice of their homes.
    Levels(const Csr& d, const Labels& labels);

    Index count() const { return Index(first.size()) - 1; }

    // The free values of w. That of a gauge is the mean of its columns.
    void start_of(const double* w, double* start) const;

    // Calls each(k) for the slots of the gauge whose first slot, in level l, is given. Returns their number.
    template <class Each>
    PILR_INLINE int for_gauge(Index l, Index slot, Each each) const {
        int members = 0;
        for (Index k = slot; k < first[l + 1]; ++k)
            if (gauge_[k] == gauge_[slot]) each(k), ++members;
        return members;
    }

    Index rows, columns;
    std::vector<Index> first;       // the first slot of each level
    std::vector<int> column, slot;  // of each slot, and of each column
    std::vector<int> row;           // the row that sets each slot, or -1
    std::vector<int> free;          // ascending slots: those without a row, and one for each gauge that floats
    std::vector<Index> spare;       // the rows that set no slot, and those of the gauges, which may not be met

private:
    void match(const Csr& d, const Labels& labels);
    void find_free(const Index* gauge);

    std::vector<std::uint8_t> gauge_;  // of each slot
};

}  // namespace pilr
