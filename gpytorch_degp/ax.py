"""Gradients in the trials of an Ax `Client`. It needs the `ax` extra."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from ax.adapter.data_utils import ExperimentData
from ax.adapter.registry import MBM_X_trans
from ax.adapter.transforms.base import Transform
from ax.adapter.transforms.derelativize import Derelativize
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.api.client import Client
from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct
from ax.core.observation import Observation, ObservationData, ObservationFeatures
from ax.core.parameter import ParameterType, RangeParameter
from ax.generators.torch.botorch_modular.utils import ModelConfig, fit_botorch_model
from ax.storage.botorch_modular_registry import register_model
from ax.storage.transform_registry import register_transform
from botorch.utils.datasets import SupervisedDataset

from .fitting import fit
from .models import DerivativeGP

__all__ = ["complete_trial", "use_gradients"]

KEY = "gradients"  # in a trial's metadata, which Ax saves with it
STEP = 1e-6  # relative; Ax's transforms are not written in torch, so they get central differences


def use_gradients(client: Client, **options: Any) -> None:
    """Make the client model each metric by a `DerivativeGP`, in place of its usual strategy.

    Ax's transforms of the parameters, such as a logarithmic scale, still apply, and the gradients
    follow them. Its `Winsorize` and `BilogY` do not, since they put kinks into a smooth metric.

    Args:
        options: Those of `Client.configure_generation_strategy`, such as `initialization_budget`.
    """
    config = ModelConfig(TrialGP, input_transform_classes=None, name="DerivativeGP")
    struct = GenerationStrategyDispatchStruct(method="custom", **options)
    strategy = choose_generation_strategy(struct, model_config=config)
    (spec,) = strategy.nodes_by_name["MBM"].generator_specs
    spec.generator_kwargs["transforms"] = [*MBM_X_trans, Derelativize, StandardizeY, ChainRule]
    client.set_generation_strategy(strategy)


def complete_trial(
    client: Client, trial_index: int, raw_data: Any, gradients: Mapping[str, Mapping[str, float]]
) -> Any:
    """`Client.complete_trial`, with `gradients[metric][parameter]` in the raw units of both.

    Any metric or parameter may be left out. Only continuous ranges can have a slope.
    """
    experiment = client._experiment
    for metric, slopes in gradients.items():
        if metric not in raw_data or not isinstance(slopes, Mapping):
            raise ValueError(
                f"gradients has {metric!r}; expected a dict of slopes for any of {list(raw_data)}."
            )
        if unknown := [
            name for name in slopes if not _is_continuous(experiment.parameters.get(name))
        ]:
            raise ValueError(f"gradients has {unknown[0]!r}; expected a float range parameter.")
    plain = {metric: {k: float(v) for k, v in own.items()} for metric, own in gradients.items()}
    experiment.trials[trial_index].update_run_metadata({KEY: plain})
    return client.complete_trial(trial_index, raw_data)


class ChainRule(Transform):
    """The last of Ax's transforms. It hands the model the gradients, as the others change them."""

    adapter: Any

    def transform_experiment_data(self, experiment_data: ExperimentData) -> ExperimentData:
        experiment, found = self.adapter._experiment, dict[str, dict]()
        means = experiment.lookup_data().df.groupby(["trial_index", "metric_name"])["mean"].last()
        for index in experiment_data.arm_data.index.get_level_values("trial_index").unique():
            trial = experiment.trials[index]
            given, point = trial.run_metadata.get(KEY, {}), trial.arm.parameters
            rates = {
                k: self._input_rate(point, k) for k in {k for own in given.values() for k in own}
            }
            for metric, slopes in given.items():
                signature = experiment.metrics[metric].signature
                rate = self._output_rate(
                    point, signature, means[index, metric], means[:, metric].std()
                )
                own = {name: rate * slope / rates[name] for name, slope in slopes.items()}
                found.setdefault(signature, {})[str(index)] = own
        self.adapter.generator.surrogate_spec.model_configs[0].model_options[KEY] = found
        return experiment_data

    def _input_rate(self, point: dict[str, Any], name: str) -> float:
        parameter, x = self.adapter._experiment.parameters[name], point[name]
        size = x if parameter.log_scale else parameter.upper - parameter.lower
        size = min(x, 1 - x) if parameter.logit_scale else size
        return _slope(
            lambda x: self._applied(point | {name: x}, "", 0).features.parameters[name], x, size
        )

    def _output_rate(self, point: dict[str, Any], metric: str, y: float, spread: float) -> float:
        size = np.fmax(spread, 1e-3 * abs(y)) or 1
        return _slope(lambda y: self._applied(point, metric, y).data.means[0], y, size)

    def _applied(self, point: dict[str, Any], metric: str, y: float) -> Observation:
        """One result, after the transforms that come before this one."""
        metrics = [metric] if metric else []
        data = ObservationData(metrics, np.full(len(metrics), y), np.zeros((len(metrics),) * 2))
        found = [Observation(ObservationFeatures(dict(point)), data)]
        for name, transform in self.adapter.transforms.items():
            found = (
                found if name == "Cast" else transform.transform_observations(found)
            )  # it rounds
        return found[0]


class TrialGP(DerivativeGP):
    """A `DerivativeGP` as Ax builds it, for one metric."""

    _supports_batched_models = False

    @classmethod
    def construct_inputs(  # type: ignore[override]
        cls, training_data: SupervisedDataset, gradients: dict[str, dict], **roles: Any
    ) -> dict[str, Any]:
        data: Any = training_data
        own = gradients.get(data.outcome_names[0], {})
        trials = (own.get(str(index), {}) for index in data.group_indices.tolist())
        grad = [[slopes.get(name, np.nan) for name in data.feature_names] for slopes in trials]
        given = {"train_X": data.X, "train_Y": data.Y, "train_Yvar": data.Yvar}
        return given | {
            "grad": torch.tensor(grad).to(data.X),
            "cat_dims": roles.get("categorical_features", ()),
        }


@fit_botorch_model.register(TrialGP)
def _fit(model: TrialGP, **_: Any) -> None:
    fit(model, start_from=model, progress=False)  # as in a loop, which keeps two members


def _is_continuous(parameter: Any) -> bool:
    return isinstance(parameter, RangeParameter) and parameter.parameter_type == ParameterType.FLOAT


def _slope(function: Callable[[float], Any], x: float, size: float) -> float:
    return float(function(x + STEP * size) - function(x - STEP * size)) / (2 * STEP * size)


# So that a client can be saved and loaded.
register_model(TrialGP)
register_transform(ChainRule)
