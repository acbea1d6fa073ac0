"""An approximate inverse of the covariance, for conjugate gradients.

A low-rank factor holds what is smooth. What it leaves is local, so a few near rows predict each row
of that (Vecchia's approximation of the residual; Gyger, Furrer and Sigrist 2025).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.dataset import Dataset
from ..operators.rows import piece_size
from .batches import Batch
from .cholesky import factorise, unwhiten, whiten
from .neighbours import coordinates
from .solver import System

RANK = 2000
PIVOTS_PER_ROUND = 100
NEAR_ROWS, WIDEST_LINE = 120, 30  # that predict each line of rows, and in that line


class Preconditioner:
    """V → V(FᵀF + (UUᵀ)⁻¹)⁻¹, by Woodbury's identity, where U is sparse.

    Args:
        scale: What gives the covariance a unit diagonal, `(N,)`. V is in those units.
        floor: The noise and the nugget, in the same units.
    """

    def __init__(self, system: System, scale: Tensor, floor: Tensor) -> None:
        generator = torch.Generator(scale.device).manual_seed(0)
        F = _pivoted_factor(system, scale, floor, generator)
        if len(F) < len(scale):
            self.index, self.U, F = _sparse_factor(system, scale, floor, F, generator)
        else:  # with every row a pivot, little more than the noise is left
            left = (1 - floor - F.square().sum(0)).clamp_min(0).mean()
            self.index = torch.arange(len(F), device=F.device)[:, None]
            self.U = (floor + left).rsqrt().view(-1, 1, 1)
            F = F * self.U.flatten()
        self.F = _orthonormalised(F)

    def __call__(self, V: Tensor) -> Tensor:
        return torch.cat(
            [self._applied(v) for v in V.split(piece_size(self.index.numel(), V.device))]
        )

    def _applied(self, V: Tensor) -> Tensor:
        white = torch.einsum("clr,lwr->clw", V[:, self.index], self.U)
        flat = white.flatten(1)
        white = (flat - flat @ self.F.mT @ self.F).view(white.shape)
        parts = torch.einsum("clw,lwr->clr", white, self.U).flatten(1)
        return torch.zeros_like(V).index_add_(1, self.index.flatten(), parts)


def _pivoted_factor(
    system: System, scale: Tensor, floor: Tensor, generator: torch.Generator
) -> Tensor:
    """A partial Cholesky factor with random pivots (Chen, Epperly, Tropp and Webber 2023)."""
    data, covariance = system.data, system.covariance
    F = scale.new_zeros(min(RANK, len(data)), len(data))
    left, unused = (1 - floor).clamp_min(0), torch.ones_like(floor)
    for start in range(0, len(F), PIVOTS_PER_ROUND):
        count = min(PIVOTS_PER_ROUND, len(F) - start)
        pivots = torch.multinomial((left + floor) * unused, count, generator=generator)
        rows = data.rows(pivots[:, None])
        part = torch.cat([covariance.cross(p, data.blocks) for p in rows.split(10)])
        part = part * scale * scale[pivots, None] - F[:start, pivots].mT @ F[:start]
        L, _ = factorise(part[:, pivots], floor[pivots], torch.ones_like(floor[pivots]), 1e-15)
        F[start : start + count] = new = whiten(part.mT, L).mT
        left = (left - new.square().sum(0)).clamp_min(0)
        unused[pivots] = 0
    return F


def _sparse_factor(
    system: System, scale: Tensor, floor: Tensor, F: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of each line's columns of U, `(lines, R)`; its entries, `(lines, w, R)`; and FU."""
    cells, factor = _with_predecessors(system, generator), F.mT.contiguous()
    (count, _, width), index = cells.shape, cells.flatten(1).clamp_min(0)
    U, white = (F.new_empty(count, width, size) for size in (index.shape[1], len(F)))
    length = piece_size(index.shape[1] * len(F), F.device)
    for lines in torch.arange(count, device=F.device).split(length):
        batch = Batch(system, cells[lines])
        sizes, own = scale[batch.index] * batch.real, factor[batch.index] * batch.real[..., None]
        K = system.covariance.matrix(batch.rows, batch.rows) * sizes[..., None] * sizes[:, None]
        noise = floor[batch.index].where(batch.real, 1)
        L = factorise(K - own @ own.mT, noise, torch.ones_like(sizes), 1e-15)[0]
        U[lines] = unwhiten(batch.real.to(L).diag_embed()[:, -width:], L)
        white[lines] = U[lines] @ own
    return index, U, white.flatten(0, 1).mT


def _with_predecessors(system: System, generator: torch.Generator) -> Tensor:
    """For each line of rows, in a random order: the nearest earlier lines, and then itself."""
    lines = _lines(system.data)
    lines = lines[torch.randperm(len(lines), generator=generator, device=lines.device)]
    points = system.data.points
    places = points.new_tensor(coordinates(system.covariance, points)(points))
    places = (places - places.mean(0))[system.data.point[lines[:, 0]]]
    numbers, found = torch.arange(len(lines), device=lines.device), []
    for own in numbers.split(piece_size(len(lines), lines.device)):
        distances = torch.cdist(places[own], places).where(numbers < own[:, None], torch.inf)
        nearest = distances.topk(min(NEAR_ROWS // lines.shape[1], len(lines)), largest=False)
        found.append(lines[nearest.indices].where(nearest.values.isfinite()[..., None], -1))
    return torch.cat([torch.cat(found), lines[:, None]], 1)


def _lines(data: Dataset) -> Tensor:
    """Row numbers, with those of one point on each line, padded with −1."""
    width, table = min(-(-len(data) // len(data.points)), WIDEST_LINE), data.rows_by_point
    lines = pad(table, (0, -table.shape[1] % width), value=-1).view(-1, width)
    return lines[lines[:, 0] >= 0]


def _orthonormalised(F: Tensor) -> Tensor:
    """Overwrites F with L⁻¹F, where LLᵀ = I + FFᵀ."""
    beside = torch.ones_like(F[:, 0]).diag()
    for _pass in range(2):  # after one pass, rounding can leave the inverse indefinite
        gram = F @ F.mT + beside @ beside.mT
        L, _ = factorise(gram, torch.zeros_like(gram[0]), gram.diagonal().clone(), 1e-14)
        for part in (*F.split(4096, -1), beside):
            part.copy_(whiten(part.mT, L).mT)
    return F
