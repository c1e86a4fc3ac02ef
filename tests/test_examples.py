"""The measured data sets, through the examples."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from pilr import AccuracyWarning

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.slow
def test_soil(data):
    errors, interpolated = example("soil")["errors"](data / "soil_temperature.csv")
    assert np.mean(errors) <= 0.22 and np.mean(interpolated) > 0.3


def test_pendulum(data):
    with pytest.warns(AccuracyWarning, match="contradict"):  # a real bearing has dry friction too
        found = example("pendulum")["fit"](data / "pendulum.csv").params_
    assert found == {"a": pytest.approx(64.072, rel=0.002), "b": pytest.approx(0.0572, rel=0.1)}


def test_lynx_and_hare(data):
    found = example("lynx_hare")["fit"](data / "lynx_hare.csv").params_
    assert found == pytest.approx({"a": 0.4812, "b": 0.02483, "c": 0.9260, "d": 0.02753}, rel=0.01)


def test_the_wave_problems_are_set_up(data):
    """The fits are benchmarks."""
    waves = example("waves")
    for name, size in (("kdv", 201 * 128), ("burgers", 100 * 1021)):
        variety, X, y, _ = waves["problem"](name, data / waves["FILES"][name], 0)
        assert variety.design(X).shape == (len(y), size)


@pytest.mark.filterwarnings("ignore:the grid is too coarse", "ignore:.*zigzags")  # it is small, to be quick
def test_the_flow_gives_its_viscosity_and_its_pressure(tmp_path):
    flow = example("flow")
    truth = flow["true_flow"]()
    model, *readings = flow["fit"](truth, steps=12, readings=1500)
    assert abs(model.params_["nu"] - flow["VISCOSITY"]) < 3 * model.params_std_["nu"] < 0.01
    nodes = model.variety.basis.nodes
    errors = (model.predict(nodes, quantity="p") - truth(nodes)[:, 2]).reshape(13, -1)
    assert errors.std(axis=1).mean() < 0.15 * truth(nodes)[:, 2].reshape(13, -1).std(axis=1).mean()
    flow["draw"](tmp_path / "flow.png", truth, model, *readings)
    assert (tmp_path / "flow.png").stat().st_size > 10_000


def test_demo(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    assert "d = 8020, d_V = 20" in capsys.readouterr().out


def test_the_aquifer_is_mapped(tmp_path):
    aquifer = example("aquifer")
    model = aquifer["fit"](*aquifer["readings"]())
    places = np.meshgrid(np.linspace(0, 1400, 30), np.linspace(0, 800, 20))
    truth = aquifer["true_map"](*places)
    assert np.std(model.params_["m"](*places) - truth) < 0.4 * truth.std()
    aquifer["draw"](tmp_path / "aquifer.png", model)
    assert (tmp_path / "aquifer.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_equation_of_two_solitons_is_found():
    assert example("discover")["discover"]().params_ == pytest.approx({"c5": -6, "c9": -1}, 0.05)
