"""Twenty-one problems of different character: error, coverage and time, beside release 0.1."""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpytorch_degp import DerivativeGP, fit

from .functions import FUNCTIONS, errors
from .measuring import in_release
from .real_data import load, split

RELEASE, SEEDS = "b489f26", (3, 4, 5)
MAX_GAIN = 100  # so that no one problem decides the mean
POINTS = {
    "Borehole": 16,
    "OTL": 18,
    "Robot arm": 32,
    "Ishigami": 30,
    "Sobol G": 30,
    "Goldstein-Price": 20,
    "Ridge": 20,
    "Corner peak": 24,
    "Shock": 30,
    "Max stress": 24,
    "Friedman": 15,
    "Hartmann-6": 30,
    "Levy-4": 24,
    "Ackley-3": 24,
    "Styblinski-Tang-8": 24,
    "Rosenbrock-8": 24,
}
DATA = {  # the file, which of its outputs, and the number of points
    "NACA lift": ("naca0012", 0, 20),
    "NACA drag": ("naca0012", 1, 20),
    "ONERA drag": ("onera_m6", 1, 12),
    "MHD velocity": ("mhd_generator", 0, 25),
    "MHD field": ("mhd_generator", 1, 25),
}
TERMS = ["additive", "subspace", "rough", "bowl"]
INGREDIENTS = ["warp", "output_warp", *TERMS]


def problem(name: str, seed: int, folder: Path) -> list[Tensor]:
    """Points, values and gradients to learn from; and points and values to test on."""
    if name in DATA:
        file, output, n = DATA[name]
        return split(load(folder, file, output), n, seed)
    return [*FUNCTIONS[name].sample(POINTS[name], seed), *FUNCTIONS[name].sample(500, 99)[:2]]


def measure(name: str, folder: Path, without: list[str]) -> list[float]:
    """RMSE over the test values' spread, as a geometric mean; mean coverage; mean CPU seconds."""
    options = {key: None for key in without if key not in TERMS}
    search = {"consider": set(TERMS) - set(without)} if without else {}
    results = []
    for seed in SEEDS:
        X, y, G, X_test, y_test = problem(name, seed, folder)
        model, start = DerivativeGP(X, y, grad=G, **options), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            fit(model, progress=False, **search)
        seconds = time.process_time() - start
        rmse, coverage = errors(model, X_test, y_test, with_noise=False)
        results.append([np.log(rmse / float(y_test.std())), coverage, seconds])
    log_error, coverage, seconds = np.mean(results, 0)
    return [np.exp(log_error), coverage, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the real data")
    parser.add_argument("--json", action="store_true", help="print this version's figures alone")
    parser.add_argument(
        "--without", nargs="+", action="append", choices=INGREDIENTS, default=[],
        help="also run without these ingredients; may be given several times",
    )  # fmt: skip
    arguments, names = parser.parse_args(), [*POINTS, *DATA]
    folder = arguments.folder.resolve()
    torch.set_num_threads(1)
    if arguments.json:
        return print(json.dumps([measure(name, folder, []) for name in names]))
    released = np.array(in_release(RELEASE, "benchmarks.suite", str(folder), "--json"))
    for without in [[], *arguments.without]:
        found = np.array([measure(name, folder, without) for name in names])
        gains = released[:, 0] / found[:, 0]
        print(f"Without {', '.join(without) or 'nothing'}:")
        print("| Problem | Error | Gain | Coverage | CPU s | Release 0.1, CPU s |")
        for name, gain, (error, coverage, seconds), old in zip(
            names, gains, found, released[:, 2], strict=True
        ):
            times = f"{seconds:.1f} | {old:.1f}"
            print(f"| {name} | {error:.2g} | {gain:.3g} | {coverage:.0%} | {times} |")
        logs = np.log(np.minimum(gains, MAX_GAIN))
        print(
            f"Gain {np.exp(logs.mean()):.2f} overall, {np.exp(logs[-len(DATA) :].mean()):.2f} on "
            f"real data, {gains.min():.2f} at worst. Coverage {found[:, 1].mean():.1%}, "
            f"{found[:, 1].min():.0%} at worst. "
            f"Time {found[:, 2].sum() / released[:, 2].sum():.2f} of release 0.1's.",
            flush=True,
        )


if __name__ == "__main__":
    main()
