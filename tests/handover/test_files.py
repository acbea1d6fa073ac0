"""`save`, `load`, pickles and `export`."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import NormalPrior

from gpytorch_degp import Partial, export, gradient, load, save
from gpytorch_degp.models.multi_output import outputs_of

from .. import released
from ..helpers import close, moments, quiet_fit, well_conditioned
from .models import MODELS, fantasies, made, points_for, squash

SAVED = Path(__file__).parents[1] / "saved"
OWN_CODE = {
    "radial": lambda: {"covar_module": ScaleKernel(released.Cauchy())},
    "smooth": lambda: {"covar_module": ScaleKernel(released.Gaussian())},
    "feature map": lambda: {"feature_map": squash},
}


def predictions(model):
    return moments(model, points_for(model), [Partial(), Partial(1)])


def assert_same(found, model):
    assert (type(found), repr(found), found.structure) == (
        type(model),
        repr(model),
        model.structure,
    )
    close(predictions(found), predictions(model))
    close(found.loss(), model.loss())


def run(program, cwd):
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_comes_back(name, tmp_path):
    model, random_state = made(name), torch.get_rng_state()
    model.likelihood.requires_grad_(False)
    save(model, tmp_path / "model")
    stored = pickle.dumps(model)
    for found in load(tmp_path / "model", **OWN_CODE.get(name, dict)()), pickle.loads(stored):
        assert_same(found, model)
        assert [p.requires_grad for p in found.parameters()] == [
            p.requires_grad for p in model.parameters()
        ]
    texts = [text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)]
    assert not [text for text in texts if text.startswith("gpytorch_degp.")]
    assert torch.get_rng_state().equal(random_state)


def test_fantasies_come_back(tmp_path):
    save(model := fantasies(), tmp_path / "model")
    close(predictions(load(tmp_path / "model")), predictions(model))


def test_a_loaded_model_is_fitted_as_the_original_is(tmp_path):
    save(model := released.model(), tmp_path / "model")
    again = load(tmp_path / "model")
    assert quiet_fit(again, consider=()) == quiet_fit(model, consider=())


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
        found = [predictions(each) for each in outputs_of(model)]
        close(torch.cat(found, -1), expected, 1e-6, 1e-5)


def test_own_code_is_asked_for_by_name(tmp_path):
    save(made("radial"), path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"code of your own, Cauchy.*Pass covar_module="):
        load(path)
    with pytest.raises(ValueError, match="not like the saved one"):
        load(path, covar_module=RBFKernel())


def test_a_prior_on_the_model_is_pickled_and_its_loss_in_a_file_is_announced(tmp_path):
    model = made("default")
    model.likelihood.register_prior("level_prior", NormalPrior(0.0, 1.0), log_levels)
    assert_same(pickle.loads(pickle.dumps(model)), model)
    with pytest.warns(UserWarning, match="level_prior"):
        save(model, tmp_path / "model")
    close(predictions(load(tmp_path / "model")), predictions(model))


def log_levels(noise):
    return noise.log_level


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.pt: there is no folder"):
        save(well_conditioned(), tmp_path / "missing" / "model.pt")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def run_out_of_space(_, file):
        file.write(b"PK")
        raise OSError("No space left on device")

    save(model := made("default"), path := tmp_path / "model")
    monkeypatch.setattr(torch, "save", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        save(made("trend"), path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(load(path), model)


def as_bytes(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("code from the file was run",)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good, _: good[: len(good) // 2], "cut off"),
        (lambda good, _: b"", "cut off"),
        (lambda good, _: good[:999] + bytes([good[999] ^ 1]) + good[1000:], "damaged"),
        (lambda *_: b"x,y\n1,2\n", "not a model that save wrote"),
        (lambda *_: as_bytes(torch.ones(3)), "not a model that save wrote"),
        (lambda _, contents: as_bytes(contents["state"]), "use load_state_dict"),
        (lambda _, contents: as_bytes(contents | {"version": 99}), "format 99, from a newer"),
        (lambda *_: as_bytes(Trap()), "pass trusted=True"),
        (lambda *_: pickle.dumps(Trap()), "pass trusted=True"),
    ],
)
def test_a_bad_file_gets_a_clear_error(spoil, message, tmp_path):
    save(made("default"), path := tmp_path / "model")
    path.write_bytes(spoil(path.read_bytes(), torch.load(path, weights_only=True)))
    with pytest.raises(ValueError, match=message):
        load(path)


RELEASED = torch.load(SAVED / "0.1-models.pt", weights_only=True)


@pytest.mark.parametrize("name", [name for name in RELEASED if "pickle" in RELEASED[name]])
def test_a_pickle_of_release_0_1_becomes_a_file(name, tmp_path):
    (tmp_path / "old").write_bytes(RELEASED[name]["pickle"].numpy().tobytes())
    save(load(tmp_path / "old", trusted=True), tmp_path / "new")
    model = load(tmp_path / "new", **OWN_CODE.get(name, dict)())
    found = moments(model, released.points_for(model), [Partial(), Partial(1)])
    close(found, RELEASED[name]["expected"], atol=1e-6, rtol=1e-5)


def test_a_model_that_release_0_1_gave_to_torch_save():
    model = load(SAVED / "0.1-torch-save.pt", trusted=True)
    found = moments(model, released.points_for(model), [Partial(), Partial(1)])
    close(found, RELEASED["ensemble"]["expected"], atol=1e-6, rtol=1e-5)


def test_a_new_process_loads_a_file(tmp_path):
    save(model := made("warped ensemble"), tmp_path / "model")
    torch.save([X := points_for(model), model.posterior(X).variance], tmp_path / "expected")
    program = """import torch, gpytorch_degp
X, expected = torch.load("expected")
torch.testing.assert_close(gpytorch_degp.load("model").posterior(X).variance, expected)"""
    run(program, tmp_path)


WITHOUT_THE_PACKAGE = """
import pathlib, sys, torch
sys.modules.update(dict.fromkeys(["gpytorch_degp", "gpytorch", "botorch"]))
for path in pathlib.Path().glob("*.pt2"):
    mean, (X, expected) = torch.export.load(path).module(), torch.load(path.with_suffix(".pt"))
    for n in 1, X.shape[1], len(X):
        points = X[-n:].clone().requires_grad_()
        values = mean(points)
        found = torch.column_stack([values, *torch.autograd.grad(values.sum(), points)])
        torch.testing.assert_close(found, expected[-n:], atol=1e-6, rtol=1e-6, msg=path.name)
"""


@pytest.mark.parametrize(
    "names",
    [
        ["every term", "logarithm", "values", "hessians", "span", "trend", "conditioned"],
        ["rq", "matern", "composed", "smooth", "warped", "feature map", "warped ensemble"],
    ],
    ids=["default kernel", "others"],
)
def test_an_exported_mean_runs_without_the_package(names, tmp_path):
    for name in names:
        model = made(name)
        X = torch.cat([points_for(model, 11), model.train_X[:1]])
        expected = model.posterior(X, operators=[Partial(), *gradient(X.shape[1])]).mean
        frozen = export(model)
        model.covar_module.raw_outputscale.data += 1
        close(copy.deepcopy(frozen)(X), expected[:, 0], 1e-7)
        program = torch.export.export(frozen, (X[:5],), dynamic_shapes=[{0: torch.export.Dim("n")}])
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save([X, expected], tmp_path / f"{name}.pt")
    run(WITHOUT_THE_PACKAGE, tmp_path)
