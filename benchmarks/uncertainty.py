"""Uncertainty studies from a few runs, against direct sampling and closed forms."""

import argparse
import math

import numpy as np
import scipy.stats
import torch
from numpy.typing import NDArray

from gpytorch_degp import DerivativeGP, fit, uq

from .functions import FUNCTIONS, Function

RUNS = {"Borehole": 24, "Ishigami": 40}
RISK = 0.01


def ishigami_indices() -> NDArray:
    """First and total order, in closed form."""
    first, second, both = (1 + math.pi**4 / 50) ** 2 / 2, 49 / 8, 8 * math.pi**8 / 22500
    return np.array([[first, second, 0], [first + both, second, both]]) / (first + second + both)


def truth_of(name: str) -> tuple[dict[str, NDArray], float]:
    """Each result, and the level that the function passes with the chance `RISK`."""
    function = FUNCTIONS[name]

    def f(X: NDArray) -> NDArray:
        return function(torch.from_numpy(X.T)).numpy()

    values = f(scipy.stats.qmc.Sobol(function.dim, rng=1).random_base2(21).T)
    inputs = [scipy.stats.uniform()] * function.dim
    sampled = scipy.stats.sobol_indices(func=f, n=2**19, dists=inputs, rng=1)
    first, total = (
        ishigami_indices() if name == "Ishigami" else (sampled.first_order, sampled.total_order)
    )
    results = {"mean": values.mean(), "variance": values.var(), "failure": np.float64(RISK)}
    return results | {"first order": first, "total order": total}, np.quantile(values, 1 - RISK)


def estimates(function: Function, n: int, seed: int, limit: float) -> dict[str, uq.Estimate]:
    X, y, G = function.sample(n, seed)
    fit(model := DerivativeGP(X, y, grad=G), progress=False)
    inputs = [scipy.stats.uniform()] * function.dim
    moments, indices = (each(model, inputs, seed=seed) for each in (uq.moments, uq.sobol_indices))
    return {
        "mean": moments.mean,
        "variance": moments.variance,
        "failure": uq.failure_probability(model, inputs, above=limit, seed=seed),
        "first order": indices.first_order,
        "total order": indices.total_order,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--designs", type=int, default=20)
    parser.add_argument("--runs", type=int, help="in each design")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Function | Result | Median error | Worst | Designs covered, for the worst input |")
    for name in arguments.names:
        (truth, limit), n = truth_of(name), arguments.runs or RUNS.get(name, 30)
        found = [estimates(FUNCTIONS[name], n, seed, limit) for seed in range(arguments.designs)]
        for key, true in truth.items():
            errors = np.array([np.abs(each[key].value - true).ravel() for each in found])
            covered = (errors <= 2 * np.array([np.ravel(each[key].std) for each in found])).sum(0)
            worst = errors.max(-1) / (1 if np.ndim(true) else abs(true))
            cells = f"{np.median(worst):.1e} | {worst.max():.1e} | {covered.min()} of {len(found)}"
            print(f"| {name} | {key} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
