"""The paper's claims, on reduced runs."""

import io
import json
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from pilr import PILR, cli, gallery, plot
from pilr.paper import EXPERIMENTS, protocol, report, run


def means(cells, key, seeds=4):
    rows = run(cells, seeds)
    return [[np.mean(row[one]) for row in rows] for one in key.split()]


def test_every_printed_dimension():
    cells = [cell for name in ("table1", "table2", "fewer-trials") for cell in EXPERIMENTS[name]]
    varieties = [protocol.variety_of(cell, 0) for cell in cells]
    assert [v.dimension().value for v in varieties] == [cell.printed_dimension for cell in cells]
    assert [v.n_coefficients for v in varieties] == [100, 200, 100, 200, 4010, 8020, 2010, 4020] + [100] * 6 + [
        4010
    ] * 3 + [2010] * 3


@pytest.mark.parametrize("name", ["figure1", "figure2"])
def test_the_error_stays_flat_in_d_while_that_of_ridge_rises(name):
    cells = [cell for cell in EXPERIMENTS[name] if cell.group == "oscillator, n = 20"]
    ridge, paper, default = means(cells, "ridge_clean paper_clean default_clean")
    assert ridge[-1] > 20 * ridge[0] and paper[-1] < 3 * paper[0] and default[-1] < 1.01 * default[0]


def test_the_error_rises_with_d_V():
    (errors,) = means(EXPERIMENTS["table1"][:1] + EXPERIMENTS["fewer-trials"][:3], "paper_clean", 8)
    assert errors == sorted(errors)


def test_approximation_error_dominates_a_basis_without_the_solution():
    for total, approximation in zip(
        *means([cell._replace(n=100) for cell in EXPERIMENTS["misspecified"]], "paper_clean approximation")
    ):
        assert 0.8 * total < approximation <= total


def test_without_the_solution_in_the_basis_the_default_predicts_about_zero():
    for row in run(EXPERIMENTS["misspecified"], 10):
        shares = np.divide(row["default_square"], row["clean_square"])
        assert np.count_nonzero(shares < 1e-12) >= 8
        assert np.mean(row["default_clean"]) == pytest.approx(np.mean(row["clean_square"]), rel=0.05)


def test_the_table_has_the_printed_deviations_and_ours():
    errors = {f"{m}_{kind}": [1.0, 2.0, 6.0] for m in protocol.METHODS for kind in ("noisy", "clean")}
    row = EXPERIMENTS["table2"][1]._asdict() | {"d": 8020, "d_V": 20}
    entries = [entry.strip() for entry in report.table([row | errors]).splitlines()[2].split("|")]
    assert entries[6:-1] == ["2.14 ± 0.57", "0.79 ± 0.16", *["3 ± 2.6 (3)"] * 3]
    assert "| 1 (1) " in report.table([row | {key: values[:1] for key, values in errors.items()}])


def test_the_command_on_a_terminal_that_has_only_ascii(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    cli.main(["reproduce", "misspecified", "--out", str(tmp_path), "--seeds", "1", "--jobs", "1"])
    assert b"1.435+/-0.646" in out.buffer.getvalue()


def test_the_default_is_no_worse_than_the_protocol():
    paper, default = means(EXPERIMENTS["table1"][::2] + EXPERIMENTS["table2"][:1], "paper_clean default_clean")
    assert all(np.less_equal(default, paper))


@pytest.mark.parametrize("has_matplotlib", [True, False])
def test_the_command(has_matplotlib, tmp_path, capsys, monkeypatch):
    if not has_matplotlib:
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    cli.main(["reproduce", "misspecified", "--out", str(tmp_path / "new"), "--seeds", "2", "--jobs", "1"])
    assert "1.435 ± 0.646" in capsys.readouterr().out
    assert (tmp_path / "new" / "misspecified.png").exists() == has_matplotlib
    assert [cell["d"] for cell in json.loads((tmp_path / "new" / "misspecified.json").read_text())["cells"]] == [17, 33]


def test_plots_draw_what_they_are_given():
    def axes():
        return Figure().subplots()

    X, y, _ = (problem := gallery.heat(30, 6)).draw(30, random_state=0)
    model = PILR(problem.variety).fit(X, y)
    x, curve = plot.fit(model, X, y, axes(), at={"t": 0.5}).lines[0].get_data()
    assert np.allclose(curve, model.predict({"t": 0.5, "x": x}))
    assert np.allclose(plot.fit(model, X, y, axes()).collections[-1].get_offsets(), X)
    assert plot.singular_values(gallery.oscillator(8).variety, axes()).get_title() == "rank 15"
    assert np.allclose(plot.singular_values(np.diag([3.0, 2, 0]), axes()).lines[0].get_ydata(), [3, 2])
    assert np.allclose(plot.errors([1, 2], {"a": [[1, 3], [2, 4]]}, "n", axes()).lines[0].get_ydata(), [2, 3])
    band = plot.errors([1], {"a": [[1, 1, 1, 9]]}, "n", axes(), band="std").collections[0].get_paths()[0].vertices
    assert np.allclose([band[:, 1].min(), band[:, 1].max()], [1, 7])
