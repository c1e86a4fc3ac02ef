"""An experiment's results as a table and as pictures."""

from pathlib import Path
from typing import Any

import numpy as np

from pilr import plot
from pilr.paper.experiments import Cell
from pilr.paper.protocol import METHODS, fits

LABELS = {"ridge": "ridge", "paper": "paper's protocol", "default": "pilr's default"}


def _printed(row: dict[str, Any], key: str) -> str:
    values = (row[f"printed_{key}"], row.get(f"printed_{key}_std"))
    return " ± ".join(f"{value:g}" for value in values if value is not None)


def _measured(errors: list[float]) -> str:
    """The mean and the sample standard deviation, which one seed does not have."""
    return f"{np.mean(errors):.3g}" + (f" ± {np.std(errors, ddof=1):.2g}" if len(errors) > 1 else "")


def _entries(row: dict[str, Any]) -> dict[str, str]:
    return {
        "problem": row["group"].split(",")[0],
        **{key: str(row[key]) for key in ("n", "d", "d_V")},
        "printed d_V": _printed(row, "dimension"),
        "printed ridge": _printed(row, "ridge"),
        "printed PILR": _printed(row, "pilr"),
        **{LABELS[m]: f"{_measured(row[f'{m}_noisy'])} ({np.mean(row[f'{m}_clean']):.2g})" for m in METHODS},
        "printed approximation": _printed(row, "approximation"),
        "approximation": _measured(row["approximation"]) if "approximation" in row else "",
    }


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown, without empty columns. Our errors are the mean ± the standard deviation over the seeds against noisy
    targets, and then, in brackets, the mean against clean ones."""
    entries = [_entries(row) for row in rows]
    lines = [list(entries[0]), *(list(entry.values()) for entry in entries)]
    columns = [column for column in zip(*lines) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in (column[0], "", *column[1:])] for column in columns]
    return "\n".join(
        "|" + "|".join("-" * (len(t) + 2) if k == 1 else f" {t} " for t in line) + "|"
        for k, line in enumerate(zip(*padded))
    )


def _prediction(figure: Any) -> None:
    """Figure 1(c): 33 functions and 20 points."""
    models, X, y, truth = fits(Cell("", "oscillator", (("modes", 16),), 20), 0)
    t = np.linspace(0, 2 * np.pi, 400)[:, None]
    ax = figure.subplots()
    for name in ("ridge", "paper"):
        ax.plot(t, models[name].predict(t), label=LABELS[name], linewidth=1)
    ax.plot(t, truth(t), "k--", label="solution", linewidth=1)
    plot.fit(models["default"], X, y, ax, label=LABELS["default"])
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def pictures(name: str, rows: list[dict[str, Any]], folder: Path) -> None:
    """Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure

    groups = list(dict.fromkeys(row["group"] for row in rows))
    across = 3 if len(groups) == 6 else min(len(groups), 2)
    figure = Figure((4 * across, 3.2 * len(groups) / across), layout="constrained")
    key = "d_V" if any(row["dropped"] for row in rows) else "d"
    for group, ax in zip(groups, figure.subplots(len(groups) // across, across, squeeze=False).flat):
        own = [row for row in rows if row["group"] == group]
        series = {LABELS[m]: [row[f"{m}_clean"] for row in own] for m in METHODS}
        plot.errors([row[key] for row in own], series, key, ax, band="std")
        ax.set(title=group, ylabel="error against the clean field")
        ax.get_legend().remove()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(folder / f"{name}.png", dpi=100)
    if name == "figure1":
        _prediction(figure := Figure((8, 3.2), layout="constrained"))
        figure.savefig(folder / "figure1c.png", dpi=100)
