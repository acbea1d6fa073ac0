"""The files of real data. The docs say where to get them."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def load(folder: Path, name: str, output: int | None) -> list[Tensor]:
    file = np.load(folder / f"{name}.npz")
    pick = slice(None) if output is None else (slice(None), output)
    return [torch.from_numpy(a) for a in (file["x"], file["y"][pick], file["grad"][pick])]


def split(data: list[Tensor], n: int, seed: int) -> list[Tensor]:
    """Points, values and gradients of n random rows; and points and values of 200 others."""
    order = np.random.default_rng(seed).permutation(len(data[0]))
    return [*(part[order[:n]] for part in data), *(part[order[-200:]] for part in data[:2])]
