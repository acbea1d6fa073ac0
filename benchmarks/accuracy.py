"""Error and coverage with default settings, against JetGP's published errors and `warp=None`."""

import argparse
import time

import numpy as np

from gpytorch_degp import DerivativeGP, fit

from .functions import FUNCTIONS, errors

SEEDS = range(1000, 1005)
JETGP = {  # its stored mean NRMSE at commit 1729452, by number of points
    "OTL": {6: 1.062e-2, 30: 1.169e-3, 60: 2.705e-4},
    "Borehole": {8: 6.514e-3, 40: 5.374e-4, 80: 3.325e-4},
    "Morris": {20: 4.936e-2, 100: 1.591e-2, 200: 9.614e-3},
}
UNWARPED = {"Branin": [10, 20], "Hartmann-6": [30, 60], "Levy-4": [20, 40], "Ackley-3": [15, 30]}


def measure(name: str, n: int, **options: object) -> np.ndarray:
    """The mean over the seeds of NRMSE, coverage and CPU seconds to fit."""
    function, results = FUNCTIONS[name], []
    X_test, y_test, _ = function.sample(2000, 99)
    for seed in SEEDS:
        X, y, G = function.sample(n, seed)
        model, start = DerivativeGP(X, y, grad=G, **options), time.process_time()
        fit(model, progress=False)
        seconds = time.process_time() - start
        rmse, coverage = errors(model, X_test, y_test)
        results.append((rmse / float(y_test.max() - y_test.min()), coverage, seconds))
    return np.mean(results, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*JETGP, *UNWARPED])
    print("| Function | n | NRMSE | Coverage | CPU s | Reference | Its NRMSE | Times lower |")
    for name in parser.parse_args().names:
        for n in JETGP.get(name) or UNWARPED[name]:
            error, coverage, seconds = measure(name, n)
            peer = "JetGP" if name in JETGP else "`warp=None`"
            other = JETGP[name][n] if name in JETGP else measure(name, n, warp=None)[0]
            print(
                f"| {name} | {n} | {error:.2e} | {coverage:.0%} | {seconds:.1f} "
                f"| {peer} | {other:.2e} | {other / error:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
