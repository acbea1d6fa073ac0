"""Evaluations that the local search needs, beside SciPy's from the same starts."""

import argparse
import contextlib
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import scipy.optimize
from numpy.typing import NDArray
from scipy.stats import gmean

from gpytorch_degp.optimize import minimize

from .designs import DESIGNS, Design, Objective, smooth_functions

LIMIT, NOISE, NOISY_EVALUATIONS = 500, 0.05, 150
TIGHT = {
    "L-BFGS-B": {"ftol": 0, "gtol": 0},
    "SLSQP": {"ftol": 1e-16, "maxiter": LIMIT},
    "BFGS": {"gtol": 0},
}
OURS = "ours"


class Enough(Exception):
    """The target or the limit is reached."""


def run(method: str, fun: Objective, x0: NDArray, **problem: object) -> None:
    with contextlib.suppress(Enough):
        if method == OURS:
            minimize(fun, x0, search="local", max_evaluations=LIMIT, progress=False, **problem)
        else:
            problem = {} if method == "BFGS" else problem  # it takes no bounds, and none is active
            scipy.optimize.minimize(fun, x0, (), method, True, options=TIGHT[method], **problem)


def values_seen(method: str, fun: Objective, x0: NDArray, target: float, limit: int) -> list[float]:
    """At each new point, until one is below `target`."""
    values: list[float] = []

    @cache
    def counted(key: bytes) -> tuple[float, NDArray]:
        value, slope = fun(np.frombuffer(key))
        values.append(value)
        if value < target or len(values) == limit:
            raise Enough
        return value, slope

    run(method, lambda x: counted(x.tobytes()), x0, bounds=[(-2, 2)] * len(x0))
    return values


def start(d: int, seed: int) -> NDArray:
    return np.random.default_rng(seed).uniform(-2, 2, d)


def table(rows: dict[str, Callable[[str, int], float]], methods: list[str], seeds: int) -> None:
    """The median over the seeds at which each method gets there, and how many it misses."""
    print(f"| Problem | {' | '.join(methods)} |")
    medians = []
    for name, measure in rows.items():
        found = np.array([[measure(method, seed) for seed in range(seeds)] for method in methods])
        medians.append(np.nanmedian(found, 1))
        misses = (f" ({count} missed)" * bool(count) for count in np.isnan(found).sum(1))
        cells = (f"{median:.3g}{note}" for median, note in zip(medians[-1], misses, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    ratios = gmean(np.array(medians)[:, :1] / medians)
    print(f"| Ours over theirs | {' | '.join(f'{ratio:.2g}' for ratio in ratios)} |")


def local(seeds: int) -> None:
    """Evaluations to a value under 1e-8. Rosenbrock's other minimum is a miss."""

    def measure(fun: Objective, d: int, method: str, seed: int) -> float:
        values = values_seen(method, fun, start(d, seed), 1e-8, LIMIT)
        return len(values) if values[-1] < 1e-8 else np.nan

    functions = ((f"{k}-{d}", f, d) for d in (10, 20) for k, f in smooth_functions(d).items())
    table({name: partial(measure, f, d) for name, f, d in functions}, [OURS, *TIGHT], seeds)


def noisy(seeds: int) -> None:
    """The lowest value in 150 evaluations, with noise on each entry of the gradient."""

    def measure(fun: Objective, d: int, method: str, seed: int) -> float:
        def spoiled(x: NDArray) -> tuple[float, NDArray]:
            value, slope = fun(x)
            return value, slope + NOISE * rng.normal(size=d)

        rng = np.random.default_rng(seed)
        return max(min(values_seen(method, spoiled, start(d, seed), 0, NOISY_EVALUATIONS)), 1e-16)

    functions = (
        (f"{k}-{d}", f, d) for d in (10, 20) for k, f in [*smooth_functions(d).items()][:4]
    )
    table({name: partial(measure, f, d) for name, f, d in functions}, [OURS, *TIGHT], seeds)


def evaluations_to_solve(design: Design, method: str, seed: int) -> float:
    """From a random start, to a point that is feasible to 1e-6 and within 0.1% of the optimum."""
    equal = slice(1, 1 + design.equalities)

    @cache
    def counted(key: bytes) -> tuple[NDArray, NDArray]:
        values, slopes = design.evaluate(np.frombuffer(key))
        feasible = min([*values[1:], *-values[equal]]) > -1e-6
        if feasible and abs(values[0] / design.minimum - 1) < 1e-3:
            solved.append(counted.cache_info().misses)
            raise Enough
        return values, slopes

    def part(rows: slice | int, which: int, x: NDArray) -> NDArray:
        return counted(x.tobytes())[which][rows].copy()

    solved: list[int] = []
    kinds = {"ineq": slice(equal.stop, None), **({"eq": equal} if design.equalities else {})}
    constraints = [
        {"type": kind, "fun": partial(part, rows, 0), "jac": partial(part, rows, 1)}
        for kind, rows in kinds.items()
    ]
    x0 = np.random.default_rng(seed).uniform(*np.transpose(design.bounds))
    run(
        method,
        lambda x: (part(0, 0, x), part(0, 1, x)),
        x0,
        bounds=design.bounds,
        constraints=constraints,
    )
    return solved[0] if solved else np.nan


def constrained(seeds: int) -> None:
    rows = {name: partial(evaluations_to_solve, design) for name, design in DESIGNS.items()}
    table(rows, [OURS, "SLSQP"], 2 * seeds)


def cost(seeds: int) -> None:
    """CPU time per local iteration, early and late in one long search."""
    times: list[float] = []
    fun = smooth_functions(30)["Rosenbrock"]
    options = {"search": "local", "max_evaluations": 130, "progress": False}
    minimize(fun, -np.ones(30), callback=lambda x: times.append(time.process_time()), **options)
    early, late = np.diff(times)[30:50].mean(), np.diff(times)[-20:].mean()
    print(f"{1e3 * early:.0f} ms at 40 points, and {1e3 * late:.0f} ms at {len(times) - 10}.")


PARTS = {part.__name__: part for part in (local, noisy, constrained, cost)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.seeds)
