"""`adaptive` on published reliability problems, against fixed designs, and with costs."""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from gpytorch_degp import DerivativeGP, adaptive, fit

from .functions import FUNCTIONS, Function
from .suite import POINTS

SMALL = [name for name in POINTS if FUNCTIONS[name].dim <= 8]
TARGET = 0.05


class Reliability(NamedTuple):
    """It fails below zero."""

    f: Callable[[Tensor], Tensor]
    inputs: list[Any]
    probability: float


def four_branches(x: Tensor) -> Tensor:
    gap, total = x[0] - x[1], (x[0] + x[1]) / math.sqrt(2)
    return torch.minimum(3 + 0.1 * gap**2 - total.abs(), 6 / math.sqrt(2) - gap.abs())


def oscillator(x: Tensor) -> Tensor:
    mass, first, second, reach, force, duration = x
    rate = ((first + second) / mass).sqrt()
    return 3 * reach - (2 * force / (mass * rate**2) * (rate * duration / 2).sin()).abs()


def oscillator_under(*force: float) -> list[Any]:
    pairs = (1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05), force, (1, 0.2)
    return [stats.norm(*pair) for pair in pairs]


def resonance(x: Tensor) -> Tensor:
    return 15 - ((1 - x[0] ** 2) ** 2 + (2 * x[1] * x[0]) ** 2).rsqrt()


NORMAL = stats.norm()
RELIABILITY = {
    "four branches": Reliability(four_branches, [NORMAL] * 2, 4.457e-3),
    "oscillator": Reliability(oscillator, oscillator_under(1, 0.2), 2.83e-2),
    "rare oscillator": Reliability(oscillator, oscillator_under(0.45, 0.075), 1.55e-8),
    "hyperbolas": Reliability(lambda x: 12.5 - x.prod().abs(), [NORMAL] * 2, 8.035e-7),
    "exponentials": Reliability(lambda x: x.sum() - 8.951, [stats.expon()] * 20, 9.906e-4),
    "resonance": Reliability(resonance, [(0.2, 1.8), (0.02, 0.1)], 3.9e-3),
}


def simulator(f: Callable[[Tensor], Tensor]) -> Callable:
    def simulate(x: NDArray, axes: Any = slice(None)) -> tuple[float, NDArray]:
        slopes, value = torch.func.grad_and_value(f)(torch.tensor(x))
        return value.item(), slopes.numpy()[axes]

    return simulate


def failure(names: list[str], seeds: range) -> None:
    print("| Problem | Median runs | Most | Within 10% | Worst | Successes | Seconds a run |")
    for name in names or RELIABILITY:
        (f, inputs, truth), start = RELIABILITY[name], time.process_time()
        found = [adaptive.learn_failure(simulator(f), inputs, below=0, seed=s) for s in seeds]
        runs = [each.nfev for each in found]
        misses = np.abs([each.probability.value / truth - 1 for each in found])
        print(
            f"| {name} | {np.median(runs):g} | {max(runs)} | {np.sum(misses < 0.1)} "
            f"| {misses.max():.1%} | {sum(each.success for each in found)} "
            f"| {(time.process_time() - start) / sum(runs):.1f} |",
            flush=True,
        )


def error_of(model: DerivativeGP, f: Function) -> float:
    truth = f(test := f.design(2000, 99)).numpy()
    return np.sqrt(np.mean((model.predict(test) - truth) ** 2)) / truth.std()


def learned(f: Function, **options: Any) -> adaptive.Learned:
    return adaptive.learn(simulator(lambda x: f(x[None])[0]), [(0, 1)] * f.dim, **options)


def study(name: str, seed: int) -> list[float]:
    """The errors of the chosen runs and of a Latin hypercube; and that of any first success."""
    f, n = FUNCTIONS[name], POINTS[name]
    learner, claimed = adaptive.Learner([(0, 1)] * f.dim, target=TARGET, seed=seed), np.nan
    while len(learner.history) < n:
        (x,) = learner.ask()
        learner.tell(x, *simulator(lambda x: f(x[None])[0])(x))
        if np.isnan(claimed) and learner.converged:
            claimed = error_of(learner.result().model, f)
    X, y, G = f.sample(n, seed)
    fit(fixed := DerivativeGP(X, y, grad=G), progress=False)
    return [error_of(learner.result().model, f), error_of(fixed, f), claimed]


def accuracy(names: list[str], seeds: range) -> None:
    """With as many runs as the suite's designs."""
    print(
        "| Function | Runs | Error | Latin hypercube | Gain | Successes | Within twice the target |"
    )
    gains = []
    for name in names or SMALL:
        *errors, claimed = np.transpose([study(name, seed) for seed in seeds])
        ours, theirs = stats.gmean(errors, 1)
        gains.append([theirs / ours, np.divide(*stats.gmean(np.maximum(errors, 1e-3), 1)[::-1])])
        print(
            f"| {name} | {POINTS[name]} | {ours:.2g} | {theirs:.2g} | {theirs / ours:.3g} "
            f"| {np.sum(claimed >= 0)} | {np.sum(claimed < 2 * TARGET)} |",
            flush=True,
        )
    plain, floored = stats.gmean(gains)
    print(f"The mean gain is {plain:.2f}, or {floored:.2f} if errors under 0.001 count as 0.001.")


def costs(names: list[str], seeds: range, gradients: int = 12) -> None:
    """A direction costs half a value. The budget is that of so many runs with their gradients."""
    print("| Function | By cost | Always the gradient | Gain |")
    for name in names or ("Borehole", "OTL", "Friedman", "Corner peak", "Ishigami"):
        f, errors = FUNCTIONS[name], []
        options = {"costs": {"value": 1, "direction": 0.5}, "budget": gradients * (1 + f.dim / 2)}
        for seed in seeds:
            own = learned(f, target=0, max_evaluations=999, seed=seed, **options)
            whole = learned(f, target=0, max_evaluations=gradients, seed=seed)
            errors.append([error_of(own.model, f), error_of(whole.model, f)])
        ours, theirs = stats.gmean(errors)
        print(f"| {name} | {ours:.2g} | {theirs:.2g} | {theirs / ours:.2f} |", flush=True)


def speed(names: list[str], seeds: range) -> None:
    """Ten steps from 50 runs with 10 inputs, refits included."""
    simulate = simulator(lambda x: (x @ x.flip(0)).sin() + (-x[:3].sum()).exp())
    learner, seconds = adaptive.Learner([(0, 1)] * 10), []
    for x in learner.ask(49):
        learner.tell(x, *simulate(x))
    for _ in range(11):
        start, (x,) = time.process_time(), learner.ask()
        seconds.append(time.process_time() - start)
        learner.tell(x, *simulate(x))
    print(
        f"The first choice takes {seconds[0]:.1f} s, and later ones {np.mean(seconds[1:]):.1f} s."
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (failure, accuracy, costs, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    parts[arguments.part](
        arguments.names, range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    )
