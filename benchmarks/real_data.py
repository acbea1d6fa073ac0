"""Hold-out error on real simulation data, in raw units. The docs say where to get the files."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
from smt.design_space import DesignSpace
from smt.surrogate_models import GEKPLS
from torch import Tensor

from gpytorch_degp import (
    DerivativeGP,
    HalfIntegerMaternKernel,
    MultiOutputGP,
    MultiSubmodel,
    SymmetricKernel,
    WarpedKernel,
    check_gradients,
    fit,
    gradient,
)

from .data_files import OUTPUTS, airfoils, load, split
from .functions import errors
from .measuring import seconds
from .speed import step_of

SETS = {name: source[:2] for name, source in OUTPUTS.items()} | {"Solar cell": ("solar_cell", None)}
POINTS, SPLITS = 25, range(3)
MODELS = {
    "values only": lambda X, y, G: DerivativeGP(X, y),
    "`DerivativeGP`": lambda X, y, G: DerivativeGP(X, y, grad=G),
    "3 groups": lambda X, y, G: MultiSubmodel(DerivativeGP(X, y, grad=G), 3),
}


def hold_out(data: list[Tensor], model: str, seed: int) -> tuple[float, float]:
    """RMSE over the test values' standard deviation, and coverage: 25 points, tested on 200."""
    *train, X, y = split(data, POINTS, seed)
    fitted = MODELS[model](*train)
    fit(fitted, progress=False)
    rmse, coverage = errors(fitted, X, y)
    return rmse / float(y.std()), coverage


def inverse_distances(X: Tensor) -> Tensor:
    atoms = X.unflatten(-1, (-1, 3))
    i, j = torch.triu_indices(atoms.shape[-2], atoms.shape[-2], 1, device=X.device)
    return (atoms[..., i, :] - atoms[..., j, :]).square().sum(-1).rsqrt()


def ethanol_kernel(symmetric: bool) -> Kernel:
    """The atoms are C, C, O, two H on the first C, three H on the second, and the O's H."""
    kernel = WarpedKernel(HalfIntegerMaternKernel(3.5), inverse_distances)
    atoms = torch.tensor([[0, 1, 2, 3, 4, 6, 7, 5, 8], [0, 1, 2, 4, 3, 5, 7, 6, 8]])
    columns = (3 * atoms[..., None] + torch.arange(3)).flatten(1)
    return ScaleKernel(SymmetricKernel(kernel, columns) if symmetric else kernel)


def ethanol(folder: Path) -> None:
    X, y, G = load(folder, "rmd17_ethanol", None)
    train = torch.from_numpy(np.load(folder / "rmd17_ethanol.npz")["is_train"]).bool()

    def model_of(n: int, symmetric: bool) -> DerivativeGP:
        options = {"covar_module": ethanol_kernel(symmetric), "normalize": "outputs"}
        return DerivativeGP(X[train][:n], y[train][:n], grad=G[train][:n], **options)

    plain, six = (seconds(step_of(model_of(100, s)), 3) for s in (False, True))
    print(f"Ethanol: a step with six permutations costs {six / plain:.1f} times one without.")
    for n in 100, 200:
        fit(model := model_of(n, True), progress=False)
        error = np.abs(model.predict(X[~train], gradient(27)) - G[~train].numpy()).mean()
        print(f"Ethanol, {n} points: force MAE {error:.3f} kcal/mol/Å", flush=True)


def outputs(folder: Path) -> None:
    *train, X, Y = split(load(folder, "naca0012", None), 25, 0)
    fit(model := MultiOutputGP(*train[:2], grad=train[2]), progress=False)
    together = (torch.from_numpy(model.predict(X)) - Y).square().mean(0).sqrt() / Y.std(0)
    for i, name in enumerate(["lift", "drag"]):
        alone = hold_out(load(folder, "naca0012", i), "`DerivativeGP`", 0)[0]
        print(f"NACA {name}: RMSE/std {together[i]:.4f} in one model, and {alone:.4f} alone.")


def gekpls(data: list[Tensor], seed: int) -> float:
    """The same error for SMT's GEKPLS, with its default settings."""
    X, y, G, X_test, y_test = (part.numpy() for part in split(data, POINTS, seed))
    space = DesignSpace(np.column_stack([data[0].amin(0), data[0].amax(0)]))
    model = GEKPLS(design_space=space, print_global=False)
    model.set_training_values(X, y)
    for axis, slopes in enumerate(G.T):
        model.set_training_derivatives(X, slopes, axis)
    model.train()
    return float(
        np.sqrt(np.mean((model.predict_values(X_test)[:, 0] - y_test) ** 2)) / y_test.std()
    )


def table(folder: Path) -> None:
    def timed(measure: Callable[..., Any]) -> tuple[Any, float]:
        start = time.process_time()
        results = [measure(seed=seed) for seed in SPLITS]
        return np.mean(results, 0), (time.process_time() - start) / len(SPLITS)

    torch.set_num_threads(1)
    print("| Data | Error | Coverage | Seconds | GEKPLS | Seconds | Values only |")
    for name, source in SETS.items():
        data = load(folder, *source)
        (error, coverage), own = timed(partial(hold_out, data, "`DerivativeGP`"))
        (peer, its), alone = (
            timed(partial(gekpls, data)),
            timed(partial(hold_out, data, "values only")),
        )
        cells = (
            f"{error:.2g} | {coverage:.0%} | {own:.1f} | {peer:.2g} | {its:.1f} | {alone[0][0]:.2g}"
        )
        print(f"| {name} | {cells} |", flush=True)


def groups(folder: Path) -> None:
    for name, source in SETS.items():
        error = np.mean([hold_out(load(folder, *source), "3 groups", seed)[0] for seed in SPLITS])
        print(f"{name}, in 3 groups: {error:.2g}", flush=True)


def gradient_checks(folder: Path) -> None:
    for output, name in enumerate(["lift", "drag"]):
        X, y, G = split(load(folder, "naca0012", output), 40, 0)[:3]
        print(f"40 NACA rows, {name}: {check_gradients(DerivativeGP(X, y, grad=G))}", flush=True)
    X, y, G = split(airfoils(), 120, 0)[:3]
    print(f"120 SMT airfoils: {check_gradients(DerivativeGP(X, y, grad=G))}")


PARTS = {
    "table": table,
    "gradient_checks": gradient_checks,
    "ethanol": ethanol,
    "outputs": outputs,
    "groups": groups,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.folder)
