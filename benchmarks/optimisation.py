"""Loops around stock acquisition functions: noisy data, and points that cluster."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from botorch.acquisition import (
    AcquisitionFunction,
    LogExpectedImprovement,
    PosteriorMean,
    qKnowledgeGradient,
    qLogNoisyExpectedImprovement,
)
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from gpytorch_degp import DerivativeGP, fit
from gpytorch_degp.acquisition import qDerivativeKnowledgeGradient

from .functions import FUNCTIONS, Function

NOISE = 0.05  # of the spread of the values, and of each slope

Fitter = Callable[[Tensor, Tensor, Tensor], Model]
Chooser = Callable[[Model], AcquisitionFunction]


def with_gradients(X: Tensor, y: Tensor, G: Tensor) -> Model:
    model = DerivativeGP(X, y, grad=G)
    fit(model, progress=False)
    return model


def values_only(X: Tensor, y: Tensor, G: Tensor) -> Model:
    model = SingleTaskGP(X, y[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def log_ei(model: Model) -> AcquisitionFunction:
    best = model.train_targets.max()
    if isinstance(model, SingleTaskGP):
        best = model.outcome_transform.untransform(best.view(1, 1))[0].squeeze()
    return LogExpectedImprovement(model, best)


def maximise(acquisition: AcquisitionFunction, d: int, raw_samples: int = 512) -> Tensor:
    bounds = torch.tensor([[0.0] * d, [1.0] * d], dtype=torch.float64)
    options = {"maxiter": 100, "init_batch_limit": 64}
    with warnings.catch_warnings(action="ignore"):  # line searches that end at rounding level
        return optimize_acqf(acquisition, bounds, 1, 8, raw_samples, options)[0]


def loop(
    function: Function, budget: int, seed: int, fitter: Fitter, chooser: Chooser, noise: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The points evaluated, from d + 2 random ones, and the values and gradients of −f there."""
    torch.manual_seed(seed)
    spread = torch.column_stack(function.sample(500, 0)[1:]).std(0)

    def evaluate(X: Tensor) -> Tensor:
        exact = -torch.column_stack(function.with_gradient(X))
        return exact + noise * spread * torch.randn_like(exact)

    X = function.design(function.dim + 2, seed)
    results = evaluate(X)
    while len(X) < budget:
        acquisition = chooser(fitter(X, results[:, 0], results[:, 1:]))
        looks_ahead = isinstance(acquisition, qKnowledgeGradient)
        x = maximise(acquisition, function.dim, 64 if looks_ahead else 512)
        X, results = torch.cat([X, x]), torch.cat([results, evaluate(x)])
    return X, results[:, 0], results[:, 1:]


def noisy(arguments: argparse.Namespace) -> None:
    """Noisy Branin, 15 evaluations. The regret is at the best point of the final mean."""
    function = FUNCTIONS["Branin"]
    methods = {
        "d-KG": (with_gradients, partial(qDerivativeKnowledgeGradient, num_fantasies=16)),
        "qLogNEI": (with_gradients, lambda m: qLogNoisyExpectedImprovement(m, m.train_X)),
        "qKG, `SingleTaskGP`": (values_only, partial(qKnowledgeGradient, num_fantasies=16)),
    }
    print("| Method | Median regret | Worst | CPU s/iteration |")
    for name, (fitter, chooser) in methods.items():
        start, regrets = time.process_time(), []
        for seed in range(arguments.seeds):
            model = fitter(*loop(function, 15, seed, fitter, chooser, NOISE))
            regrets.append(float(function(maximise(PosteriorMean(model), 2))) - function.minimum)
        seconds = (time.process_time() - start) / (11 * arguments.seeds)
        print(
            f"| {name} | {np.median(regrets):.2g} | {max(regrets):.2g} | {seconds:.1f} |",
            flush=True,
        )


def clustering(arguments: argparse.Namespace) -> None:
    """60 iterations on Branin. Any failed fit or factorisation raises."""
    function = FUNCTIONS["Branin"]
    X, y, _ = loop(function, 64, 0, with_gradients, log_ei)
    gaps = -y - function.minimum
    print(
        f"60 iterations: regret {gaps.min():.1e}; {(gaps < 1e-3).sum()} points within 0.001 of the "
        f"optimum; the closest two are {torch.pdist(X).min():.1e} apart."
    )


PARTS = {part.__name__: part for part in (noisy, clustering)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
