"""`save`, `load` and pickles."""

import io
import pickle
import pickletools

import numpy as np
import pytest
import torch
from gpytorch import priors
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.priors import NormalPrior

from gpytorch_degp import DerivativeGP, Partial, load, save

from .. import released
from ..helpers import close, moments, quiet_fit, sample, well_conditioned
from ..zoo import MODELS, fantasies, made, points_for, squash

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


def test_own_code_is_asked_for_by_name(tmp_path):
    save(made("radial"), path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"code of your own, Cauchy.*Pass covar_module="):
        load(path)
    with pytest.raises(ValueError, match="not like the saved one"):
        load(path, covar_module=RBFKernel())


def test_a_prior_that_is_code_is_pickled_and_its_loss_in_a_file_is_announced(tmp_path):
    model = made("default")
    model.likelihood.register_prior("level_prior", NormalPrior(0.0, 1.0), log_levels)
    assert_same(pickle.loads(pickle.dumps(model)), model)
    with pytest.warns(UserWarning, match="level_prior"):
        save(model, tmp_path / "model")
    close(predictions(load(tmp_path / "model")), predictions(model))


def log_levels(noise):
    return noise.log_level[:2]


def kernel_of(model):
    return model.covar_module


@pytest.mark.parametrize(
    ("kind", "owner", "prior", "target"),
    [
        ("full", lambda m: m.covar_module.base_kernel, priors.GammaPrior(3, 6), "lengthscale"),
        ("full", kernel_of, priors.SmoothedBoxPrior(0.1, 0.2), lambda m: m.base_kernel.lengthscale),
        ("full", kernel_of, priors.HorseshoePrior(0.3), "raw_outputscale"),
        ("full", lambda m: m.mean_module, priors.UniformPrior(-3.0, 5.0), "constant"),
        ("full", lambda m: m.likelihood, priors.NormalPrior(0.0, 2.0), "log_level"),
        (
            "ensemble",
            lambda m: m,
            priors.LogNormalPrior(0.1, 2),
            lambda m: m.covar_module.outputscale,
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_stock_priors_come_back_from_any_module(kind, owner, prior, target, tmp_path):
    model = well_conditioned(kind)
    before = model.loss()
    owner(model).register_prior("my_belief", prior.double(), target)
    assert model.loss() != before
    save(model, tmp_path / "model")
    for found in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_same(pickle.loads(pickle.dumps(found)), model)


def test_a_prior_that_is_code_does_not_keep_the_default_kernel_from_loading(tmp_path):
    model = well_conditioned()
    model.covar_module.register_prior("root", NormalPrior(0, 1), lambda m: m.outputscale.sqrt())
    with pytest.warns(UserWarning, match="root"):
        save(model, tmp_path / "model")
    close(predictions(load(tmp_path / "model")), predictions(model))


def test_numpy_numbers_as_arguments(tmp_path):
    kernel = MaternKernel(nu=np.float64(2.5), ard_num_dims=np.int64(2))
    model = released.with_kernel(kernel, solver="vecchia", neighbours=np.int16(4))
    save(model, tmp_path / "model")
    assert torch.load(tmp_path / "model", weights_only=True)["solver_options"] == {"neighbours": 4}
    assert_same(load(tmp_path / "model"), model)


def test_a_model_that_would_not_load_is_refused_and_the_old_file_stays(tmp_path):
    save(good := well_conditioned(), path := tmp_path / "model")
    odd = released.with_kernel(RBFKernel())
    odd.covar_module.register_buffer("extra", torch.ones(1))
    with pytest.raises(ValueError, match=r"would not load.*extra"):
        save(odd, path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(load(path), good)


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


def test_a_kernel_that_is_used_twice_is_fitted_and_stays_one_object(tmp_path):
    rbf, (X, y, G) = RBFKernel(lengthscale_prior=priors.GammaPrior(3.0, 6.0)), sample(8, 2)
    model = DerivativeGP(X, y, grad=G, covar_module=ScaleKernel(rbf * rbf))
    before = model.loss()
    quiet_fit(model, starts=1)
    assert model.loss() < before
    save(model, tmp_path / "model")
    for back in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        first, second = back.covar_module.base_kernel.kernels
        assert first is second
        close(back.loss(), model.loss())


def test_a_prior_whose_closure_branches_is_code(tmp_path):
    def either(kernel):
        is_scaled = isinstance(kernel, ScaleKernel)
        return kernel.base_kernel.lengthscale if is_scaled else kernel.outputscale

    model = DerivativeGP(*sample(8, 2)[:2])
    model.covar_module.register_prior("either", priors.GammaPrior(3.0, 6.0), either)
    with pytest.warns(UserWarning, match="are code"):
        save(model, tmp_path / "model")
