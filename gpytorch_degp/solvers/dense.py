"""The exact solver: one Cholesky factor of the whole matrix."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..operators.rows import Rows
from .blocked import factorise_, invert_
from .cholesky import (
    INDEFINITE,
    MAX_NUGGET,
    NUGGET,
    folded,
    gaussian_terms,
    log_determinant,
    padding,
    slope_in_place,
    solve_with,
    tracked_slopes,
    unwhiten,
    whiten,
)
from .memory import require_memory
from .solver import Evidence, Factors, Solver, System

CPU_TILE = 768  # rows; a tile's temporaries should stay in the cache
LEAST_TILE = 128  # rows; smaller ones would be all overhead
CPU_WORKSPACE, GPU_WORKSPACE = 2**25, 2**27  # numbers that a tile's temporaries may take
CPU_BATCHED, GPU_BATCHED = 300, 2000  # rows; past these, one matrix keeps the device busy

Graphs = dict[int, GradientEdge]
"""By the tile's number; unlike the tile itself, these hold none of its entries."""


class Dense(Solver):
    """O(N³) time, and one N×N matrix of memory."""

    keeps_factor = True

    def __init__(self, system: System) -> None:
        super().__init__(system)
        require_memory(
            1.2 * len(system.data) ** 2, system.data, 'solver="vecchia", a MultiSubmodel'
        )

    def evidence(self, B: Tensor) -> Evidence:
        system, data = self.system, self.system.data
        if len(data) > tile_size(system) and system.noise.ndim == 1:
            logdet, gram = _TiledTerms.apply(
                system, torch.is_grad_enabled(), system.noise, B, *system.parameters
            )
            return Evidence(logdet, gram, len(data))
        K = system.covariance.among(data.blocks)
        prior, B = K.diagonal(dim1=-2, dim2=-1).clone(), B.expand(*K.shape[:-2], -1, -1)
        return Evidence(*gaussian_terms(K, system.noise, prior, B), len(data))

    def solve(self, B: Tensor) -> Tensor:
        return solve_with(B, self._factor)

    def explained(self, B: Tensor, prior: Callable[[], Tensor] | None = None) -> Factors:
        white = whiten(B, self._factor)
        return [(white, white)]

    def _inverse_blocks(self, index: Tensor) -> Tensor:
        start = int(index.min())  # L⁻¹ is triangular, so the earlier rows take no part
        unit = self._factor.new_zeros(index.numel(), len(self._factor) - start)
        unit.scatter_(1, index.reshape(-1, 1) - start, 1)
        white = whiten(unit, self._factor[start:, start:]).unflatten(0, index.shape)
        return white @ white.mT

    @cached_property
    def _factor(self) -> Tensor:
        return _factorised(self.system)[0]


def tile_size(system: System) -> int:
    """The most rows whose covariance and its gradient fit in the workspace."""
    size = max(math.isqrt(_affordable_entries(system)), LEAST_TILE)
    return min(size, CPU_TILE) if system.noise.device.type == "cpu" else size


def _affordable_entries(system: System) -> int:
    data, on_cpu = system.data, system.noise.device.type == "cpu"
    copies = system.covariance.copies(data.dim) * 3 ** max(data.max_order - 1, 0)
    return (CPU_WORKSPACE if on_cpu else GPU_WORKSPACE) // copies


def largest_batched(device: torch.device) -> int:
    return CPU_BATCHED if device.type == "cpu" else GPU_BATCHED


def upper_tiles(system: System) -> Iterator[tuple[Rows, Rows, slice, slice]]:
    """The tiles on and above the diagonal: their rows and columns, and where those lie."""
    size = tile_size(system)
    with torch.enable_grad():  # the data may need gradients
        pieces = [piece for block in system.data.blocks for piece in block.split(size)]
    ends = accumulate(piece.size for piece in pieces)
    placed = [(p, slice(end - p.size, end)) for p, end in zip(pieces, ends, strict=True) if p.size]
    for (a, i), (b, j) in combinations_with_replacement(placed, 2):
        yield a, b, i, j


@torch.no_grad()
def _factorised(system: System, graphs: Graphs | None = None) -> tuple[Tensor, float]:
    """L, of which only the lower triangle is valid, and the least nugget with which it exists.

    Any `graphs` gets those of as many tiles as fit in the workspace.
    """
    K, nugget = system.noise.new_empty(len(system.data), len(system.data)), NUGGET
    while nugget <= MAX_NUGGET:
        room = 0 if graphs is None else _affordable_entries(system)
        for number, (a, b, i, j) in enumerate(upper_tiles(system)):
            with torch.set_grad_enabled((room := room - a.size * b.size) >= 0):
                tile = system.covariance.matrix(a, b)
            K[i, j] = tile
            if graphs is not None and tile.requires_grad:
                graphs[number] = get_gradient_edge(tile)
        K.diagonal().add_(padding(system.noise, K.diagonal(), nugget))
        if not (len(K) and factorise_(K.mT)):
            return K.mT, nugget
        nugget *= 10
    raise torch.linalg.LinAlgError(INDEFINITE)


class _TiledTerms(torch.autograd.Function):
    """`gaussian_terms` in one N×N array, which holds K, then L, then K⁻¹.

    Tiles whose graphs do not fit in the workspace are computed again for the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, system: System, tracked: bool, noise: Tensor, B: Tensor, *parameters: Tensor
    ) -> Any:
        ctx.graphs = {}
        L, ctx.nugget = _factorised(system, ctx.graphs if tracked else None)
        white = whiten(B, L)
        ctx.system, ctx.factor = system, L
        ctx.save_for_backward(white, noise, B, *parameters)
        return log_determinant(L), white @ white.mT

    @staticmethod
    def backward(ctx: Any, of_logdet: Tensor, of_gram: Tensor) -> Any:
        white, noise, B, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled():  # for second derivatives, which need the whole graph anyway
            K = ctx.system.covariance.among(ctx.system.data.blocks)
            of_K, *others = tracked_slopes(K, noise, K.diagonal().clone(), B, of_logdet, of_gram)
            return None, None, *others, *(_slopes(K, parameters, of_K) if parameters else ())
        L = _factorised(ctx.system)[0] if ctx.factor is None else ctx.factor
        ctx.factor = None  # about to be overwritten
        alpha = unwhiten(white, L)
        of_B = (of_gram + of_gram.mT) @ alpha
        inverse = invert_(L[None])[0].mT
        of_noise = of_logdet * inverse.diagonal() - (alpha * of_B).sum(0) / 2
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for number, (a, b, i, j) in enumerate(upper_tiles(ctx.system) if parameters else ()):
            with torch.enable_grad():
                tile = ctx.graphs.pop(number, None) or ctx.system.covariance.matrix(a, b)
            left, right = alpha[None, :, i], of_B[None, :, j]
            of_tile = slope_in_place(inverse[None, i, j], of_logdet, left, right)[0]
            if a is b:
                folded(of_tile).diagonal().mul_(1 + ctx.nugget)
            if isinstance(tile, GradientEdge) or tile.requires_grad:
                parts = _slopes(tile, parameters, of_tile)
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return None, None, of_noise, of_B, *totals


def _slopes(tile: Any, parameters: list[Tensor], of_tile: Tensor) -> tuple[Tensor, ...]:
    """The graph is kept, since all the tiles share its part that leads from the data."""
    tracked = torch.is_grad_enabled()
    return torch.autograd.grad([tile], parameters, [of_tile], True, tracked, materialize_grads=True)
