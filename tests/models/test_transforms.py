"""BoTorch's transforms, against models of data that was transformed by hand."""

import math
import pickle

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.risk_measures import Expectation
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds
from botorch.models import ModelListGP
from botorch.models.transforms import ChainedOutcomeTransform, Log, Power, Standardize
from botorch.models.transforms.input import (
    ChainedInputTransform,
    InputPerturbation,
    Log10,
    Normalize,
    Round,
    Warp,
)
from botorch.sampling import IIDNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_degp import DerivativeGP, MultiOutputGP, MultiSubmodel, Partial, gradient, load, save

from ..helpers import close, moments, plain_fit, raw_model, rmse, sample, tensor, uniform

X, Y, G = sample(8, 2)
TEST, BOUNDS = uniform(4, 2, seed=1), tensor([[-1, -1], [3, 2]])
SHIFTS = tensor([[0, 0], [0.1, -0.05], [0, 0.2]])


def warp():
    made = Warp(2, [0, 1], bounds=BOUNDS).double()
    made.concentration1.data, made.concentration0.data = tensor([2, 0.6]), tensor([0.8, 1.5])
    return made


TRANSFORMS = {
    "bounds": lambda: Normalize(2, bounds=BOUNDS),
    "learned bounds": lambda: Normalize(2),
    "warp": warp,
    "chain": lambda: ChainedInputTransform(a=Log10([1]), b=Normalize(2, center=0.0)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_derivatives_follow_an_input_transform(name, tmp_path):
    model = raw_model(X, Y, grad=G, lengthscale=0.3, input_transform=TRANSFORMS[name]())
    (by_hand := TRANSFORMS[name]())(X)  # it learns any bounds

    def mapped(points):
        found = by_hand.eval()(points := points.clone().requires_grad_())
        return found.detach(), torch.autograd.grad(found.sum(), points)[0]

    (U, slopes), (test, stretch) = mapped(X), mapped(TEST)
    expected = moments(raw_model(U, Y, grad=G / slopes, lengthscale=0.3), test, gradient(2))
    save(model, tmp_path / "model")
    for each in model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        close(moments(each, TEST, gradient(2)), expected * stretch, 1e-5, 1e-5)


def test_the_default_kernel_needs_no_affine_transform_and_gains_from_a_logarithm():
    plain = DerivativeGP(X, Y, grad=G)
    given = {"input_transform": Normalize(2), "outcome_transform": Standardize(1)}
    close(moments(DerivativeGP(X, Y, grad=G, **given), TEST), moments(plain, TEST))
    x = torch.logspace(-6, 0, 9).double()[:, None]
    model = DerivativeGP(x, x.log10().sin(), grad=x.log10().cos() / x / math.log(10))
    model.input_transform = Log10([0])
    plain_fit(model)
    assert rmse(model, 3 * x[:-1], (3 * x[:-1, 0]).log10().sin()) < 1e-4


def test_fit_trains_a_warp():
    model = DerivativeGP(X, Y, grad=G, input_transform=warp())
    plain_fit(model)
    assert (model.input_transform.concentration1 - tensor([2, 0.6])).abs().min() > 0.01
    close(model.posterior(X, operators=gradient(2)).mean, G, 1e-2)


@pytest.mark.parametrize("kind", ["full", "ensemble", "outputs"])
def test_a_perturbation_that_is_assigned_later(kind):
    model = DerivativeGP(X, Y, grad=G)
    if kind != "full":
        model = MultiSubmodel(model, 2) if kind == "ensemble" else MultiOutputGP.of([model])
    expected = moments(model, (TEST[:, None] + SHIFTS).flatten(0, 1), [Partial(), Partial(1)])
    model.input_transform = InputPerturbation(SHIFTS)
    close(moments(pickle.loads(pickle.dumps(model)), TEST, [Partial(), Partial(1)]), expected, 1e-6)
    acquisition = qLogNoisyExpectedImprovement(model, X, objective=Expectation(3))
    assert acquisition(TEST[:, None]).isfinite().all()
    fantasy = model.fantasize(TEST, IIDNormalSampler(torch.Size([2])))
    assert fantasy.posterior(TEST[:1]).mean.shape == (2, 3, 1)


def test_log_is_the_logarithmic_model():
    expected = DerivativeGP(X, Y + 2, grad=G, output_warp="log")
    chain = ChainedOutcomeTransform(a=Log(), b=Standardize(1))
    (later := DerivativeGP(X, Y + 2, grad=G)).outcome_transform = Log()
    for model in DerivativeGP(X, Y + 2, grad=G, outcome_transform=chain), later:
        close(moments(model, TEST), moments(expected, TEST))
    more = ModelListGP(later).condition_on_observations([TEST], tensor([[3]] * 4))
    close(more.posterior(TEST).mean, [[3]] * 4, 1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outcome_transform": Power(2)}, "has Power"),
        ({"input_transform": Round([0])}, "has Round"),
        ({"input_transform": torch.nn.Tanh()}, "one of BoTorch's"),
        (
            {"input_transform": ChainedInputTransform(a=Normalize(2), b=InputPerturbation(SHIFTS))},
            "must start with",
        ),
    ],
)
def test_other_transforms_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        DerivativeGP(X, Y, grad=G, **options)


def test_batch_cross_validation_points_to_leave_one_out():
    folds = gen_loo_cv_folds(X, Y[:, None])
    with pytest.raises(ValueError, match="use leave_one_out"):
        batch_cross_validation(DerivativeGP, ExactMarginalLogLikelihood, folds)


@pytest.mark.parametrize("m", [1, 2])
def test_a_posterior_transform_has_no_floor_on_variances(m):
    def variances(unit):
        model = MultiOutputGP(X, unit * Y[:, None].repeat(1, m))
        transform = ScalarizedPosteriorTransform(tensor([2.0] * m))
        return model.posterior(TEST, posterior_transform=transform).variance / unit**2

    close(variances(1e-8), variances(1), 0, 1e-5)
