"""Hand-written adjoints in SciPy, for a function on a square. They are told the noise, the prior and the number of
modes, and give no error bars."""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
from scipy.sparse.linalg import splu


class Prior:
    """A Matérn process as the smoothest cosines of a box half as long again, with amplitudes of the variance 1."""

    def __init__(self, length, mean, std, scale, order, modes):
        self.length, self.mean, self.count = length, mean, int(np.sqrt(4 * modes / np.pi)) + 2
        squares = np.add.outer(*[(np.arange(self.count) * np.pi / (1.5 * length) * scale) ** 2] * 2).ravel()
        self.kept = np.unravel_index(squares.argsort(kind="stable")[:modes], (self.count,) * 2)
        spectrum = (1 + np.sort(squares)[:modes] / (2 * order)) ** -(order + 1.0)
        self.sizes = std * np.sqrt(spectrum / spectrum.sum())
        self.sizes[0] = 10 * std

    def waves(self, x):
        index = np.arange(self.count)
        return np.where(index, 2**0.5, 1) * np.cos(np.outer(x / self.length + 0.25, index) * np.pi / 1.5)

    def on_grid(self, nodes, z):
        amplitudes = np.zeros((self.count, self.count))
        amplitudes[self.kept] = self.sizes * z
        return self.mean + self.waves(nodes) @ amplitudes @ self.waves(nodes).T

    def adjoint(self, nodes, slopes):
        return self.sizes * (self.waves(nodes).T @ slopes @ self.waves(nodes))[..., *self.kept]

    def function(self, z):
        return lambda x, y: (
            self.mean + self.waves(x)[:, self.kept[0]] * self.waves(y)[:, self.kept[1]] @ (self.sizes * z)
        )


def cubic(nodes, x):
    """Interpolation between even nodes."""
    place = (x - nodes[0]) / (nodes[1] - nodes[0])
    first = np.clip(place.astype(int) - 1, 0, len(nodes) - 4)
    table = np.zeros((len(x), len(nodes)))
    for j in range(4):
        table[np.arange(len(x)), first + j] = np.prod([(place - first - k) / (j - k) for k in range(4) if k != j], 0)
    return table


def reader(nodes, places):
    x, y = (sp.csr_array(cubic(nodes, along)) for along in places.T)
    ones = np.ones((1, len(nodes)))
    return sp.csr_array(sp.kron(x, ones).multiply(sp.kron(ones, y)))


class Diffusion:
    """-div(exp(m) grad u) = each of some sources, by finite volumes. The `values` are those on the edges at the ends of
    x, and then of y; nothing passes the others. One factor serves every source and every adjoint."""

    def __init__(self, length, cells, sources, places, values):
        self.nodes, index = (np.arange(cells) + 0.5) * length / cells, np.arange(cells**2).reshape(cells, cells)
        i, j = np.r_[index[:-1].ravel(), index[:, :-1].ravel()], np.r_[index[1:].ravel(), index[:, 1:].ravel()]
        edge = np.ravel([index[0], index[-1], index[:, 0], index[:, -1]][: len(values)])
        faces = np.r_[np.arange(len(i)), np.arange(len(i) + len(edge))]
        self.differences = sp.csr_array(
            (np.r_[-np.ones(len(i)), np.ones(len(i) + len(edge))], (faces, np.r_[j, i, edge]))
        )
        self.sides = abs(self.differences).sum(axis=1)
        self.means = sp.csr_array(sp.diags_array(1 / self.sides) @ abs(self.differences))
        self.given = np.r_[np.zeros(len(i)), np.repeat(values, cells)][:, None]
        self.sources = np.reshape(sources(self.nodes[:, None], self.nodes), (-1, cells**2)).T * (length / cells) ** 2
        self.reader = reader(self.nodes, places)

    def readings(self, m):
        G, links = self.differences, 2 / self.sides * np.exp(self.means @ m.ravel().clip(-30, 30))
        self.factor = splu(sp.csc_array(G.T @ sp.diags_array(links) @ G), permc_spec="MMD_AT_PLUS_A")
        u = self.factor.solve(self.sources + G.T @ (links[:, None] * self.given))
        self.fluxes = links[:, None] * (G @ u - self.given)
        return (self.reader @ u).T.ravel()

    def jacobian(self, prior):
        """At the last m, by rows or by columns."""
        G, cells = self.differences, len(self.nodes)
        slopes = [-(G.T @ sp.diags_array(flux) @ self.means) for flux in self.fluxes.T]
        if self.reader.shape[0] < len(prior.sizes):
            adjoints = self.factor.solve(self.reader.T.toarray())
            return np.vstack([prior.adjoint(self.nodes, (S.T @ adjoints).T.reshape(-1, cells, cells)) for S in slopes])
        x, y = (prior.waves(self.nodes)[:, index] for index in prior.kept)
        modes = (x[:, None] * y * prior.sizes).reshape(cells**2, -1)
        return np.vstack([self.reader @ self.factor.solve(S @ modes) for S in slopes])


def gauss_newton(model, prior, y, noise):
    """With a line search. The readings are trusted by degrees, and it ends at a step of one standard error."""
    z = np.zeros(len(prior.sizes))
    residual = model.readings(prior.on_grid(model.nodes, z)) - y
    for _ in range(100):
        trusted = max(noise, np.sqrt(np.mean(residual**2)) / 8)
        J = model.jacobian(prior) / trusted
        if len(J) < len(z):
            step = J.T @ scipy.linalg.solve(J @ J.T + np.eye(len(J)), J @ z - residual / trusted, assume_a="pos") - z
        else:
            step = -scipy.linalg.solve(J.T @ J + np.eye(len(z)), J.T @ residual / trusted + z, assume_a="pos")
        if trusted == noise and step @ step + np.sum((J @ step) ** 2) < 1:
            break
        for length in 0.5 ** np.arange(10):
            other = model.readings(prior.on_grid(model.nodes, trial := z + length * step)) - y
            if (other @ other - residual @ residual) / trusted**2 < z @ z - trial @ trial:
                break
        z, residual = trial, other
    return prior.function(z)


def quasi_newton(model, prior, y, noise):
    """L-BFGS, until ten steps gain under 1 in twice the log posterior."""
    merits = []

    def merit(z):
        residual = (model.readings(prior.on_grid(model.nodes, z)) - y) / noise
        return residual @ residual + z @ z, 2 * (prior.adjoint(model.nodes, model.adjoint(residual / noise)) + z)

    def stop(intermediate_result):
        merits.append(intermediate_result.fun)
        if len(merits) > 10 and merits[-11] - merits[-1] < 1:
            raise StopIteration

    options = {"maxcor": 100, "ftol": 0, "gtol": 0, "maxiter": 1000}
    found = scipy.optimize.minimize(merit, 0 * prior.sizes, method="L-BFGS-B", jac=True, callback=stop, options=options)
    return prior.function(found.x)


class Waves:
    """u_tt = c² (u_xx + u_yy) + a pulse at each shot, by leapfrog steps at the fourth order in space, for 0.8 s. All
    the shots go at once, in single precision."""

    def __init__(self, steps, shots, receivers):
        self.nodes, self.steps, self.dt = np.linspace(0, 1000, steps + 1)[1:-1], 5 * steps, 0.8 / (5 * steps)
        line = sp.diags_array([-1, 16, -30, 16, -1], offsets=range(-2, 3), shape=(steps - 1,) * 2, dtype=float).tolil()
        line[0, 0] = line[-1, -1] = -29
        self.laplacian = sp.csr_array(sp.kronsum(line, line) / 12 * (steps / 1000) ** 2, dtype="f4")
        x = self.nodes[:, None]
        shapes = [1e3 * np.exp(-((x - a) ** 2 + (self.nodes - b) ** 2) / 3200).ravel() for a, b in shots]
        self.shapes, self.reader = np.column_stack(shapes).astype("f4"), reader(self.nodes, receivers).astype("f4")
        q = (5 * np.pi * (np.arange(self.steps) * self.dt - 0.2)) ** 2
        self.pulse = ((1 - 2 * q) * np.exp(-q) * self.dt**2).astype("f4")

    def readings(self, c):
        self.c, self.bends = c, []
        u, v, traces, squares = 0 * self.shapes, 0 * self.shapes, [], (c.reshape(-1, 1) * self.dt).astype("f4") ** 2
        for step, pulse in enumerate(self.pulse, 1):
            self.bends.append(self.laplacian @ u)
            v += squares * self.bends[-1] + pulse * self.shapes
            u += v
            traces += [self.reader @ u] if step % (self.steps // 40) == 0 else []
        return np.transpose(traces, (2, 0, 1)).ravel().astype(float)

    def adjoint(self, cotangents):
        cotangents = cotangents.reshape(self.shapes.shape[1], 40, -1).transpose(1, 2, 0).astype("f4")
        (by_u, by_v, total), squares = np.zeros((3, *self.shapes.shape), "f4"), (self.c.reshape(-1, 1) * self.dt) ** 2
        squares = squares.astype("f4")
        for step in range(self.steps, 0, -1):
            if step % (self.steps // 40) == 0:
                by_u += self.reader.T @ cotangents[step // (self.steps // 40) - 1]
            by_v += by_u
            total += by_v * self.bends[step - 1]
            by_u += self.laplacian @ (squares * by_v)
        return total.sum(axis=1).reshape(self.c.shape) * 2 * self.c * self.dt**2


class Block:
    """Heat in an insulated block of steel with a flux through its top, for 4 s, by finite volumes and second-order
    backward steps. One factor serves every step, forwards and back."""

    def __init__(self, steps, depths, levels, pixels):
        def line(x):
            differences = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(len(x) - 1, len(x)))
            widths = np.diff(np.r_[x[0], (x[1:] + x[:-1]) / 2, x[-1]])
            return widths, differences.T @ sp.diags_array(15 / np.diff(x)) @ differences

        self.nodes, self.levels, self.table = (
            np.linspace(0, 0.04, steps + 1),
            levels,
            cubic(np.linspace(0, 0.04, steps + 1), pixels),
        )
        (width, across), (depth, down) = line(self.nodes), line(depths)
        self.areas, plane = np.kron(width, width), sp.kron(across, sp.diags_array(width))
        plane += sp.kron(sp.diags_array(width), across)
        self.heats = 3.9e6 * np.kron(depth, self.areas) * levels / 4
        stiffness = sp.kron(down, sp.diags_array(self.areas)) + sp.kron(sp.diags_array(depth), plane)
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        self.factor = splu(sp.csc_array(stiffness + sp.diags_array(1.5 * self.heats)), **options)

    def _stepped(self, sources):
        before = now = 0 * self.heats
        for source in sources:
            side = self.heats * (2 * now - before / 2)
            side[: len(self.areas)] += source
            before, now = now, self.factor.solve(side)
            yield now[: len(self.areas)]

    def readings(self, q):
        """The first step takes half as much again, which makes up for its start from rest."""
        tops = list(self._stepped(q.ravel() * self.areas * (1.5 if level == 0 else 1) for level in range(self.levels)))
        frames = np.reshape(tops[self.levels // 20 - 1 :: self.levels // 20], (20, *q.shape))
        return 293 + (self.table @ frames @ self.table.T).ravel()

    def adjoint(self, cotangents):
        sources = np.zeros((self.levels, len(self.areas)))
        frames = cotangents.reshape(20, len(self.table), -1)
        sources[self.levels // 20 - 1 :: self.levels // 20] = (self.table.T @ frames @ self.table).reshape(20, -1)
        tops = list(self._stepped(sources[::-1]))
        return ((sum(tops) + tops[-1] / 2) * self.areas).reshape(len(self.nodes), -1)
