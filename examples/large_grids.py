"""The heat problem from d = 10^4 to 10^6: the error follows d_V and the data, and the time barely follows d."""

import time

import numpy as np

from pilr import PILR, gallery

if __name__ == "__main__":
    print(f"{'d':>9} {'d_V':>4} {'error':>9} {'seconds':>8}  route")
    for n_t, n_x in [(500, 20), (1000, 30), (2000, 50), (4500, 70), (10000, 100)]:
        problem = gallery.heat(n_t, n_x)
        X, y, truth = problem.draw(200, random_state=0)
        start = time.perf_counter()
        dimension, model = problem.variety.dimension(), PILR(problem.variety).fit(X, y)
        seconds = time.perf_counter() - start
        probes = np.random.default_rng(1).uniform((0, -1), (1, 1), (5000, 2))
        error = np.mean((model.predict(probes) - truth(probes)) ** 2)
        print(f"{problem.variety.n_coefficients:9} {dimension.value:4} {error:9.2e} {seconds:8.2f}  {model.solver_}")
