"""The paper's heat problem: 50 noisy points of a field with 8020 coefficients."""

import time

import numpy as np

from pilr import PILR, gallery

if __name__ == "__main__":
    problem = gallery.heat(n_t=400, n_x=20)
    variety, (X, y, truth) = problem.variety, problem.draw(50, noise=0.1, random_state=0)
    print(f"d = {variety.n_coefficients}, d_V = {variety.dimension().value}, n = {len(y)}, noise 0.1")
    nodes = variety.basis.nodes
    ridge = PILR(variety, xi=np.logspace(-9, -2, 8), nu=0)
    for name, model in [("ridge", ridge), ("PILR", PILR(variety))]:
        model.fit(X, y)  # the first fit may compile kernels
        start = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start
        error = np.mean((model.predict(nodes) - truth(nodes)) ** 2)
        print(f"{name:5}  mean squared error {error:.2g}, tuned and fitted in {1e3 * seconds:.0f} ms")
