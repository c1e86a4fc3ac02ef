"""The picture of time against size, from the results of a run."""

from collections import defaultdict

from .cases import CASES

#: For each panel, its axis and the work whose contenders it shows.
PANELS = {
    "Exact heat fit, 200 readings": ("coefficients", {"heat fit, nu = inf": ["CHOLMOD", "FFT"]}),
    "Nonlinear fits that tune themselves": (
        "coefficients",
        {"viscous wave, 1000 readings": [], "fronts in the plane": ["JAX"]},
    ),
    "Rank of a square matrix": ("columns", {"rank, square, nullity 20": ["geqp3"]}),
}


def draw(times, path):
    from matplotlib.figure import Figure

    figure = Figure((11, 3.4), layout="constrained")
    for ax, (title, (size, works)) in zip(figure.subplots(1, len(PANELS)), PANELS.items()):
        lines = defaultdict(list)
        for name, case in CASES.items():
            for who in ["pilr", *works[case.work]] if case.work in works else []:
                if f"{name}: {who}" in times:
                    label = who if len(works) == 1 else f"{who}, {case.work.partition(',')[0]}"
                    lines[label].append((case.size, times[f"{name}: {who}"]))
        for label, points in lines.items():
            ax.loglog(*zip(*sorted(points)), "o-" if label.startswith("pilr") else "s--", label=label)
        ax.set(title=title, xlabel=size, ylabel="seconds")
        ax.grid(alpha=0.3)
        ax.margins(y=0.15)
        ax.legend(loc="upper left", fontsize="small")
    figure.savefig(path, dpi=90)
