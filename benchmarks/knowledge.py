"""What categories, fidelities, equations and bounds are worth, with default settings."""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.stats import gmean
from torch import Tensor
from torch.nn.functional import one_hot

from gpytorch_degp import Bounded, DerivativeGP, Observed, Partial, fit, laplacian, observe

from .functions import design, errors, with_gradient

Result = tuple[float, float, float]
"""The error with the knowledge, its coverage, and the error without; errors are over the spread."""


def beside(X: Tensor, column: Tensor | float) -> Tensor:
    return torch.column_stack([X, torch.zeros_like(X[:, 0]) + column])


def error_and_coverage(model: DerivativeGP, X: Tensor, y: Tensor) -> tuple[float, float]:
    fit(model, progress=False)
    rmse, coverage = errors(model, X, y, with_noise=False)
    return rmse / float(y.std()), coverage


def wave(X: Tensor) -> Tensor:
    return (5 * X[:, 0]).sin() * (3 * X[:, 1]).cos() + X[:, 0] * X[:, 1]


def hill(X: Tensor) -> Tensor:
    return (4 * X[:, 0]).sin() * (2 * X[:, 1]).cos() + (3 * X[:, 2] + X[:, 0]).sin()


def categories(seed: int) -> Result:
    """Four multiples of one function, with four points each, against one-hot inputs."""

    def f(X: Tensor) -> Tensor:
        return X.new_tensor([1, 2, -1, 0.5])[X[:, 2].long()] * wave(X)

    def encoded(X: Tensor) -> Tensor:
        return torch.cat([X[:, :2], one_hot(X[:, 2].long())], -1)

    X, test = (beside(design(n, 2, s), torch.arange(n) % 4) for n, s in ((16, seed), (400, 99)))
    y, G = with_gradient(f, X)
    slopes = torch.cat([G[:, :2], torch.full((16, 4), torch.nan)], -1)
    plain = error_and_coverage(DerivativeGP(encoded(X), y, grad=slopes), encoded(test), f(test))
    return *error_and_coverage(DerivativeGP(X, y, grad=G, cat_dims=[2]), test, f(test)), plain[0]


def fidelities(seed: int) -> Result:
    """Forty cheap runs and four accurate ones, against the four alone."""

    def f(X: Tensor) -> Tensor:
        cheap = 0.7 * hill(X) + 0.5 * (X[:, :3] - 0.3).square().sum(-1) + 0.3 * X[:, 0] * X[:, 1]
        return hill(X).where(X[:, 3] == 1, cheap)

    X = torch.cat([beside(design(40, 3, seed), 0), beside(design(4, 3, seed + 50), 1)])
    (y, G), test = with_gradient(f, X), beside(design(400, 3, 99), 1)
    alone = error_and_coverage(
        DerivativeGP(X[40:, :3], y[40:], grad=G[40:, :3]), test[:, :3], f(test)
    )
    return *error_and_coverage(DerivativeGP(X, y, grad=G, fidelity_dim=3), test, f(test)), alone[0]


def poisson(seed: int) -> Result:
    """24 values on the boundary and the Laplacian at 60 inner points, against zero."""

    def u(X: Tensor) -> Tensor:
        return (math.pi * X).sin().prod(-1)

    t, test = torch.arange(6, dtype=torch.float64) / 6, design(400, 2, 99)
    sides = (t, 0 * t), (0 * t + 1, t), (1 - t, 0 * t + 1), (0 * t, 1 - t)
    edge = torch.cat([torch.column_stack(side) for side in sides])
    model = DerivativeGP(edge, u(edge), derivatives=observe(u, design(60, 2, seed), laplacian(2)))
    return *error_and_coverage(model, test, u(test)), float(
        u(test).square().mean().sqrt() / u(test).std()
    )


def heat(seed: int, overtone: float = 0.0) -> Result:
    """Nine values, with and without ∂u/∂t = 0.1 ∂²u/∂x² at 60 points."""

    def u(X: Tensor) -> Tensor:
        x, t = math.pi * X[:, 0], 0.1 * math.pi**2 * X[:, 1]
        return (-t).exp() * x.sin() + overtone * (-4 * t).exp() * (2 * x).sin()

    X, inner, test = design(9, 2, seed), design(60, 2, seed + 50), design(400, 2, 99)
    law = Observed(Partial(1) - 0.1 * Partial(0, 0), inner, torch.zeros(60))
    alone = error_and_coverage(DerivativeGP(X, u(X)), test, u(test))
    return *error_and_coverage(DerivativeGP(X, u(X), derivatives=[law]), test, u(test)), alone[0]


def monotone(seed: int) -> Result:
    """25 noisy values of a logistic curve, with and without a bound on its slope at 40 points."""

    def f(X: Tensor) -> Tensor:
        return (12 * (X[:, 0] - 0.5)).sigmoid()

    X, test = design(25, 1, seed), design(400, 1, 99)
    y = f(X) + 0.1 * torch.from_numpy(np.random.default_rng(seed).normal(size=25))
    rising = Bounded(Partial(0), torch.linspace(0, 1, 40), lower=0)
    free = error_and_coverage(DerivativeGP(X, y), test, f(test))
    return *error_and_coverage(DerivativeGP(X, y, derivatives=[rising]), test, f(test)), free[0]


PARTS: dict[str, Callable[[int], Result]] = {
    "categories": categories,
    "fidelities": fidelities,
    "poisson": poisson,
    "heat": heat,
    "heat with two modes": partial(heat, overtone=0.3),
    "monotone": monotone,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Problem | Error | Coverage | Without | Times lower | At least |")
    for name in arguments.parts:
        own, covered, without = np.array([PARTS[name](s) for s in range(arguments.seeds)]).T
        print(
            f"| {name} | {gmean(own):.2g} | {covered.mean():.0%} | {gmean(without):.2g} "
            f"| {gmean(without / own):.3g} | {(without / own).min():.3g} |",
            flush=True,
        )
