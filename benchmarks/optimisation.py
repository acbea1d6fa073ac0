"""Regret of Bayesian optimisation with gradients, beside `SingleTaskGP` and L-BFGS-B."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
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
from scipy.optimize import minimize
from torch import Tensor

from gpytorch_degp import DerivativeGP, fit
from gpytorch_degp.acquisition import qDerivativeKnowledgeGradient

from .functions import FUNCTIONS, Function

BUDGETS = {"Branin": 20, "Rosenbrock-4": 30, "Styblinski-Tang-4": 30, "Hartmann-6": 30}
NOISE = 0.05  # of the spread of the values, and of each slope
FLOOR = 1e-12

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


def bayesian(fitter: Fitter, function: Function, budget: int, seed: int) -> np.ndarray:
    return -loop(function, budget, seed, fitter, log_ei)[1].numpy()


def restarted_lbfgsb(function: Function, budget: int, seed: int) -> np.ndarray:
    """The same first points; then descents from the best of them, and from random points."""
    design, rng = function.design(function.dim + 2, seed), np.random.default_rng(seed)
    values = function(design).tolist()

    def fun(x: np.ndarray) -> tuple[float, np.ndarray]:
        y, slope = function.with_gradient(torch.from_numpy(x)[None])
        if not (design == torch.from_numpy(x)).all(-1).any():  # those are already paid for
            values.append(float(y))
        return float(y), slope[0].numpy()

    start = design[np.argmin(values)].numpy()
    while len(values) < budget:
        minimize(fun, start, jac=True, method="L-BFGS-B", bounds=[(0, 1)] * function.dim)
        start = rng.random(function.dim)
    return np.array(values[:budget])


METHODS = {
    "DerivativeGP": partial(bayesian, with_gradients),
    "SingleTaskGP": partial(bayesian, values_only),
    "L-BFGS-B": restarted_lbfgsb,
}


def regret(arguments: argparse.Namespace) -> None:
    print(
        "| Function | Evaluations | Method | Median regret | Worst | Seeds won | CPU s/iteration |"
    )
    names = arguments.functions
    figure, axes = plt.subplots(1, len(names), figsize=(3.2 * len(names), 3), squeeze=False)
    for name, ax in zip(names, axes[0], strict=True):
        function, budget, curves, seconds = FUNCTIONS[name], BUDGETS[name], {}, {}
        for method, run in METHODS.items():
            start = time.process_time()
            values = np.array([run(function, budget, seed) for seed in range(arguments.seeds)])
            iterations = arguments.seeds * (budget - function.dim - 2)
            seconds[method] = (time.process_time() - start) / iterations
            curves[method] = (np.minimum.accumulate(values, 1) - function.minimum).clip(FLOOR)
        winners = np.argmin([curve[:, -1] for curve in curves.values()], 0)
        for k, (method, curve) in enumerate(curves.items()):
            low, median, high = np.quantile(curve, [0.25, 0.5, 0.75], axis=0)
            ax.semilogy(range(1, budget + 1), median, label=method)
            ax.fill_between(range(1, budget + 1), low, high, alpha=0.2)
            print(
                f"| {name} | {budget} | {method} | {median[-1]:.2g} | {curve[:, -1].max():.2g} "
                f"| {(winners == k).sum()} | {seconds[method]:.2f} |",
                flush=True,
            )
        ax.set(title=name, xlabel="evaluations")
    axes[0, 0].set_ylabel("regret: median and quartiles")
    axes[0, 0].legend()
    figure.savefig(arguments.plot, dpi=100, bbox_inches="tight")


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


PARTS = {part.__name__: part for part in (regret, noisy, clustering)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--functions", nargs="+", default=list(BUDGETS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", type=Path, default=Path("regret.png"))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
