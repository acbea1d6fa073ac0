"""Time, memory and error past the dense matrix: many points, and many inputs."""

import argparse
import time
import warnings

import torch

from gpytorch_degp import DerivativeGP, fit

from .functions import FUNCTIONS, Function
from .measuring import in_new_process, peak_bytes

WIDE = Function(
    lambda x: (x.mean(-1) * x.shape[-1] ** 0.5).sin() + x[..., 0] * x[..., 1], [(-1, 1)] * 5000
)


def run(name: str, n: int, solver: str, device: str) -> str:
    function = WIDE if name == "wide" else FUNCTIONS[name]
    X, y, G = function.sample(n, 1000, device)
    X_test, y_test, _ = function.sample(200 if name == "wide" else 2000, 99, device)
    clock = [time.perf_counter()]
    with warnings.catch_warnings(record=True) as caught:
        model = DerivativeGP(X, y, grad=G, solver=solver)
        fit(model, progress=False)
        clock.append(time.perf_counter())
        error = float((model.posterior(X_test).mean[:, 0] - y_test).square().mean().sqrt())
        clock.append(time.perf_counter())
        assert model.posterior(X_test[:2]).variance.min() > 0
        clock.append(time.perf_counter())
    seconds = " | ".join(f"{step:.1f}" for step in torch.tensor(clock, dtype=X.dtype).diff())
    residual = "exact" if model.residual is None else f"{model.residual:.0e}"
    return (
        f"| {n} | {function.dim} | {solver} | {seconds} | {peak_bytes(device) / 2**30:.2f} "
        f"| {error / (y_test.max() - y_test.min()):.1e} | {residual} | {len(caught)} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[500, 1500, 5000])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(
        "| n | d | Solver | Fit, s | Means, s | 2 variances, s | Peak GiB | NRMSE | Residual "
        "| Warnings |"
    )
    problems = [("wide", 20, "cholesky"), ("Morris", 200, "cholesky")]
    for problem in problems + [("Morris", n, "iterative") for n in arguments.sizes]:
        print(in_new_process(run, *problem, arguments.device), flush=True)
