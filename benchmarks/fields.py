"""`FieldGP` beside POD with kriging on the values alone, and its cost for very many outputs."""

import argparse
import math
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import qmc
from smt.surrogate_models import KRG
from torch import Tensor
from torch.func import jacfwd, vmap

from gpytorch_degp import DerivativeGP, FieldGP, fit

SIDE, CELLS, STEPS = 18, 200, 250
ENERGY = 1e-6  # the share that POD leaves out


def conduction(x: Tensor) -> Tensor:
    """−∇·(k∇T) = 1 on a square with a cold edge. The eight inputs are the waves in log k."""
    line = torch.linspace(0, math.pi, SIDE + 2, dtype=x.dtype)
    waves = torch.cos(torch.arange(3)[:, None] * line)
    shapes = torch.einsum("ai,bj->abij", waves, waves).flatten(0, 1)[1:]
    k = torch.einsum("s,sij->ij", x - 0.5, shapes).exp()
    steps, same = torch.eye(SIDE + 2, dtype=x.dtype)[:, 1:-1].diff(dim=0), torch.eye(SIDE).double()
    down, across = torch.kron(steps, same), torch.kron(same, steps)
    faces = (k[1:] + k[:-1])[:, 1:-1].flatten(), (k[:, 1:] + k[:, :-1])[1:-1].flatten()
    matrix = down.mT @ (faces[0][:, None] * down) + across.mT @ (faces[1][:, None] * across)
    load = torch.full_like(matrix[:, :1], 2 / (SIDE + 1) ** 2)
    return torch.cholesky_solve(load, torch.linalg.cholesky(matrix))[:, 0]


def front(x: Tensor) -> Tensor:
    """Burgers' equation. The inputs set the states on each side, the start and the viscosity."""
    left, right, start, viscosity = (
        0.8 + 0.4 * x[0],
        0.2 * x[1],
        0.2 + 0.1 * x[2],
        0.005 + 0.005 * x[3],
    )
    places = torch.linspace(0, 1, CELLS, dtype=x.dtype)
    u, width, step = right + (left - right) * ((start - places) / 0.02).sigmoid(), 1 / CELLS, 0.001
    for _ in range(2 * STEPS):
        flux = (u[1:] ** 2 + u[:-1] ** 2) / 4 - viscosity * u.diff() / width
        u = torch.cat([u[:1], u[1:-1] - step / width * flux.diff(), u[-1:]])
    return u


PROBLEMS = {"conduction": (conduction, 8, 20), "front": (front, 4, 20)}


def simulated(f: Callable, d: int, n: int, seed: int) -> list[NDArray]:
    """The points, fields and Jacobians of n runs; then 100 test points and their fields."""
    X, test = (torch.tensor(qmc.LatinHypercube(d, rng=seed + k).random(k)) for k in (n, 100))
    parts = X, vmap(f)(X), vmap(jacfwd(f), chunk_size=5)(X), test, vmap(f, chunk_size=20)(test)
    return [part.numpy() for part in parts]


def pod_and_kriging(X: NDArray, Y: NDArray, test: NDArray) -> NDArray:
    U, S, V = np.linalg.svd(Y - Y.mean(0), full_matrices=False)
    kept = np.cumsum(S[::-1] ** 2)[::-1] > ENERGY * (S**2).sum()
    found = []
    for coefficients in (U * S).T[kept]:
        (model := KRG(print_global=False)).set_training_values(X, coefficients)
        model.train()
        found.append(model.predict_values(test))
    return Y.mean(0) + np.hstack(found) @ V[kept]


def timed(work: Callable) -> tuple[float, object]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def fitted(kind: type, *data: NDArray, **options: NDArray) -> FieldGP:
    fit(model := kind(*data, **options), progress=False)
    return model


def compared(X: NDArray, Y: NDArray, J: NDArray, test: NDArray, truth: NDArray) -> list[float]:
    def error(mean: NDArray) -> float:
        return np.sqrt(np.mean((mean - truth) ** 2) / truth.var(0).mean())

    seconds, model = timed(lambda: fitted(FieldGP, X, Y, grad=J))
    one = Y.var(0).argmax()
    scalar, _ = timed(lambda: fitted(DerivativeGP, X, Y[:, one], grad=J[:, one]))
    mean, std = model.predict(test, return_std=True)
    sums = []
    for weights in np.random.default_rng(0).normal(size=(10, Y.shape[1])).cumsum(-1):
        own, spread = model.combine(weights).predict(test, return_std=True)
        sums.append(np.mean(abs(own - truth @ weights) <= 1.96 * spread))
    rivals = fitted(FieldGP, X, Y).predict(test), pod_and_kriging(X, Y, test)
    covered = np.mean(abs(mean - truth) <= 1.96 * std + 1e-13 * abs(truth))
    return [error(mean), covered, np.mean(sums), seconds / scalar, *map(error, rivals)]


def accuracy(folder: Path | None) -> None:
    print("| Field | Error | Coverage | Of sums | Time over one output's | Values alone | POD |")
    sets = {name: [simulated(*each, seed) for seed in range(3)] for name, each in PROBLEMS.items()}
    if folder:
        plate = np.load(folder / "plate_field.npz")
        sets["plate"] = [[plate[name] for name in ("x", "y", "grad", "x_test", "y_test")]]
    for name, splits in sets.items():
        error, covered, sums, ratio, alone, pod = np.mean([compared(*each) for each in splits], 0)
        cells = f"{error:.2g} | {covered:.0%} | {sums:.0%} | {ratio:.1f} | {alone:.2g} | {pod:.2g}"
        print(f"| {name} | {cells} |", flush=True)


def size(m: int, n: int = 30, d: int = 10) -> None:
    """Each output is a sine of its own mixture of the inputs."""
    rng = np.random.default_rng(0)
    X, rates = rng.random((n, d)), rng.normal(size=(m, d)) / 2
    Y, J = np.sin(X @ rates.T), np.cos(X @ rates.T)[..., None] * rates
    scalar, _ = timed(lambda: fitted(DerivativeGP, X, Y[:, 0], grad=J[:, 0]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, model = timed(lambda: fitted(FieldGP, X, Y, grad=J))
    first, _ = timed(lambda: model.predict(X[:1] / 2, return_std=True))
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    svd, _ = timed(lambda: torch.linalg.svd(model.fields.matrix.mT, full_matrices=False))
    print(
        f"{m:,} outputs: the fit takes {seconds:.1f} s, or {seconds / (svd + scalar):.2f} of an "
        f"SVD and a scalar fit, and the first standard deviation {first:.1f} s. The peak memory "
        f"grows by {growth / (Y.nbytes + J.nbytes):.2f} times the data."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="that of the real data")
    parser.add_argument("--outputs", type=int, help="time so many instead")
    arguments = parser.parse_args()
    size(arguments.outputs) if arguments.outputs else accuracy(arguments.folder)
