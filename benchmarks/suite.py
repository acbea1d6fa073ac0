"""Problems of different character: error, coverage and time."""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.stats import gmean
from torch import Tensor

from gpytorch_degp import DerivativeGP, fit

from .data_files import OUTPUTS, load, split
from .functions import FUNCTIONS, errors
from .measuring import in_release

SEEDS = 3, 4, 5
FLOOR = 1e-3  # smaller errors count as this in a gain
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
NAMES = [*POINTS, *OUTPUTS]


def problem(name: str, seed: int, folder: Path) -> list[Tensor]:
    """Points, values and gradients to learn from; and points and values to test on."""
    if name in OUTPUTS:
        file, output, n = OUTPUTS[name]
        return split(load(folder, file, output), n, seed)
    return [*FUNCTIONS[name].sample(POINTS[name], seed), *FUNCTIONS[name].sample(500, 99)[:2]]


def measure(name: str, seed: int, folder: Path, device: str) -> list[float]:
    """RMSE over the test values' spread, coverage, and CPU seconds."""
    X, y, G, X_test, y_test = (part.to(device) for part in problem(name, seed, folder))
    model, start = DerivativeGP(X, y, grad=G), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        fit(model, progress=False)
    seconds = time.process_time() - start
    rmse, coverage = errors(model, X_test, y_test, with_noise=False)
    return [rmse / float(y_test.std()), coverage, seconds]


def tabulate(found: np.ndarray, released: np.ndarray | None) -> None:
    """Each is `measure` for every problem and seed."""
    errors, coverages = gmean(found[..., 0], 1), found[..., 1].mean(1)
    print("| Problem | Error | Coverage |")
    for name, error, coverage in zip(NAMES, errors, coverages, strict=True):
        print(f"| {name} | {error:.2g} | {coverage:.0%} |")
    for kind, rows in ("Functions", slice(len(POINTS))), ("Real data", slice(len(POINTS), None)):
        seconds = found[rows, :, 2].mean()
        print(f"{kind}: coverage {coverages[rows].mean():.1%}, and {seconds:.1f} s for a fit.")
        if released is not None:
            gains = gmean(released[rows, :, 0], 1).clip(FLOOR) / errors[rows].clip(FLOOR)
            share = seconds / released[rows, :, 2].mean()
            print(f"The mean gain is {gmean(gains):.2f}, and the least {gains.min():.2f}.")
            print(f"The fits take {share:.2f} of the release's time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the real data")
    parser.add_argument("--json", action="store_true", help="print this version's figures alone")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--release", help="a commit to compare with, which runs on the CPU")
    arguments = parser.parse_args()
    folder, device = arguments.folder.resolve(), arguments.device
    torch.set_num_threads(1)
    found = [[measure(name, seed, folder, device) for seed in SEEDS] for name in NAMES]
    if arguments.json:
        return print(json.dumps(found))
    released = None
    if commit := arguments.release:
        released = np.array(in_release(commit, "benchmarks.suite", str(folder), "--json"))
    tabulate(np.array(found), released)


if __name__ == "__main__":
    main()
