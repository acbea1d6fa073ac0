"""Error and coverage with default settings, against JetGP's published errors where it has any."""

import argparse
import time

import numpy as np
import torch

from gpytorch_degp import DerivativeGP, fit

from .functions import FUNCTIONS, errors

SEEDS = range(1000, 1005)
MAX_REPEATED = 2000  # derivatives; a larger problem is only run on its first design
JETGP = {  # its stored mean NRMSE at commit 1729452, by number of points
    "OTL": {6: 1.062e-2, 30: 1.169e-3, 60: 2.705e-4},
    "Borehole": {8: 6.514e-3, 40: 5.374e-4, 80: 3.325e-4},
    "Morris": {20: 4.936e-2, 100: 1.591e-2, 200: 9.614e-3},
}
OTHERS = {"Branin": [10, 20], "Hartmann-6": [30, 60], "Levy-4": [20, 40], "Ackley-3": [15, 30]}


def measure(name: str, n: int, plain: bool) -> np.ndarray:
    """The mean over the seeds of NRMSE, coverage and CPU seconds to fit."""
    function, results = FUNCTIONS[name], []
    options = {"warp": None, "output_warp": None} if plain else {}
    X_test, y_test, _ = function.sample(2000, 99)
    for seed in SEEDS if n * function.dim <= MAX_REPEATED else SEEDS[:1]:
        X, y, G = function.sample(n, seed)
        model, start = DerivativeGP(X, y, grad=G, **options), time.process_time()
        fit(model, progress=False, consider=() if plain else None)
        seconds = time.process_time() - start
        rmse, coverage = errors(model, X_test, y_test)
        results.append((rmse / float(y_test.max() - y_test.min()), coverage, seconds))
    return np.mean(results, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*JETGP, *OTHERS])
    parser.add_argument("--plain", action="store_true", help="without any warp or added term")
    parser.add_argument("--points", type=int, nargs="+", help="only these sizes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Function | n | NRMSE | Coverage | CPU s | JetGP | Times lower |")
    for name in arguments.names:
        for n in JETGP.get(name) or OTHERS[name]:
            if n in (arguments.points or [n]):
                error, coverage, seconds = measure(name, n, arguments.plain)
                peer = JETGP.get(name, {}).get(n, np.nan)
                own = f"{error:.2e} | {coverage:.0%} | {seconds:.1f}"
                print(f"| {name} | {n} | {own} | {peer:.2e} | {peer / error:.2f} |", flush=True)


if __name__ == "__main__":
    main()
