"""A model of every kind, with hyperparameters off their defaults but without the cost of a fit."""

from dataclasses import replace

import torch
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.constraints import LogTransformedInterval
from gpytorch import kernels, priors
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.means import ConstantMean

from gpytorch_degp import (
    Bounded,
    DerivativeGP,
    Directional,
    MultiSubmodel,
    Observed,
    Partial,
    SymmetricKernel,
    WarpedKernel,
    laplacian,
)
from gpytorch_degp.data.trust import Oddity, Trust
from gpytorch_degp.prior.structure import Member, Structure
from gpytorch_degp.prior.terms import Form

from . import released
from .helpers import normal, sample, uniform


def squash(X):
    return torch.cat([X.tanh(), X.square().sum(-1, keepdim=True)], -1)


def with_terms(form, output_warp="auto", **options):
    X, y, G = sample(9, 3)
    G[2:4, 1] = y[4] = G[4] = torch.nan
    rays = [Observed(Directional(normal(2, 3)), 3 * X[2:4] + 1, [0.1, 0.2])]
    model = DerivativeGP(
        3 * X + 1, y + 3, grad=G, derivatives=rays, output_warp=output_warp, **options
    )
    model.structure = replace(model.structure, form=form, output_warp=output_warp == "auto")
    model.terms.subspace.directions.copy_(normal(3, 4))
    model.terms.bowl.coefficients.copy_(normal(2, 3))
    return model


def constrained():
    first = kernels.MaternKernel(
        lengthscale_constraint=LogTransformedInterval(0.01, 3),
        lengthscale_prior=priors.GammaPrior(3.0, 6.0),
    )
    second = kernels.RBFKernel(
        lengthscale_constraint=GreaterThan(0.1, transform=None, initial_value=0.5),
        lengthscale_prior=priors.LogNormalPrior(0.1, 2.0),
    )
    kernel = kernels.ScaleKernel(first + second, outputscale_constraint=Interval(0.1, 5))
    return released.model(covar_module=kernel, mean_module=ConstantMean(priors.NormalPrior(0, 1)))


def conditioned():
    model, (X, y, G) = released.model(), sample(2, 2, seed=7)
    model.posterior(X)
    return model.condition_on_observations(X, y, grad=G)


def fantasies():
    return released.model().fantasize(uniform(2, 2), SobolQMCNormalSampler(torch.Size([3]), seed=0))


def knowing():
    """With a category, a fidelity, a sum and a bound."""
    X, y, G = sample(12, 2)
    X = torch.column_stack([X, torch.arange(12) % 3, torch.arange(12) % 2])
    law = Observed(laplacian(2) + normal(3) * Partial(), X[:3] * 1.0, [0.1, -2, 1], var=1)
    bound = Bounded(Partial(1), X[:4] + torch.tensor([0.1, 0.2, 0, 0]), upper=0.3)
    return DerivativeGP(X, y, grad=G, derivatives=[law, bound], cat_dims=[2], fidelity_dim=3)


def averaged():
    """With a member that has another form and an output warp, and noise that lifts its mean."""
    model = with_terms(Form(additive=1), None)
    model.structure = replace(model.structure, noisy=(0,))
    other = Structure(True, True, Form(product=1), noisy=(0,))
    model.record.others = (Member(0.3, other, {"output_warp.tilt": [0.7], "variance_scale": 3}),)
    return model


def odd():
    model = released.model()
    near = tuple(map(tuple, model.train_X[1:5].tolist()))
    run = Oddity(tuple(model.train_X[0].tolist()), near, 0.0, 2.0, 0.1)
    model.structure = replace(model.structure, trust=Trust(odd=(run,)), noisy=(0,), varying=True)
    return model


EVERY_TERM = Form(additive=True, subspace=2, rough=True, bowl=True)
DEFAULT_KERNEL = {
    "every term": lambda: with_terms(EVERY_TERM, warp="asinh"),
    "logarithm": lambda: with_terms(Form(additive=True), "log", normalize="outputs"),
    "raw": lambda: with_terms(Form(subspace=1, rough=True), None, normalize=False),
    "product": lambda: with_terms(Form(tail=1, metric=2, product=1, rough=1), warp="asinh"),
    "average": averaged,
    "values": lambda: DerivativeGP(*sample(9, 2)[:2]),
}
MODELS = {
    **released.MODELS,
    **DEFAULT_KERNEL,
    "warped ensemble": lambda: MultiSubmodel(with_terms(EVERY_TERM), [[0, 1, 2], [3, 5], [8]]),
    "constrained": constrained,
    "feature map": lambda: released.with_kernel(WarpedKernel(kernels.RBFKernel(), squash)),
    "conditioned": conditioned,
    "knowing": knowing,
    "odd": odd,
    "symmetric": lambda: released.with_kernel(SymmetricKernel(kernels.RBFKernel(), [[1, 0]]), n=6),
}


def made(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a linear mean starts at random
        model = MODELS[name]()
    for seed, (key, parameter) in enumerate(model.named_parameters()):
        shorter = key.endswith("lengthscale") and name != "constrained"
        parameter.data += 0.1 * normal(*parameter.shape, seed=seed) - float(shorter)
    model.variance_scale.fill_(2)
    return model.eval()


def points_for(model, n=4):
    X = model.scaling.lower + model.scaling.span * uniform(n, model.data.dim, seed=1)
    X[:, model.roles.axes] = X[:, model.roles.axes].round()
    return X
