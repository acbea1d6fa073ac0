"""The interface that every solver implements. Vectors lie along the last dimension."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from ..dataset import Dataset
from ..kernels.covariance import Covariance

Factors = list[tuple[Tensor, Tensor]]
"""Pairs (left, right), each `(..., m, r)`, that stand for the matrix Σ left·rightᵀ."""


@dataclass(frozen=True)
class System:
    """K = cov(data, data) + diag(noise)."""

    covariance: Covariance
    data: Dataset
    noise: Tensor  # (N,)
    parameters: tuple[Tensor, ...]  # those of `covariance` that need gradients
    isotropic: bool  # whether a point's slopes all have the same ratio of noise to signal


class Evidence(NamedTuple):
    """The parts of a Gaussian log likelihood, for vectors B, `(c, N)`."""

    logdet: Tensor  # log|K|
    gram: Tensor  # BK⁻¹Bᵀ, (c, c)
    count: float  # type: ignore[assignment]  # N


class Solver(ABC):
    """Solves with one `System`. It factorises on first use."""

    def __init__(self, system: System) -> None:
        self.system = system

    @abstractmethod
    def evidence(self, B: Tensor) -> Evidence:
        """Differentiable in B, `(c, N)`, and in the system."""

    @abstractmethod
    def solve(self, B: Tensor) -> Tensor:
        """BK⁻¹ for B `(c, N)`; differentiable in B."""

    def explained(self, B: Tensor) -> Factors:
        """BK⁻¹Bᵀ: the part of a prior covariance that the data accounts for."""
        return [(B, self.solve(B))]


def require_memory(entries: float, data: Dataset) -> None:
    """Refuse at once if `entries` float64 numbers do not fit in the device's free memory."""
    if entries < 2**25:
        return
    device = data.points.device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    if 8 * entries > free:
        raise MemoryError(
            f"{len(data):,} rows need about {8 * entries / 2**30:,.1f} GiB of memory to factorise, "
            f'and {free / 2**30:,.1f} GiB is free. Use solver="iterative", a MultiSubmodel with '
            "more groups (across processes if need be), or fewer points."
        )
