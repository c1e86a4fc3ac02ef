"""An experiment's results as a table and as pictures."""

from pathlib import Path
from typing import Any

import numpy as np

from pilr import plot
from pilr.paper.experiments import Cell
from pilr.paper.protocol import METHODS, fits

LABELS = {"ridge": "ridge", "paper": "paper's protocol", "default": "pilr's default"}


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown. Our errors are means over the seeds, against noisy targets and then, in brackets, clean ones."""

    def shown(value: float | None) -> str:
        return "" if value is None else f"{value:g}"

    lines = [["problem", "n", "d", "d_V", "printed d_V", "printed ridge", "printed PILR", *LABELS.values()]]
    for row in rows:
        printed = [shown(row[f"printed_{key}"]) for key in ("dimension", "ridge", "pilr")]
        ours = [f"{np.mean(row[f'{m}_noisy']):.3g} ({np.mean(row[f'{m}_clean']):.2g})" for m in METHODS]
        lines.append([row["group"].split(",")[0], *(str(row[key]) for key in ("n", "d", "d_V")), *printed, *ours])
    if "approximation" in rows[0]:
        for line, text in zip(lines, ["approximation", *(f"{np.mean(row['approximation']):.3g}" for row in rows)]):
            line.append(text)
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
        plot.errors(
            [row[key] for row in own], {LABELS[m]: [row[f"{m}_clean"] for row in own] for m in METHODS}, key, ax
        )
        ax.set(title=group, ylabel="error against the clean field")
        ax.get_legend().remove()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(folder / f"{name}.png", dpi=100)
    if name == "figure1":
        _prediction(figure := Figure((8, 3.2), layout="constrained"))
        figure.savefig(folder / "figure1c.png", dpi=100)
