"""The files of real data. The docs say where to get them."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

OUTPUTS = {  # the file, which of its outputs, and a number of points that makes it hard
    "NACA lift": ("naca0012", 0, 20),
    "NACA drag": ("naca0012", 1, 20),
    "ONERA drag": ("onera_m6", 1, 12),
    "MHD velocity": ("mhd_generator", 0, 25),
    "MHD field": ("mhd_generator", 1, 25),
    "Wing drag": ("wing", 0, 30),
    "Wing stress": ("wing", 1, 30),
    "Foil lift": ("foil", 0, 30),
    "Foil drag": ("foil", 1, 30),
    "Plate compliance": ("plate", 0, 22),
    "Plate frequency": ("plate", 1, 22),
    "Plate stress": ("plate", 2, 22),
}


def load(folder: Path, name: str, output: int | None) -> list[Tensor]:
    file = np.load(folder / f"{name}.npz")
    pick = slice(None) if output is None else (slice(None), output)
    return [torch.from_numpy(a) for a in (file["x"], file["y"][pick], file["grad"][pick])]


def airfoils() -> list[Tensor]:
    """The drag of the 42,039 airfoils that the `smt` package ships, with 16 adjoint slopes each."""
    folder = files("smt") / "examples/airfoil_parameters"
    runs, G = (np.loadtxt(folder / name, delimiter=";") for name in ("cd_x_y.csv", "cd_dy.csv"))
    return [torch.from_numpy(a) for a in (runs[:, :-1], runs[:, -1], G)]


def split(data: list[Tensor], n: int, seed: int, tested: int = 200) -> list[Tensor]:
    """Points, values and gradients of n random rows; and points and values of some others."""
    order = np.random.default_rng(seed).permutation(len(data[0]))
    return [*(part[order[:n]] for part in data), *(part[order[-tested:]] for part in data[:2])]
