"""The Ax plug-in, against the real library."""

import math

import numpy as np
import pytest
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig

from gpytorch_degp.ax import complete_trial, use_gradients

pytestmark = pytest.mark.filterwarnings("ignore")


def simulate(point):
    """Under the limit, the cost is least at rate = 1e-3 and size = 4, where it is 3."""
    log, size = math.log10(point["rate"]), point["size"]
    cost = 2 + (log + 3) ** 2 + (size - 5) ** 2 + (point.get("kind") == "b")
    slopes = {"rate": 2 * (log + 3) / point["rate"] / math.log(10), "size": 2 * (size - 5)}
    return {"cost": cost, "mass": size**2}, {"cost": slopes, "mass": {"size": 2 * size, "rate": 0}}


def client_for(*others, constraints=None, budget=5):
    client = Client(random_seed=0)
    rate = RangeParameterConfig("rate", (1e-5, 1e-2), "float", scaling="log")
    client.configure_experiment([rate, RangeParameterConfig("size", (2, 7), "float"), *others])
    client.configure_optimization("-cost", constraints)
    use_gradients(client, initialization_budget=budget, initialization_random_seed=0)
    return client


def run(client, trials):
    for _ in range(trials):
        ((index, point),) = client.get_next_trials(1).items()
        complete_trial(client, index, *simulate(point))


def test_a_constrained_search_on_a_logarithmic_scale_goes_on_from_a_file(tmp_path):
    run(client := client_for(constraints=["mass <= 16"]), 6)
    client.save_to_json_file(path := str(tmp_path / "client.json"))
    run(client := Client.load_from_json_file(path), 2)
    point, *_ = client.get_best_parameterization(use_model_predictions=False)
    assert simulate(point)[0]["cost"] == pytest.approx(3, abs=0.05) and point["size"] <= 4
    assert client.get_best_parameterization()[1]["cost"][0] == pytest.approx(3, abs=0.05)
    (far,) = client.predict([{"rate": 1e-4, "size": 6.9}])
    assert far["mass"][0] == pytest.approx(6.9**2, rel=1e-3)


def test_predictions_are_in_raw_units_and_have_the_given_slopes():
    run(client := client_for(ChoiceParameterConfig("kind", ["a", "b", "c"], "str", False)), 6)
    point = client._experiment.trials[0].arm.parameters
    for name, step in ("rate", 1e-2 * point["rate"]), ("size", 1e-2):
        down, up = client.predict([point | {name: point[name] + s} for s in (-step, step)])
        slope = (up["cost"][0] - down["cost"][0]) / (2 * step)
        np.testing.assert_allclose(slope, simulate(point)[1]["cost"][name], rtol=0.01)


@pytest.mark.parametrize("gradients", [{"cost": {"width": 1}}, {"mass": {}}, {"cost": [1, 2]}])
def test_gradients_that_fit_nothing_are_refused_and_the_trial_stays_open(gradients):
    (index,) = (client := client_for()).get_next_trials(1)
    with pytest.raises(ValueError, match="gradients has"):
        complete_trial(client, index, {"cost": 1.0}, gradients)
    assert complete_trial(client, index, {"cost": 1.0}, {}).is_completed
