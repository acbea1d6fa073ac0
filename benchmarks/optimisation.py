"""Whole BoTorch loops, with this package's models and with `SingleTaskGP` on the values alone."""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from botorch.acquisition import (
    AcquisitionFunction,
    LinearMCObjective,
    LogExpectedImprovement,
    PosteriorMean,
    qKnowledgeGradient,
    qLogNoisyExpectedImprovement,
)
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, BraninCurrin, Hartmann
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from gpytorch_degp import DerivativeGP, MultiOutputGP, fit
from gpytorch_degp.acquisition import qDerivativeKnowledgeGradient

from .measuring import in_release

HARTMANN, BRANIN, TWO_GOALS = Hartmann(negate=True), Branin(negate=True), BraninCurrin(negate=True)
OURS, PEER = "ours", "SingleTaskGP"


class Loop(NamedTuple):
    """To maximise in the unit cube, from d + 2 Sobol points."""

    outputs: Callable[[Tensor], Tensor]  # (n, d) → (n, m)
    dim: int
    budget: int
    acquisition: Callable[[Model, Tensor, Tensor], AcquisitionFunction]
    regret: Callable[[Model, Tensor], float]
    noise: float = 0.0  # of the spread of the values, and of each slope


def hartmann_in_a_ball(X: Tensor) -> Tensor:
    return torch.stack([HARTMANN(X), X.norm(dim=-1) - 1], -1)


def branin(X: Tensor) -> Tensor:
    return BRANIN(torch.lerp(*BRANIN.bounds, X))[:, None]


def constrained(model: Model, X: Tensor, Y: Tensor) -> AcquisitionFunction:
    first = LinearMCObjective(X.new_tensor([1, 0]))
    return qLogNoisyExpectedImprovement(model, X, None, first, constraints=[lambda Y: Y[..., 1]])


def hypervolume(model: Model, X: Tensor, Y: Tensor) -> AcquisitionFunction:
    reference = TWO_GOALS.ref_point
    return qLogNoisyExpectedHypervolumeImprovement(model, reference, X, prune_baseline=True)


def knowledge_gradient(model: Model, X: Tensor, Y: Tensor) -> AcquisitionFunction:
    kind = qKnowledgeGradient if isinstance(model, SingleTaskGP) else qDerivativeKnowledgeGradient
    return kind(model, num_fantasies=16)


LOOPS = {
    "LogEI": Loop(
        lambda X: HARTMANN(X)[:, None],
        6,
        40,
        lambda model, X, Y: LogExpectedImprovement(model, Y.max()),
        lambda _, Y: HARTMANN.optimal_value - Y.max(),
    ),
    "qLogNEI": Loop(
        hartmann_in_a_ball,
        6,
        30,
        constrained,
        lambda _, Y: HARTMANN.optimal_value - (Y[:, 0] * (Y[:, 1] <= 0)).max(),
    ),
    "qLogNEHVI": Loop(
        TWO_GOALS,
        2,
        24,
        hypervolume,
        lambda _, Y: (
            TWO_GOALS.max_hv - DominatedPartitioning(TWO_GOALS.ref_point, Y).compute_hypervolume()
        ),
    ),
    "KG": Loop(
        branin,
        2,
        14,
        knowledge_gradient,
        lambda model, _: BRANIN.optimal_value - branin(maximised(PosteriorMean(model), 2)),
        noise=0.05,
    ),
}


def maximised(acquisition: AcquisitionFunction, d: int) -> Tensor:
    bounds = torch.tensor([[0.0] * d, [1.0] * d], dtype=torch.float64)
    raw_samples = 64 if isinstance(acquisition, qKnowledgeGradient) else 512
    return optimize_acqf(acquisition, bounds, 1, 10, raw_samples, {"maxiter": 200})[0]


def fitted(method: str, X: Tensor, results: Tensor, earlier: Model | None) -> Model:
    Y, J = results[..., 0], results[..., 1:]
    if method == PEER:
        model = SingleTaskGP(X, Y)
        return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model
    model = MultiOutputGP(X, Y, grad=J) if Y.shape[1] > 1 else DerivativeGP(X, Y, grad=J[:, 0])
    fit(model, start_from=earlier, progress=False)
    return model


def exact_results(loop: Loop, X: Tensor) -> Tensor:
    """Each output's value and gradient, `(n, m, 1 + d)`."""
    J = torch.autograd.functional.jacobian(lambda X: loop.outputs(X).sum(0), X)
    return torch.cat([loop.outputs(X)[..., None], J.transpose(0, 1)], -1)


def run(loop: Loop, method: str, seed: int) -> list[float]:
    """The regret; the seconds of each step, and of its fit; and the share of steps that warn."""
    torch.manual_seed(seed)
    points = torch.quasirandom.SobolEngine(loop.dim, True, seed).draw(64, dtype=torch.float64)
    noise = loop.noise * exact_results(loop, points).std(0)

    def measured(X: Tensor) -> Tensor:
        return torch.normal(exact_results(loop, X), noise)

    X, model, steps = points[: loop.dim + 2], None, []
    results = measured(X)
    while len(X) < loop.budget:
        with warnings.catch_warnings(record=True, action="always") as caught:
            start = time.process_time()
            model, fitting = fitted(method, X, results, model), time.process_time() - start
            x = maximised(loop.acquisition(model, X, results[..., 0]), loop.dim)
        failed = any("Optimization failed" in str(each.message) for each in caught)
        steps.append([time.process_time() - start, fitting, failed])
        X, results = torch.cat([X, x]), torch.cat([results, measured(x)])
    model = fitted(method, X, results, model) if loop.noise else model
    return [float(loop.regret(model, results[..., 0])), *np.mean(steps, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=list(LOOPS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--release", help="a commit whose models to run instead")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = range(arguments.seeds)
    if arguments.json:
        return print(json.dumps([run(LOOPS[arguments.loops[0]], OURS, seed) for seed in seeds]))
    print("| Loop | Model | Median regret | Worst | Seconds a step | Of that, fitting | Retries |")
    for name in arguments.loops:
        if commit := arguments.release:
            options = name, "--json", f"--seeds={len(seeds)}"
            found = {commit: in_release(commit, "benchmarks.optimisation", *options)}
        else:
            # In turns, so that a drift in the machine's speed meets both.
            turns = [{m: run(LOOPS[name], m, seed) for m in (OURS, PEER)} for seed in seeds]
            found = {m: [each[m] for each in turns] for m in (OURS, PEER)}
        for method, table in found.items():
            regrets, (_, seconds, fitting, retries) = np.array(table)[:, 0], np.mean(table, 0)
            print(
                f"| {name} | {method} | {np.median(regrets):.2g} | {regrets.max():.2g} "
                f"| {seconds:.2f} | {fitting:.2f} | {retries:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
