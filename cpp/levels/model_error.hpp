// Smooth sides for a sweep. Each group of rows has a table of functions of time and one of shapes in space, and a
// start has an amplitude for each product of the two.
#pragma once
#include <array>
#include <vector>

#include "../common/simd.hpp"

namespace pilr {

template <class T>
PILR_INLINE double* lanes_of(T& x) {
    return reinterpret_cast<double*>(&x);
}

struct ModelError {
    struct Group {
        Index degrees, shapes;
        std::vector<double> time, space;   // row-major, with a column for each degree or shape
        Index first = 0, first_shape = 0;  // among the amplitudes, and among the shapes, of all groups
    };

    void add(Group group) {
        group.first = size, group.first_shape = shapes;
        size += group.degrees * group.shapes, shapes += group.shapes;
        groups.push_back(std::move(group));
    }

    // sides[k] += scale[k] * (the source of row[k]), for `count` lanes whose amplitudes lie a `stride` apart. The
    // transpose adds to the amplitudes. `scratch` is for one value of each shape.
    template <bool transposed, class T, class Amplitude>
    PILR_INLINE void apply(const int* row, const double* scale, Index size, Amplitude* amplitudes, Index stride,
                           int count, T* sides, T* scratch) const {
        std::vector<int> now(groups.size(), -1);  // the time at which each group's shapes stand in the room
        auto exchange = [&](Index g) {
            const Group& group = groups[g];
            for (int c = 0; c < count; ++c)
                for (Index j = 0; j < group.degrees; ++j) {
                    const double weight = group.time[now[g] * group.degrees + j];
                    Amplitude* own = amplitudes + c * stride + group.first + j * group.shapes;
                    for (Index s = 0; s < group.shapes; ++s)
                        if constexpr (transposed)
                            own[s] += weight * lanes_of(scratch[group.first_shape + s])[c];
                        else
                            lanes_of(scratch[group.first_shape + s])[c] += weight * own[s];
                }
        };
        for (Index k = 0; k < size; ++k) {
            if (row[k] < 0 || of_row[row[k]][0] < 0) continue;
            const auto [g, time, place] = of_row[row[k]];
            const Group& group = groups[g];
            T* weights = scratch + group.first_shape;
            if (now[g] != time) {
                if (transposed && now[g] >= 0) exchange(g);
                now[g] = time;
                std::fill_n(weights, group.shapes, T{});
                if (!transposed) exchange(g);
            }
            const double* shape = &group.space[place * group.shapes];
            T sum = transposed ? scale[k] * sides[k] : T{};
            for (Index s = 0; s < group.shapes; ++s)
                if constexpr (transposed)
                    weights[s] += shape[s] * sum;
                else
                    sum += shape[s] * weights[s];
            if (!transposed) sides[k] += scale[k] * sum;
        }
        for (Index g = 0; transposed && g < Index(groups.size()); ++g)
            if (now[g] >= 0) exchange(g);
    }

    std::vector<Group> groups;
    std::vector<std::array<int, 3>> of_row;  // its group, or -1; and its rows in that group's two tables
    Index size = 0, shapes = 0;
};

}  // namespace pilr
