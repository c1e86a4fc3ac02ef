"""Random grids against a dense twin that builds each row from the manual's rules."""

import itertools
import math

import numpy as np
import pytest
from reference import difference_weights

from pilr import Axis, Equation, Grid, Variety

SCHEMES = [("central", 2), ("central", 4), ("central", 6), ("midpoint", 2), ("midpoint", 4), ("midpoint", 6)]
SIDED = ("forward", "backward")
SCHEMES += [(scheme, accuracy) for scheme in SIDED for accuracy in (1, 2, 3, 4, 6)]


def window(axis, highest, order, row):
    """A row's position, the nodes that it must have, and those that it wants, as unwrapped indices."""
    if axis.scheme == "central":
        reach, size = (highest + 1) // 2, order + axis.accuracy - (order % 2 == 0 and axis.spacing > 0)
        low = row - (size - 1) // 2
        return row, range(row - reach, row + reach + 1), range(low, low + size)
    spare = (axis.accuracy - (2 if axis.scheme == "midpoint" else 1)) * (highest > 0)
    position, before = {"forward": (highest // 2, 0), "backward": (highest, spare)}.get(
        axis.scheme, (highest / 2, spare // 2)
    )
    return row + position, range(row, row + highest + 1), range(row - before, row - before + highest + 1 + spare)


def upwind_axes(axes, names):
    """The one-sided axes that are neither named t nor, without such a one, the first open stepped axis."""
    stepped = sorted((n for n in names if axes[n].is_stepped and not axes[n].periodic), key=lambda n: n != "t")
    return [n for n in names if axes[n].scheme in SIDED and n not in ("t", *stepped[:1])]


def line_matrix(axis, highest, order, kept, is_upwind):
    """The rows of one derivative along a line of nodes, by position."""
    sided = axis if is_upwind and highest > 1 and order == 1 else None
    if is_upwind and highest > 1:
        axis = Axis.from_nodes(axis.ends, axis.periodic, "central", axis.accuracy)

    def has(node):
        return (axis.periodic or 0 <= node < axis.size) and kept[node % axis.size]

    def coordinate(index):
        turns, rest = divmod(index, axis.steps) if axis.periodic else (0, index)
        return np.interp(rest, np.arange(axis.steps + 1), axis.ends) + turns * (axis.stop - axis.start)

    rows = {}
    for row in range(axis.size):
        position, needed, wanted = window(axis, highest, order, row)
        if sided:
            wanted = window(sided, 1, 1, row - (sided.scheme == "backward"))[2]
        if not all(map(has, needed)):
            continue
        around = range(-len(wanted) - axis.size, 2 * axis.size + len(wanted))
        low = max((node + 1 for node in around if node < row and not has(node)), default=-math.inf)
        high = min((node for node in around if node > row and not has(node)), default=math.inf)
        size = len(wanted)
        if axis.scheme == "central" and not sided and not (low <= wanted.start and wanted.stop <= high):
            size = order + axis.accuracy
        first = max(min(wanted.start, high - size), low)
        nodes = np.arange(first, min(first + size, high), dtype=int)
        if order == 0 and axis.scheme == "midpoint" and axis.accuracy == 2:
            weights = [math.comb(highest, k) / 2**highest for k in range(highest + 1)]
        elif order == 0 and position == int(position):
            nodes, weights = np.array([int(position)]), [1.0]
        else:
            offsets = np.array([coordinate(node) for node in nodes]) - coordinate(position)
            span = np.ptp(offsets) / 2
            weights = difference_weights(offsets / span, order) / span**order
        rows[position] = np.bincount(nodes % axis.size, weights, axis.size)
    return rows


def random_axis(rng, scheme, accuracy, periodic, uneven):
    steps = int(rng.choice([accuracy + 5, 17, 30]))
    nodes = np.cumsum(1 + 0.4 * uneven * rng.random(steps + 1))
    return Axis.from_nodes(nodes, periodic, scheme, accuracy)


def check(variety, expected, rng):
    D = variety.matrix()
    D.check_format(full_check=True)
    assert D.shape == expected.shape and np.abs(D.toarray() - expected).max() < 1e-8 * np.abs(expected).max()
    w = rng.standard_normal(D.shape[1])
    assert np.abs(variety.residual(w) - D @ w).max() < 1e-12 * np.abs(expected).max()


def cases(seed):
    for k, case in enumerate(itertools.product([False, True], [False, True], ["xy", "yx"], [1, 2, 3, 4])):
        yield np.random.default_rng([*seed, k]), *case


@pytest.mark.parametrize(("scheme", "accuracy"), SCHEMES)
def test_boxes_match_a_kronecker_twin(scheme, accuracy):
    for rng, periodic, uneven, names, order in cases([len(scheme), accuracy]):
        axes = {
            "x": random_axis(rng, scheme, accuracy, periodic, uneven),
            "y": random_axis(rng, *SCHEMES[rng.integers(len(SCHEMES))], *(rng.random(2) < 0.5)),
        }
        highest = {"x": order, "y": int(rng.integers(3))}
        terms = [highest, {"x": int(rng.integers(order + 1)), "y": 0}, {"x": 0, "y": highest["y"]}]
        text = " + ".join(f"{k + 1}*diff(diff(u, x, {t['x']}), y, {t['y']})" for k, t in enumerate(terms))

        if rng.random() < 0.4:
            axes, highest, *terms = ({"t": each["x"], "y": each["y"]} for each in (axes, highest, *terms))
            names, text = names.replace("x", "t"), text.replace("x", "t")
        upwind = upwind_axes(axes, names)
        expected = 0
        for k, term in enumerate(terms):
            lines = (line_matrix(axes[n], highest[n], term[n], [True] * axes[n].size, n in upwind) for n in names)
            expected += (k + 1) * np.kron(*(list(line.values()) for line in lines))
        check(Variety(Equation(text), Grid(**{name: axes[name] for name in names})), expected, rng)


@pytest.mark.parametrize(("scheme", "accuracy"), SCHEMES)
def test_masks_match_a_twin_line_by_line(scheme, accuracy):
    for rng, periodic, uneven, names, order in cases([len(scheme), accuracy, 1]):
        axes = {"x": random_axis(rng, scheme, accuracy, periodic, uneven), "y": Axis(0, 1, 3)}
        mask = rng.random((axes["x"].size, 4)) > [0, 0.05, 0.1, 0.3]
        numbers = np.cumsum(mask if names == "xy" else mask.T) - 1
        numbers = numbers.reshape(mask.shape) if names == "xy" else numbers.reshape(mask.T.shape).T
        rows = {}
        for y, kept in enumerate(mask.T):
            derivative, value = (
                line_matrix(axes["x"], order, q, kept, periodic and scheme in SIDED) for q in (order, 0)
            )
            for x in derivative:
                row = np.bincount(numbers[kept, y], (derivative[x] + 2 * value[x])[kept], mask.sum())
                rows[(x, y) if names == "xy" else (y, x)] = row
        grid = Grid(**{name: axes[name] for name in names}, mask=mask if names == "xy" else mask.T)
        check(Variety(Equation(f"diff(u, x, {order}) + 2*u"), grid), np.array([rows[k] for k in sorted(rows)]), rng)


@pytest.mark.parametrize(("scheme", "accuracy"), SCHEMES)
def test_patterns_match_rows_made_one_by_one(scheme, accuracy):
    """A mask that keeps every node turns off the sharing of patterns. This reaches fluxes and nonlinear terms."""
    for rng, periodic, uneven, names, order in itertools.islice(cases([len(scheme), accuracy, 2]), 0, None, 3):
        axes = {"x": random_axis(rng, scheme, accuracy, periodic, uneven), "y": Axis(0, 1, 14, rng.random() < 0.5)}
        axes = {name: axes[name] for name in names}
        equation = Equation(f"diff(u, x, {order}) + diff((1 + u^2)*u_y, y) + diff(u*u_x, x)")
        box = Variety(equation, Grid(**axes))
        listed = Variety(equation, Grid(**axes, mask=np.ones(box.basis.shape, bool)))
        w = rng.standard_normal(box.n_coefficients)
        J = box.jacobian(w)
        J.check_format(full_check=True)
        if not (periodic and scheme != "midpoint" and accuracy > 2):  # there a box needs no spare accuracy
            assert abs(J - listed.jacobian(w)).max() < 1e-11 * abs(J).max()
