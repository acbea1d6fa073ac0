"""Error, time and memory past the dense matrix: many points, and many inputs."""

import argparse
import warnings
from functools import partial

import numpy as np
from torch import Tensor

from gpytorch_degp import DerivativeGP, MultiSubmodel, fit

from .data_files import airfoils, split
from .functions import FUNCTIONS, Function
from .measuring import in_new_process, peak_bytes, timed
from .speed import lapack_seconds

TESTED = 2000
LARGE = "vecchia", "groups", "iterative"
VARIANCES = {"iterative": 2}  # each costs that solver as much as all the means


def waves(x: Tensor) -> Tensor:
    a, b, c = x.unbind(-1)
    return (40 * a + 9 * b * c).sin() * (30 * b).cos() + (50 * c * a + 20 * b).sin()


def creases(x: Tensor) -> Tensor:
    a, b, c = x.unbind(-1)
    return ((7 * a + 3 * b * c).sin() + (6 * b).cos() * c).abs() + (20 * (c - a * b)).tanh()


def ridge(x: Tensor) -> Tensor:
    return (x.mean(-1) * x.shape[-1] ** 0.5).sin() + x[..., 0] * x[..., 1]


PROBLEMS = FUNCTIONS | {
    "waves": Function(waves, [(0, 1)] * 3),
    "creases": Function(creases, [(0, 1)] * 3),
    "ridge-105": Function(ridge, [(-1, 1)] * 105),
    "ridge-200": Function(ridge, [(-1, 1)] * 200),
    "ridge-5000": Function(ridge, [(-1, 1)] * 5000),
}
RUNS = {  # the problem, the number of points, and the solver
    "airfoils": [("airfoils", 42_039 - TESTED, "vecchia")],
    "million": [("waves", n, "vecchia") for n in (25_000, 250_000)],
    "wide": [("ridge-5000", 20, "cholesky"), ("ridge-200", 5000, "vecchia")],
    "middling": [("creases", 200, "cholesky"), ("ridge-105", 25, "cholesky")],
    "smooth": [("Morris", 100, "cholesky"), *(("Morris", 500, solver) for solver in LARGE)],
    "rough": [("creases", 500, "cholesky"), *(("creases", 2000, solver) for solver in LARGE)],
}


def data_for(name: str, n: int, seed: int) -> list[Tensor]:
    if name == "airfoils":
        return split(airfoils(), n, seed, TESTED)
    return [*PROBLEMS[name].sample(n, 1000 + seed), *PROBLEMS[name].sample(TESTED, 99)[:2]]


def model_for(solver: str, X: Tensor, y: Tensor, G: Tensor) -> DerivativeGP | MultiSubmodel:
    if solver == "groups":  # of about 500 derivatives each
        return MultiSubmodel(DerivativeGP(X, y, grad=G), G.numel() // 500)
    return DerivativeGP(X, y, grad=G, solver=solver)


def run(name: str, n: int, solver: str, device: str, seed: int) -> str:
    *train, X, y = (part.to(device) for part in data_for(name, n, seed))
    few, truth = VARIANCES.get(solver, TESTED), y.cpu().numpy()
    with warnings.catch_warnings(record=True) as caught:
        model, building = timed(partial(model_for, solver, *train))
        fitting = timed(partial(fit, model, progress=False))[1]
        factorising = timed(model.process)[1]
        (mean, std), predicting = timed(partial(model.predict, X[:few], return_std=True))
        coverage = np.mean(np.abs(mean - truth) < 1.96 * std) if few == TESTED else np.nan
        squares = np.sort(((mean if few == TESTED else model.predict(X)) - truth) ** 2)
    whole, but_one = (np.sqrt(part.mean()) / truth.std() for part in (squares, squares[:-1]))
    return (
        f"| {name} | {n} | {solver} | {whole:.2g} | {but_one:.2g} | {coverage:.0%} "
        f"| {building + fitting + factorising:.1f} | {1e3 * predicting / few:.2f} "
        f"| {peak_bytes(device) / 2**30:.2f} | {model.described()} | {len(caught)} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(RUNS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"LAPACK's potrf + potri on 2,100 rows takes {lapack_seconds(2100):.3f} s.")
    print(
        "| Problem | n | Solver | RMSE/std | Without the worst point | Coverage | Setting up, s "
        "| Mean and variance, ms | Peak GiB | Structure | Warnings |"
    )
    for part in arguments.parts:
        for each in RUNS[part]:
            print(in_new_process(run, *each, arguments.device, arguments.seed), flush=True)
