"""Random problems with extreme units, offsets, duplicates, clusters, missing data and noise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    MultiSubmodel,
    gradient,
    hessian,
    observe,
)


def random_function(rng: np.random.Generator, d: int) -> Callable[[Tensor], Tensor]:
    W = torch.from_numpy(rng.normal(size=(d, 3)) * 10 ** rng.uniform(-1, 1) / d**0.5)
    shapes = [
        lambda z: z.sin().sum(-1),
        lambda z: z.square().sum(-1),
        lambda z: z.tanh().prod(-1),
        lambda z: z[:, 0].exp(),
        lambda z: z[:, 0].abs() + z[:, 1],
        lambda z: z[:, 0],
        lambda z: 0 * z[:, 0],
    ]
    shape = shapes[rng.choice(len(shapes), p=[0.3, 0.15, 0.2, 0.15, 0.1, 0.05, 0.05])]
    return lambda unit: shape(unit @ W)


def random_design(rng: np.random.Generator, n: int, d: int) -> Tensor:
    unit, half = rng.random((n, d)), n // 2
    match rng.integers(8):
        case 0:  # duplicates, or nearly
            unit[n - half :] = unit[:half] + rng.choice([0, 1e-12, 1e-8, 1e-4])
        case 1:  # converging on one spot
            unit[half:] = unit[0] + (unit[half:] - unit[0]) * 0.3 ** np.arange(n - half)[:, None]
        case 2:
            unit[:, 0] = 0.5
        case 3:  # on a line
            unit[:] = unit[:, :1]
        case 4:  # over four decades
            unit = 1e-4**unit
        case 5:  # on a coarse grid
            unit = (2 * unit).round() / 2
    return torch.from_numpy(unit)


def problem(seed: int) -> tuple[Any, Tensor]:
    """An unfitted model, and points to predict at."""
    rng = np.random.default_rng(seed)

    def sometimes(chance: float) -> bool:
        return rng.random() < chance

    def spoiled(data: Tensor) -> Tensor:
        size = data.std(correction=0) * 10 ** rng.uniform(-4, 0) * sometimes(0.25)
        missing = rng.random(data.shape) < 0.3 * sometimes(0.25)
        return (
            data + torch.from_numpy(np.where(missing, np.nan, rng.normal(size=data.shape))) * size
        )

    n, d = int(rng.choice([1, 2, 3, 5, 8, 12, 20])), int(rng.choice([1, 2, 3, 4, 8]))
    units = torch.from_numpy(10 ** (rng.uniform(-6, 5, d) * sometimes(0.5)))
    scale = 10 ** (rng.uniform(-12, 12) * sometimes(0.5))
    x_shift, y_shift = (10 ** rng.uniform(0, 9) * sometimes(0.2) for _ in range(2))
    shape = random_function(rng, d)

    def f(X: Tensor) -> Tensor:
        return scale * (shape(X / units - x_shift) + y_shift)

    X = (random_design(rng, n, d) + x_shift) * units
    y, G = f(X), torch.stack([spoiled(o.values) for o in observe(f, X, gradient(d))], -1)
    y, G = [(spoiled(y), G), (y, None), (None, G)][rng.choice(3, p=[0.8, 0.1, 0.1])]
    others = observe(f, X[:2], hessian(min(d, 2))) if sometimes(0.15) else []
    if sometimes(0.15):
        others += observe(f, X, Directional(torch.from_numpy(rng.normal(size=(n, d))) * units))
    if sometimes(0.15) and not x_shift:
        X, y, G = (None if part is None else part.float() for part in (X, y, G))
    model = DerivativeGP(X, y, grad=G, derivatives=others)
    if sometimes(0.4) and len(model.data):
        model = MultiSubmodel(model, int(rng.integers(1, min(n, 4) + 1)))
    return model, torch.cat([X, (torch.from_numpy(rng.uniform(-1, 2, (8, d))) + x_shift) * units])
