"""Hold-out error on real simulation data, in raw units. The docs say where to get the files."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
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

from .data_files import airfoils, load, split
from .functions import errors
from .measuring import seconds
from .speed import step_of

SETS = {  # the file, and which of its outputs
    "NACA 0012 drag": ("naca0012", 1),
    "ONERA M6 drag": ("onera_m6", 1),
    "MHD velocity": ("mhd_generator", 0),
    "MHD field": ("mhd_generator", 1),
    "Solar cell": ("solar_cell", None),
}
MODELS = {
    "values only": lambda X, y, G: DerivativeGP(X, y),
    "`DerivativeGP`": lambda X, y, G: DerivativeGP(X, y, grad=G),
    "3 groups": lambda X, y, G: MultiSubmodel(DerivativeGP(X, y, grad=G), 3),
}


def hold_out(data: list[Tensor], model: str, seed: int) -> tuple[float, float]:
    """RMSE over the test values' standard deviation, and coverage: 25 points, tested on 200."""
    *train, X, y = split(data, 25, seed)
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


def table(folder: Path, models: list[str]) -> None:
    print("| Data | Model | RMSE/std, split 0 | Coverage | Mean of 5 splits | Coverage |")
    for model, (name, source) in product(models, SETS.items()):
        results = np.array([hold_out(load(folder, *source), model, seed) for seed in range(5)])
        cells = (f"{error:.3g} | {covered:.0%}" for error, covered in (results[0], results.mean(0)))
        print(f"| {name} | {model} | {' | '.join(cells)} |", flush=True)


def gradient_checks(folder: Path) -> None:
    for output, name in enumerate(["lift", "drag"]):
        X, y, G = split(load(folder, "naca0012", output), 40, 0)[:3]
        print(f"40 NACA rows, {name}: {check_gradients(DerivativeGP(X, y, grad=G))}", flush=True)
    X, y, G = split(airfoils(), 120, 0)[:3]
    print(f"120 SMT airfoils: {check_gradients(DerivativeGP(X, y, grad=G))}")


PARTS = {
    "table": partial(table, models=["`DerivativeGP`", "values only"]),
    "gradient_checks": gradient_checks,
    "ethanol": ethanol,
    "outputs": outputs,
    "groups": partial(table, models=["3 groups"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.folder)
