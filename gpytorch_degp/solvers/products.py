"""Products with the covariance matrix that never form it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.radial import profile_derivatives, squared_distances
from ..operators.rows import Rows, Slot, piece_size
from .dense import upper_tiles
from .solver import System

Linear = Callable[[Tensor], Tensor]


def symmetric(fn: Linear, V: Tensor) -> Tensor:
    """fn(V) for a constant symmetric map, whose gradient is that map again."""
    return _Symmetric.apply(fn, V)


class _Symmetric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fn: Linear, V: Tensor) -> Tensor:
        ctx.fn = fn
        return fn(V)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return None, symmetric(ctx.fn, grad)


@torch.no_grad()
def multiplier(system: System) -> Linear:
    """V → V·cov(data, data) for V `(c, N)`, in O(n²d) where the structure allows."""
    if system.data.max_order == 1 and not system.data.has_sums:
        forms = [system.covariance.radial_form(block) for block in system.data.blocks]
        if forms[0] is not None:
            return _Structured(forms[0].profile, [form.rows for form in forms if form])
    return partial(tiled_product, system)


def tiled_product(system: System, V: Tensor) -> Tensor:
    """The product for any kernel and order, computing each tile afresh."""
    result = torch.zeros_like(V)
    for a, b, i, j in upper_tiles(system):
        tile = system.covariance.matrix(a, b)
        result[:, j] += V[:, i] @ tile
        if a is not b:
            result[:, i] += V[:, j] @ tile.mT
    return result


class _Structured:
    """First-order blocks of ψ(½‖z − z′‖²) are identity plus rank one (Ament and Gomes 2022).

    A vector puts weight aⱼ on the value at zⱼ, and gⱼ on the gradient. With tᵢⱼ = (zⱼ − zᵢ)·gⱼ,
    the product has values Σⱼ ψa + ψ′t, and gradients Σⱼ (ψ′a + ψ″t)(zᵢ − zⱼ) − ψ′g.
    """

    def __init__(self, profile: Linear, blocks: list[Rows]) -> None:
        self.blocks = blocks
        z = torch.cat([block.X for block in blocks])
        self.z = z - z.mean(0)
        self.pieces = [
            (piece, profile_derivatives(profile, squared_distances(piece, self.z), 2))
            for piece in self.z.split(max(1, piece_size(len(z), z.device) // 8))
        ]

    def __call__(self, V: Tensor) -> Tensor:
        columns = piece_size(8 * len(self.z) * len(self.pieces[0][0]), V.device)
        return torch.cat([self._product(part) for part in V.split(columns)])

    def _product(self, V: Tensor) -> Tensor:
        parts = zip(self.blocks, V.split([block.size for block in self.blocks], -1), strict=True)
        weights = torch.cat([_gather(block, part) for block, part in parts], -2)
        a, g = weights[..., :1], weights[..., 1:]
        own = (g * self.z).sum(-1)[:, None]
        with_ones = torch.cat([torch.ones_like(self.z[:, :1]), self.z], -1)
        results = []
        for z, (psi, first, second) in self.pieces:
            t = (-z @ g.mT).add_(own)
            values = psi @ a + (first * t).sum(-1, keepdim=True)
            sums = t.mul_(second).addcmul_(first, a.mT) @ with_ones
            results.append(torch.cat([values, z * sums[..., :1] - sums[..., 1:] - first @ g], -1))
        tables = torch.cat(results, -2).split([block.shape[0] for block in self.blocks], -2)
        return torch.cat([_scatter(*pair) for pair in zip(self.blocks, tables, strict=True)], -1)


def _coefficients(rows: Rows) -> Tensor:
    """Each operator's weights on the value and the gradient, `(n or 1, k, 1 + d)`."""
    nothing = rows.X.new_zeros(1, 1, rows.X.shape[-1])
    ray, idle = rows.slots[0] if rows.slots else Slot(nothing, rows.X.new_ones(1, rows.width))
    value = ray.new_zeros(1, 1, 1) if idle is None else idle[..., None]
    shape = torch.broadcast_shapes(ray.shape[:-1], value.shape[:-1])
    return torch.cat([value.expand(*shape, 1), ray.expand(*shape, -1)], -1)


def _gather(rows: Rows, V: Tensor) -> Tensor:
    return torch.einsum("cnk,nkd->cnd", rows.unflatten(V), _coefficients(rows))


def _scatter(rows: Rows, table: Tensor) -> Tensor:
    return rows.flatten(torch.einsum("cnd,nkd->cnk", table, _coefficients(rows)))
