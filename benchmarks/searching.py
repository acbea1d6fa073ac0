"""Regret of the global search, beside restarted L-BFGS-B."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import torch
from numpy.typing import NDArray

from gpytorch_degp.optimize import Optimizer, minimize

from .functions import FUNCTIONS, Function

BUDGETS = {
    "Branin": 20,
    "Rosenbrock-4": 30,
    "Styblinski-Tang-4": 30,
    "Hartmann-6": 30,
    "Levy-6": 40,
    "Ackley-5": 40,
}
TIE, FLOOR = 1e-6, 1e-12

Method = Callable[[Function, int, int], NDArray]
"""From a function, a budget and a seed, to the value at each evaluation."""


def evaluated(function: Function, X: NDArray) -> tuple[NDArray, NDArray]:
    y, G = function.with_gradient(torch.tensor(np.atleast_2d(X)))
    return y.numpy(), G.numpy()


def ours(function: Function, budget: int, seed: int) -> NDArray:
    optimizer = Optimizer([(0, 1)] * function.dim, max_evaluations=budget, seed=seed)
    X = function.design(function.dim + 2, seed).numpy()
    while True:
        optimizer.tell(X, *evaluated(function, X))
        if len(optimizer.history) == budget:
            return optimizer.history.y
        X = optimizer.ask()


def restarted_lbfgsb(function: Function, budget: int, seed: int) -> NDArray:
    """The same first points; then descents from the best of them, and from random points."""
    design, rng = function.design(function.dim + 2, seed).numpy(), np.random.default_rng(seed)
    values = evaluated(function, design)[0].tolist()

    def fun(x: NDArray) -> tuple[float, NDArray]:
        (y,), (slope,) = evaluated(function, x)
        if not (design == x).all(-1).any():  # those are already paid for
            values.append(y)
        return y, slope

    start, bounds = design[np.argmin(values)], [(0, 1)] * function.dim
    while len(values) < budget:
        scipy.optimize.minimize(fun, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-10)
        start = rng.random(function.dim)
    return np.array(values[:budget])


METHODS: dict[str, Method] = {
    "Optimizer": ours,
    "L-BFGS-B": restarted_lbfgsb,
}


def constrained_step() -> float:
    """CPU seconds for each of the default 120 steps, with 10 inputs and 10 constraints."""
    A, C = np.random.default_rng(0).normal(size=(2, 10, 10)) * [[[0.7]], [[0.3]]]
    limits = scipy.optimize.NonlinearConstraint(
        lambda x: np.sin(A @ x) + 0.15 * ((x - C) ** 2).sum(-1),
        -np.inf,
        1.2,
        lambda x: np.cos(A @ x)[:, None] * A + 0.3 * (x - C),
    )
    start = time.process_time()
    result = minimize(
        lambda x: ((x**2 + np.sin(3 * x)).sum(), 2 * x + 3 * np.cos(3 * x)),
        np.ones(10),
        bounds=[(-2, 2)],
        constraints=limits,
        progress=False,
    )
    return (time.process_time() - start) / result.nfev


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(BUDGETS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", type=Path, default=Path("regret.png"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    names = arguments.functions
    figure, axes = plt.subplots(
        1, len(names), figsize=(3 * len(names), 3), squeeze=False, layout="constrained"
    )
    print("| Function | Method | Median regret | Seeds the first wins or ties | CPU s/iteration |")
    for name, ax in zip(names, axes[0], strict=True):
        function, budget, finals = FUNCTIONS[name], BUDGETS[name], []
        for method in arguments.methods:
            start, run = time.process_time(), METHODS[method]
            seeds = arguments.seeds
            values = np.array([run(function, budget, seed) for seed in range(seeds)])
            seconds = (time.process_time() - start) / seeds / (budget - function.dim - 2)
            regrets = (np.minimum.accumulate(values, 1) - function.minimum).clip(FLOOR)
            finals.append(regrets[:, -1])
            low, median, high = np.quantile(regrets, [0.25, 0.5, 0.75], axis=0)
            ax.semilogy(range(1, budget + 1), median, label=method)
            ax.fill_between(range(1, budget + 1), low, high, alpha=0.2)
            wins = f"{(finals[0][:seeds] <= finals[-1] + TIE).sum()} of {seeds}"
            print(f"| {name} | {method} | {median[-1]:.2g} | {wins} | {seconds:.2f} |", flush=True)
        ax.set(title=name, xlabel="evaluations")
    print(f"Under constraints, a step takes {constrained_step():.2f} s.")
    axes[0, 0].set_ylabel("regret: median and quartiles")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(),
        loc="upper center",
        ncols=4,
        bbox_to_anchor=(0.5, -0.05),
    )
    figure.savefig(arguments.plot, dpi=90, bbox_inches="tight")


if __name__ == "__main__":
    main()
