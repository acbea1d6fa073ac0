"""The exact solver: one Cholesky factor of the whole matrix."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..rows import Rows
from .cholesky import NUGGET, factorise, gaussian_terms, unwhiten, whiten
from .solver import Evidence, Factors, Solver, System, require_memory

CPU_TILE, GPU_TILE = 512, 8192  # rows; a tile's temporaries should stay in the cache


class Dense(Solver):
    """O(N³) time, and two N×N matrices of memory."""

    def __init__(self, system: System) -> None:
        super().__init__(system)
        require_memory(2.2 * len(system.data) ** 2, system.data)

    def evidence(self, B: Tensor) -> Evidence:
        K, prior = self._matrix()
        return Evidence(*gaussian_terms(K, self.system.noise, prior, B), len(K))

    def solve(self, B: Tensor) -> Tensor:
        return unwhiten(whiten(B, self._factor), self._factor)

    def explained(self, B: Tensor) -> Factors:
        white = whiten(B, self._factor)
        return [(white, white)]

    @cached_property
    @torch.no_grad()
    def _factor(self) -> Tensor:
        K, prior = self._matrix()
        return factorise(K, self.system.noise, prior, NUGGET)[0]

    def _matrix(self) -> tuple[Tensor, Tensor]:
        """K without noise, of which only the upper triangle is valid, and its diagonal."""
        data, covariance = self.system.data, self.system.covariance
        if len(data) > tile_size(data.points.device):
            return _Tiled.apply(self.system, *self.system.parameters)
        K = torch.cat([covariance.cross(rows, data.blocks) for rows in data.blocks])
        return K, K.diagonal().clone()


def tile_size(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else GPU_TILE


def upper_tiles(system: System) -> Iterator[tuple[Rows, Rows, slice, slice]]:
    """The tiles on and above the diagonal: their rows and columns, and where those lie."""
    size = tile_size(system.noise.device)
    pieces = [piece for block in system.data.blocks for piece in block.split(size)]
    ends = accumulate(piece.size for piece in pieces)
    placed = [(p, slice(end - p.size, end)) for p, end in zip(pieces, ends, strict=True) if p.size]
    for (a, i), (b, j) in combinations_with_replacement(placed, 2):
        yield a, b, i, j


class _Tiled(torch.autograd.Function):
    """Fills K a tile at a time, and computes each again for the gradient: no N×N graph."""

    @staticmethod
    def forward(ctx: Any, system: System, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.system = system
        ctx.save_for_backward(*parameters)
        K = system.noise.new_empty(len(system.data), len(system.data))
        for a, b, i, j in upper_tiles(system):
            K[i, j] = system.covariance.matrix(a, b)
        return K, K.diagonal().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_K: Tensor, of_diagonal: Tensor) -> Any:
        parameters = ctx.saved_tensors
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for a, b, i, j in upper_tiles(ctx.system):
            with torch.enable_grad():
                tile = ctx.system.covariance.matrix(a, b)
            if tile.requires_grad:
                weights = of_K[i, j] + of_diagonal[i].diag() if a is b else 2 * of_K[i, j]
                parts = torch.autograd.grad(tile, parameters, weights, materialize_grads=True)
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return None, *totals
