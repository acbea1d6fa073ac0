"""Random problems with default settings: none may crash, and few may be confidently wrong.

Every other problem is awkward in its form, and must give finite results. The rest have a hard
function or wrong data, and their answers are judged on fresh points.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpytorch_degp import DerivativeGP, Partial, fit, leave_one_out

from . import awkward
from .functions import Function, errors

LOW_COVERAGE, ERROR_RATIO, MAX_SHARE = 0.5, 2, 0.02
FEATURES = ["smooth", "step", "kink", "ripples", "idle inputs"]
FAULTS = ["none", "bad value", "bad gradient", "wrong scale", "wrong column", "noise"]


def hard_function(rng: np.random.Generator, feature: str, d: int) -> Callable[[Tensor], Tensor]:
    W, phase = torch.from_numpy(rng.normal(size=(d, 4))) * 2 / d**0.5, rng.uniform(0, 6)
    if feature == "idle inputs":
        W[2:] = 0
        W *= (d / 2) ** 0.5
    height, frequency = 10 ** rng.uniform(-2.5, -1), 10 ** rng.uniform(2, 3.5)

    def f(X: Tensor) -> Tensor:
        a, b, c, edge = ((X - 0.5) @ W).unbind(-1)
        extra = {
            "step": edge > 0,
            "kink": edge.abs(),
            "ripples": height * (frequency * X).sin().sum(-1),
        }
        return (2 * a + phase).sin() + b * c / 2 + (c / 2).exp() + extra.get(feature, 0)

    return f


def spoil(rng: np.random.Generator, fault: str, y: Tensor, G: Tensor) -> None:
    row = rng.integers(len(y))
    match fault:
        case "bad value":
            y[row] = rng.choice([-999, 1e6, 10 * float(y.abs().max())])
        case "bad gradient":
            G[row] *= rng.choice([0, -1, 10, 100])
        case "wrong scale":
            G *= rng.choice([0.1, 0.5, 1.2, 2, 10])
        case "wrong column":
            G[:, rng.integers(2)] *= rng.choice([0, -1, 3])
        case "noise":
            G += G.std() * 10 ** rng.uniform(-3, -0.5) * torch.from_numpy(rng.normal(size=G.shape))


def hard_problem(seed: int) -> tuple[str, *tuple[Tensor, ...]]:
    """Its name; points, values and gradients to learn from; and points and values to test on."""
    rng = np.random.default_rng(seed)
    feature, fault = rng.choice(FEATURES), rng.choice(FAULTS, p=[0.4, *[0.12] * 5])
    d = int(rng.choice([8, 12] if feature == "idle inputs" else [2, 3, 4]))
    function = Function(hard_function(rng, feature, d), [(0, 1)] * d)
    X, y, G = function.sample(int(rng.choice([15, 20, 30])), seed)
    spoil(rng, fault, y, G)
    return f"{feature}, {fault}", X, y, G, *function.sample(300, 99)[:2]


def verdicts_on(seed: int) -> list[str]:
    """What is wrong with the answer to a hard problem."""
    (name, X, y, G, *test), results = hard_problem(seed), []
    for model in DerivativeGP(X, y, grad=G), DerivativeGP(X, y):
        fit(model, progress=False)
        results.append(errors(model, *test, with_noise=False))
    (error, coverage), (alone, _) = results
    verdicts = ["overconfident"] * (coverage < LOW_COVERAGE)
    verdicts += ["worse than values alone"] * (error > ERROR_RATIO * alone)
    if verdicts:
        print(f"Problem {seed}, {name}: {error / alone:.2g} times, {coverage:.0%}", flush=True)
    return ["judged", *verdicts]


def survived(seed: int) -> list[str]:
    """Raises unless an awkward problem gives finite results."""
    model, X = awkward.problem(seed)
    if not len(model.data):
        return ["no data"]
    try:
        fit(model, progress=False)
    except ValueError as error:
        if "groups hold a value" not in str(error):
            raise
        return ["refused, as documented"]
    posterior = model.posterior(X, operators=[Partial(), Partial(0)])
    results = [posterior.mean, posterior.variance.sqrt(), posterior.rsample()]
    if len(model.train_targets) > 1 and len(model.data.points) > 1:
        results.append(leave_one_out(model).mean)
    if not all(result.isfinite().all() for result in results):
        raise FloatingPointError("a NaN, an infinity or a negative variance")
    return ["finite"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=400)
    parser.add_argument("--first", type=int, default=0, help="the first problem's seed")
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for seed in range(arguments.first, arguments.first + arguments.problems):
        try:
            counts.update(verdicts_on(seed) if seed % 2 else survived(seed))
        except Exception as error:
            counts["failed"] += 1
            print(f"Problem {seed}: {error!r}", flush=True)
    print(dict(counts))
    wrong = max(counts["overconfident"], counts["worse than values alone"])
    sys.exit(counts["failed"] > 0 or wrong > MAX_SHARE * counts["judged"])
