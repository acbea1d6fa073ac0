"""What users stored with each release. The files in `saved` are never regenerated."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from gpytorch_degp import DerivativeGP, Partial, gradient, load, save
from gpytorch_degp.adaptive import Learner
from gpytorch_degp.models.multi_output import outputs_of
from gpytorch_degp.optimize import Optimizer

from . import released
from .helpers import KINDS, build, close, moments, plain_fit, sample
from .storage.test_files import OWN_CODE, predictions

SAVED, OPERATORS = Path(__file__).parent / "saved", [Partial(), *gradient(2)]
RELEASED = torch.load(SAVED / "0.1-models.pt", weights_only=True)
RELEASED_0_2 = torch.load(SAVED / "0.2-models.pt", weights_only=True)
RELEASED_0_3 = torch.load(SAVED / "0.3-models.pt", weights_only=True)


def assert_as_stored(model, expected, predicted=predictions):
    """To 1e-6 and 1e-5 of each number, beyond its rounding error, which depends on the LAPACK.

    On exact data, a standard deviation is a small difference of large numbers. Changing the
    parameters' last digits shows how much of it is rounding. The means get no such allowance.
    """
    found, nudged, rounding = predicted(model), copy.deepcopy(model), 0.0
    for _ in range(4):
        for parameter in nudged.parameters():
            parameter.data *= 1 + 1e-14
        rounding = max(rounding, float((predicted(nudged) - found)[1].detach().abs().max()))
    close(found[0], expected[0], 1e-6, 1e-5)
    close(found[1], expected[1], 1e-6 + min(4 * rounding, 1e-4), 1e-5)


def at(X, operators):
    return lambda model: moments(model, X, operators)


@KINDS
def test_a_state_saved_by_release_0_1_still_loads(kind):
    saved = torch.load(SAVED / f"0.1-{kind}.pt", weights_only=True)
    model = build(kind, saved["X"], saved["y"], grad=saved["grad"])
    model.load_state_dict(saved["state"])
    assert_as_stored(model, saved["expected"], at(saved["test"], OPERATORS))


def assert_predicts_as_released(model, name):
    predicted = at(released.points_for(model), [Partial(), Partial(1)])
    assert_as_stored(model, RELEASED[name]["expected"], predicted)


@pytest.mark.parametrize("name", released.MODELS)
def test_every_kind_of_state_from_release_0_1_loads_and_can_be_saved_again(name):
    model, again = released.MODELS[name](), released.MODELS[name]()
    model.load_state_dict(RELEASED[name]["state"])
    assert_predicts_as_released(model, name)
    again.load_state_dict(model.state_dict())
    assert_predicts_as_released(again, name)


@pytest.mark.parametrize("name", [name for name in RELEASED if "pickle" in RELEASED[name]])
def test_a_model_pickled_by_release_0_1_loads_and_can_be_fitted(name):
    model = pickle.loads(RELEASED[name]["pickle"].numpy().tobytes())
    assert_predicts_as_released(model, name)
    assert plain_fit(model, starts=1).converged


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "structure"),
        (1, "ensemble"),
        (1, "composed"),
        (2, "knowing"),
        (2, "outputs"),
        (3, "vecchia"),
    ],
)
def test_files_and_pickles_of_each_format_still_load(version, name):
    expected = torch.load(SAVED / f"format-{version}-expected.pt", weights_only=True)[name]
    for suffix in "pt", "pickle":
        model = load(SAVED / f"format-{version}-{name}.{suffix}", trusted=suffix == "pickle")
        for own, wanted in zip(outputs_of(model), expected.split(2, -1), strict=True):
            assert_as_stored(own, wanted)


@pytest.mark.parametrize("name", [name for name in RELEASED if "pickle" in RELEASED[name]])
def test_a_pickle_of_release_0_1_becomes_a_file(name, tmp_path):
    (tmp_path / "old").write_bytes(RELEASED[name]["pickle"].numpy().tobytes())
    save(load(tmp_path / "old", trusted=True), tmp_path / "new")
    model = load(tmp_path / "new", **OWN_CODE.get(name, dict)())
    assert_predicts_as_released(model, name)


def test_a_model_that_release_0_1_gave_to_torch_save():
    assert_predicts_as_released(load(SAVED / "0.1-torch-save.pt", trusted=True), "ensemble")


@pytest.mark.parametrize("name", RELEASED_0_2)
def test_files_pickles_and_states_of_release_0_2(name, tmp_path):
    saved, path = RELEASED_0_2[name], tmp_path / "model"
    path.write_bytes(saved["file"].numpy().tobytes())
    models = [load(path), pickle.loads(saved["pickle"].numpy().tobytes())]
    save(models[0], path)
    models.append(load(path))
    if "state" in saved:
        models.append(released.MODELS_0_2[name]())
        models[-1].load_state_dict(saved["state"])
        for model in models:
            words = saved["words"].removesuffix("; lengthscales set by the slopes")  # now a prior
            assert (model.described(), model.distrusted()) == (words, saved["distrusted"])
    for model in models:
        assert_as_stored(model, saved["expected"], at(saved["X"], [Partial(), Partial(1)]))
        assert len(list(model.named_priors())) == (name == "priors")


def test_other_objects_that_were_pickled_with_release_0_2():
    parts, (X, y, _) = pickle.loads((SAVED / "0.2-parts.pickle").read_bytes()), sample(10, 2)
    options = {"mean_module": parts["trend"], "covar_module": parts["kernel"].base_kernel}
    bound = parts["bounded"].sides[0]
    model = DerivativeGP(X[:0], y[:0], derivatives=[parts["observed"]], **options)
    close(model.posterior(X, operators=parts["observed"].operator).mean[:, 0], y, 1e-3)
    assert (bound.operator, parts["mean"].operators) == (Partial(0), [Partial()])
    assert parts["report"].converged and parts["validation"].rmse > 0


def test_a_pickle_of_release_0_2_from_a_gpu_opens_without_one():
    pickled = RELEASED_0_2["additive"]["pickle"].numpy().tobytes()
    from_gpu = pickled.replace(b"\x8c\x03cpu", b"\x8c\x03xpu")  # as long, so the frames hold
    assert from_gpu != pickled
    assert_as_stored(pickle.loads(from_gpu), RELEASED_0_2["additive"]["expected"])


@pytest.mark.parametrize("name", released.MODELS_0_3)
def test_files_pickles_and_states_of_release_0_3(name, tmp_path):
    def predicted(model):
        return torch.tensor(np.stack(model.predict(saved["X"], [Partial(), Partial(1)], True)))

    saved, path = RELEASED_0_3[name], tmp_path / "model"
    path.write_bytes(saved["file"].numpy().tobytes())
    built = released.MODELS_0_3[name]()
    built.load_state_dict(saved["state"])
    for model in load(path), pickle.loads(saved["pickle"].numpy().tobytes()), built:
        assert_as_stored(model, saved["expected"], predicted)


@pytest.mark.parametrize(("kind", "name"), [(Optimizer, "optimizer-2"), (Learner, "learner-1")])
def test_a_study_of_release_0_3_goes_on(kind, name):
    study = kind.load(SAVED / f"{name}.pt")
    assert (len(study.history), len(study.pending)) == (7, 1)
    close(torch.tensor(study.history.y), released.steep(torch.tensor(study.history.X)))
    X = torch.tensor(study.pending, requires_grad=True)
    y = released.steep(X)
    study.tell(X, y, torch.autograd.grad(y.sum(), X)[0])
    assert study.ask().shape == (1, 2)
