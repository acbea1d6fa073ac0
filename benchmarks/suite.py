"""Twenty-one problems of different character: error, coverage and time, beside release 0.1."""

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

from .data_files import load, split
from .functions import FUNCTIONS, errors
from .measuring import in_release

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
WARPS = ["warp", "output_warp"]
NAMES = [*POINTS, *DATA]


def problem(name: str, seed: int, folder: Path) -> list[Tensor]:
    """Points, values and gradients to learn from; and points and values to test on."""
    if name in DATA:
        file, output, n = DATA[name]
        return split(load(folder, file, output), n, seed)
    return [*FUNCTIONS[name].sample(POINTS[name], seed), *FUNCTIONS[name].sample(500, 99)[:2]]


def measure(
    name: str, seed: int, folder: Path, device: str, without: str | None = None
) -> list[float]:
    """RMSE over the test values' spread, coverage, and CPU seconds."""
    options = {without: None} if without in WARPS else {}
    search = {"consider": set(TERMS) - {without}} if without in TERMS else {}
    X, y, G, X_test, y_test = (part.to(device) for part in problem(name, seed, folder))
    model, start = DerivativeGP(X, y, grad=G, **options), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        fit(model, progress=False, **search)
    seconds = time.process_time() - start
    rmse, coverage = errors(model, X_test, y_test, with_noise=False)
    return [rmse / float(y_test.std()), coverage, seconds]


def mean_gain(gains: np.ndarray) -> float:
    return float(gmean(np.minimum(gains, MAX_GAIN)))


def compare(found: np.ndarray, released: np.ndarray) -> None:
    """Each is `measure` for every problem and seed."""
    own, gains = gmean(found[..., 0], 1), gmean(released[..., 0] / found[..., 0], 1)
    coverages = found[..., 1].mean(1)
    print("| Problem | Error | Gain | Coverage |")
    for name, error, gain, coverage in zip(NAMES, own, gains, coverages, strict=True):
        print(f"| {name} | {error:.2g} | {gain:.3g} | {coverage:.0%} |")
    print(
        f"Gain {mean_gain(gains):.2f} overall, {mean_gain(gains[-len(DATA) :]):.2f} on real data, "
        f"{gains.min():.2f} at worst. Coverage {coverages.mean():.1%}, {coverages.min():.0%} at "
        f"worst. Time {found[..., 2].sum() / released[..., 2].sum():.2f} of release 0.1's.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the real data")
    parser.add_argument("--json", action="store_true", help="print this version's figures alone")
    parser.add_argument("--ingredients", action="store_true", help="also leave out each in turn")
    parser.add_argument("--device", default="cpu", help="release 0.1 always runs on the CPU")
    arguments = parser.parse_args()
    folder, device = arguments.folder.resolve(), arguments.device
    torch.set_num_threads(1)
    found = [[measure(name, seed, folder, device) for seed in SEEDS] for name in NAMES]
    if arguments.json:
        return print(json.dumps(found))
    released = in_release(RELEASE, "benchmarks.suite", str(folder), "--json")
    compare(np.array(found), np.array(released))
    for left_out in [*WARPS, *TERMS[:-1]] * arguments.ingredients:  # no problem here is a bowl
        without = [measure(name, SEEDS[0], folder, device, left_out)[0] for name in NAMES]
        gains = np.array(without) / np.array(found)[:, 0, 0]
        most = ", ".join(f"{NAMES[i]} {gains[i]:.3g}" for i in gains.argsort()[:-4:-1])
        print(f"| {left_out} | {mean_gain(gains):.2f} | {most} |", flush=True)


if __name__ == "__main__":
    main()
