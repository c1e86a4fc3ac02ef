"""The rows of an equation as balances of its cells: where their fluxes are read, and with which weights."""

from collections.abc import Mapping

import numpy as np

from pilr._kernels.windows import Rule
from pilr._native import difference_weights
from pilr._types import Array
from pilr.bases.grid import lattice_of, stencils
from pilr.bases.points import Points
from pilr.discrete.boundaries.cells import Cells
from pilr.discrete.grid.rows import GridRows, table_of
from pilr.discrete.probes import Pole
from pilr.equation.balance import DEPTH
from pilr.equation.differencing import WALL, face_points, flux_points
from pilr.equation.form import Form
from pilr.equation.scope import Atom, Point, Site


class CellRows(GridRows):
    """The places of an equation's plain `rows`, under a form that `equation.balance` has written."""

    def __init__(self, rows: GridRows, form: Form, cells: Cells) -> None:
        self.__dict__.update(rows.__dict__, form=form, _fluxes={})
        self.cells = cells
        self._nodes: dict[Point, tuple[Array, Array]] = {}
        self._faces: dict[int, tuple[Array, Array]] = {}

    def _index(self) -> list[Array]:
        """Of each row's cell."""
        return list(self.nearest_nodes(self.cells.shape))

    def _second_order(self, k: int) -> tuple[Array, Array]:
        index = self._index()
        if self.is_box:  # the weights depend on no other axis
            index = [x if j == k else x.flat[0] for j, x in enumerate(index)]
        weights = np.moveaxis(self.cells.weights[k][:, *index], 0, -1)
        is_face = weights[..., :2] != 0
        sides = np.where(is_face, [-0.5, 0.5], (is_face @ [-0.5, 0.5])[..., None])
        return np.rint(self.positions[k])[..., None] + sides, weights

    def _high_order(self, k: int) -> tuple[Array, Array]:
        faces, weights = self._flux(k, 1, False)
        return faces, np.concatenate([weights, np.zeros_like(weights[..., :1])], axis=-1)

    def _difference(self, k: int) -> tuple[Array, Array]:
        """The positions of the faces along axis k, shape (rows..., points); and their weights, then the wall's."""
        if k not in self._faces:
            self._faces[k] = self._second_order(k) if self.axes[k].accuracy <= 2 else self._high_order(k)
        return self._faces[k]

    def _at_nodes(self, node: Point, face: Point) -> tuple[Array, Array]:
        """The position of one of the nodes from which a face takes its flux, and its weight."""
        k, order, point = node
        if (key := (k, order, face[2])) not in self._nodes:
            at = self._difference(k)[0][..., face[2]]
            if order:
                rule = Rule(order, order + 1, face_points(order, self.axes[k].accuracy))
            else:
                width = self.upwind[k].accuracy
                against = -1 if self.upwind[k].scheme == "backward" else 1
                rule = Rule(0, 1, width, against * width / 2)
                at = np.nextafter(at, at + against)  # a stencil grows from the nearest node
            along, lattice = (0, lattice_of([self.axes[k]])) if self.is_box else (k, self.grid.lattice)
            places = at.reshape(-1, 1)
            if not self.is_box:
                places = table_of([at if j == k else np.floor(x) for j, x in enumerate(self.positions)])
            rules = [rule if j == along else Rule(0, 1, 1) for j in range(places.shape[1])]
            columns, weights, _ = stencils(lattice, rules, places)
            columns = np.where(weights == 0, columns[:, :1], columns)
            columns = columns if self.grid.mask is None else np.flatnonzero(self.grid.mask)[columns]
            nodes = np.unravel_index(columns, tuple(lattice.shape))[along].astype(float)
            nodes = np.where(weights.any(axis=1, keepdims=True), nodes, np.rint(places[:, along, None]))
            padding = ((0, 0), (0, rule.width - weights.shape[1]))
            shape = (*at.shape, rule.width)
            self._nodes[key] = np.pad(nodes, padding, "edge").reshape(shape), np.pad(weights, padding).reshape(shape)
        return self._nodes[key][0][..., point], self._nodes[key][1][..., point]

    def _positions(self, site: Site) -> list[Array]:
        positions = super()._positions(tuple(point for point in site if point[0] not in self.cells.reach))
        for k in self.cells.reach:
            match [point for point in site if point[0] == k]:
                case [node, face]:
                    positions[k] = self._at_nodes(node, face)[0]
                case [(_, _, point)]:
                    positions[k] = (
                        self._index()[k].astype(float) if point == WALL else self._difference(k)[0][..., point]
                    )
        return positions

    def cell(self, atom: Atom, k: int) -> tuple[Array, Array] | None:
        return None if any(point[:2] == (k, 0) for point in atom.site) else super().cell(atom, k)

    def flux_weight(self, atom: Atom) -> Array:
        k, _, point = atom.site[0]
        if k not in self.cells.reach:
            return super().flux_weight(atom)
        if len(atom.site) > 1:
            return self._at_nodes(*atom.site)[1]
        return self._difference(k)[1][..., -1 if point == WALL else point]


class WallRows(CellRows):
    """The balances of the cells at these `nodes` of the boundary, which set a `field`.

    `faces` has, by axis, the coordinates that the condition on that wall fixes. At a `pole`, coefficients are
    read just inside.
    """

    def __init__(
        self,
        rows: GridRows,
        form: Form,
        cells: Cells,
        nodes: Array,
        field: str,
        lines: Mapping[int, Array],
        faces: Mapping[int, Mapping[str, float]],
        pole: Pole | None,
    ) -> None:
        super().__init__(rows, form, cells)
        self.field = field
        self.faces = faces
        self.pole = pole
        spans = [np.unique(index) for index in np.nonzero(nodes)]
        self.is_box = self.grid.mask is None and bool(nodes[tuple(slice(s[0], s[-1] + 1) for s in spans)].all())
        positions = np.ix_(*(lines[k] if k in lines else cells.centres(k, span) for k, span in enumerate(spans)))
        self.shape = np.broadcast_shapes(*(x.shape for x in positions))
        if not self.is_box:
            chosen = np.broadcast_to(nodes[np.ix_(*spans)], self.shape)
            positions = tuple(np.broadcast_to(x, self.shape)[chosen] for x in positions)
            self.shape = positions[0].shape
        self.positions = list(positions)

    def _index(self) -> list[Array]:
        """A merged cell has its row between two nodes, and the outer one stands for it."""
        index = super()._index()
        for k in (k for k, nodes in self.cells.reach.items() if nodes > 1):
            x = self.positions[k]
            index[k] = np.where(x < self.axes[k].steps / 2, np.floor(x), np.ceil(x)).astype(int)
        return index

    def _second_order(self, k: int) -> tuple[Array, Array]:
        """The centre of a disc or a ball has no volume. The flux through its face is the share of the next face's that
        the volume within it takes, so the next cell reaches to the centre."""
        pole = self.pole
        if pole is None or pole.axis != k or not pole.is_steady:
            return super()._second_order(k)
        axis = self.axes[k]
        faces = np.abs(pole.end * axis.steps - np.arange(2) - 0.5)
        near, far = axis.coordinate(faces) - axis.ends[-pole.end]
        weights = np.array([1, -((near / far) ** (pole.power + 1)), 0]) / near
        return np.broadcast_to(faces, (*self.positions[k].shape, 2)), np.broadcast_to(
            weights, (*self.positions[k].shape, 3)
        )

    def _high_order(self, k: int) -> tuple[Array, Array]:
        """The difference over the wall and the faces nearest to it."""
        if not self.cells.side(k)[*self._index()].any():
            return super()._high_order(k)
        axis = self.axes[k]
        points = flux_points(1, axis.accuracy)
        faces = np.minimum(np.arange(points), points - 2) + 0.5
        faces = np.array([faces, axis.steps - faces])
        weights = np.zeros((2, points + 1))
        for end, wall in enumerate((axis.start, axis.stop)):
            offsets = np.append(axis.coordinate(faces[end, :-1]), wall) - wall
            weights[end, [*range(points - 1), -1]] = difference_weights(offsets / offsets[0], 1)[:, 1] / offsets[0]
        ends = (self.positions[k] > 0).astype(int)
        return faces[ends], weights[ends]

    def _face_of(self, atom: Atom) -> Mapping[str, float]:
        return next((self.faces.get(k, {}) for k, _, point in atom.site if point == WALL), {})

    def points(self, atom: Atom) -> Points:
        points = dict(super().points(atom))
        if (pole := self.pole) is not None and not atom.side:
            axis, name = self.axes[pole.axis], self.grid.axes[pole.axis]
            is_on_pole = self._positions(atom.site)[pole.axis] == pole.end * axis.steps
            at = axis.ends[-pole.end] if atom.outer(pole.axis) else pole.inside
            points[name] = np.where(is_on_pole, at, points[name])
        return points

    def flux_weight(self, atom: Atom) -> Array:
        if atom.name != DEPTH:
            return super().flux_weight(atom)
        weights = [np.abs(self._difference(k)[1]) for k in self.cells.reach]
        walls = sum(one[..., -1] for one in weights if one[..., -1].any())
        depth = np.reciprocal(walls if np.all(walls) else sum(one.sum(axis=-1) for one in weights))
        if (pole := self.pole) is not None and (self.grid.axes[pole.axis], pole.end) in self.singular:
            return np.full_like(depth, abs(pole.inside - self.axes[pole.axis].ends[-pole.end]))
        return depth
