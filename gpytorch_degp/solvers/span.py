"""The exact solver for full gradients at fewer points than there are inputs."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..kernels.covariance import RadialForm
from ..kernels.radial import Radial, profile_derivatives, squared_distances
from ..operators import Partial
from ..operators.algebra import gradient
from ..operators.rows import Rows, Slot, rows_for
from .cholesky import (
    NUGGET,
    cholesky,
    factorise,
    gaussian_terms,
    gram_factor,
    log_determinant,
    solve_with,
    whiten,
)
from .dense import Dense
from .memory import require_memory
from .solver import Evidence, HeldOut, Solver, System

WIDE_ROWS = 3000  # past this, a search cannot afford the dense matrix


class Reduced(NamedTuple):
    """Values and full gradients at n points, in a basis whose first n directions span the points.

    Under a radial kernel, slopes at right angles to that span are independent of the values and of
    each other, and share one n×n covariance. Any field may have batch dimensions.
    """

    slopes: Tensor  # (n, d): ∂z/∂x, where z are the kernel's coordinates
    basis: Tensor  # (d, n): orthonormal, and spanning the differences between the points
    inside: tuple[Tensor, Tensor, Tensor]  # K, noise and diagonal of values and slopes in the span
    outside: Tensor  # (n, n): the factor for slopes along any one direction outside it

    @staticmethod
    def of(system: System, points: Tensor, noise: Tensor) -> Reduced:
        """For `points`, `(..., n, d)`, whose rows have the variances `noise`, `(..., n(d + 1))`."""
        form = _radial_form(system, points)
        assert form is not None
        z = form.rows.X - form.rows.X.mean(-2, keepdim=True)
        n, d = z.shape[-2:]
        require_memory(8 * (n * (n + 1)) ** 2, system.data, "a MultiSubmodel")
        slopes = form.rows.slots[0].ray[..., 0, :].expand_as(z)
        basis = _basis(z)
        rows = rows_for(z @ basis, [Partial(), *gradient(n)])
        K = Radial("", form.profile, None).matrix(rows, rows)
        noise = noise.unflatten(-1, (n, d + 1))
        slope_noise = (noise[..., 1:] / slopes.square()).mean(-1, keepdim=True)
        noise = torch.cat([noise[..., :1], slope_noise.expand(*z.shape[:-1], n)], -1).flatten(-2)
        C = -profile_derivatives(form.profile, squared_distances(z, z), 1)[1]
        outside = cholesky(C, slope_noise[..., 0], C.diagonal(dim1=-2, dim2=-1).clone())
        return Reduced(slopes, basis, (K, noise, K.diagonal(dim1=-2, dim2=-1).clone()), outside)

    def terms(self, B: Tensor) -> tuple[Tensor, Tensor]:
        """log|K| and BK⁻¹Bᵀ, for B `(..., c, n(d + 1))`."""
        (d, n), (inside, outside) = self.basis.shape[-2:], self.split(B)
        logdet, gram = gaussian_terms(*self.inside, inside)
        white = whiten(outside.flatten(-3, -2), self.outside).reshape(*B.shape[:-1], -1)
        logdet = logdet + (d - n) * log_determinant(self.outside)
        return logdet + self.slopes.square().log().sum((-2, -1)), gram + white @ white.mT

    def solve(self, B: Tensor, L: Tensor) -> Tensor:
        """BK⁻¹, given the factor L of `inside`."""
        (inside, outside), basis = self.split(B), self.basis[..., None, :, :]
        inside = solve_with(inside, L).unflatten(-1, (basis.shape[-1], -1))
        flat = solve_with(outside.flatten(-3, -2), self.outside)
        outside = flat.reshape(outside.shape).mT
        # Rounding leaves a trace of the span in `outside`, which the solve has magnified.
        slopes = outside + (inside[..., 1:] - outside @ basis) @ basis.mT
        return torch.cat([inside[..., :1], slopes / self.slopes[..., None, :, :]], -1).flatten(-2)

    def split(self, B: Tensor) -> tuple[Tensor, Tensor]:
        """B's values and slopes in the span, `(c, n(n + 1))`, and its other slopes, `(c, d, n)`."""
        table, basis = B.unflatten(-1, (self.basis.shape[-1], -1)), self.basis[..., None, :, :]
        slopes = table[..., 1:] / self.slopes[..., None, :, :]
        inside = slopes @ basis
        outside = slopes - inside @ basis.mT
        return torch.cat([table[..., :1], inside], -1).flatten(-2), outside.mT


class Span(Solver):
    """O(n²d + n⁶) time, as the data is `Reduced` (de Roos, Gessner and Hennig 2021)."""

    @staticmethod
    def applies(system: System) -> bool:
        data = system.data
        if not 0 < len(data.points) < data.dim or system.noise.ndim > 1:  # a batch is small
            return False
        return is_reducible(system, data.rows_by_point)

    def evidence(self, B: Tensor) -> Evidence:
        return Evidence(*self._reduced().terms(B), B.shape[-1])

    def solve(self, B: Tensor) -> Tensor:
        reduced, L = self._factors
        return reduced.solve(B, L)

    def held_out(self, vectors: Tensor, folds: Tensor) -> HeldOut:
        """For wide data, the values alone, each without its fold's points and with a free trend."""
        data = self.system.data
        if not is_wide(data):
            return Dense(self.system).held_out(vectors, folds)
        (reduced, L), n = self._factors, len(data.points)
        inside, outside = reduced.split(vectors)
        within, across = _Inverse(L, inside[:, None]), _Inverse(reduced.outside, outside)
        result = HeldOut(*torch.full_like(vectors[0], torch.nan).repeat(3, 1))
        labels = folds[:: data.dim + 1]
        for label in labels[labels >= 0].unique():
            if (points := labels == label).all():
                break
            gaps, variances, gram = within.without(points.repeat_interleave(n + 1))
            gram, gaps = gram + across.without(points)[2], gaps[:, 0, :: n + 1].mT
            white = whiten(torch.cat([gram[:1, 1:], gaps[:, 1:]]), gram_factor(gram[1:, 1:]))
            rows = points.nonzero()[:, 0] * (data.dim + 1)
            result.errors[rows] = gaps[:, 0] - white[1:] @ white[0]
            result.variances[rows] = variances[:: n + 1] + white[1:].square().sum(-1)
        return result._replace(misfits=result.errors.square() / result.variances)

    def prior_variances(self) -> Tensor:
        reduced = self._factors[0]
        value, slope = reduced.inside[2][:2]
        return torch.cat(
            [value.expand(len(reduced.slopes), 1), slope * reduced.slopes**2], -1
        ).flatten()

    @cached_property
    @torch.no_grad()
    def _factors(self) -> tuple[Reduced, Tensor]:
        reduced = self._reduced()
        return reduced, factorise(*reduced.inside, NUGGET)[0]

    def _reduced(self) -> Reduced:
        return Reduced.of(self.system, self.system.data.points, self.system.noise)


class _Inverse:
    """Z = K⁻¹ = L⁻ᵀL⁻¹, for c vectors `B`, `(c, m, R)`, whose m parts are independent under K."""

    def __init__(self, L: Tensor, B: Tensor) -> None:
        self.white = whiten(torch.eye(len(L), dtype=L.dtype, device=L.device), L)
        self.solved = solve_with(B.flatten(0, 1), L).view_as(B)
        self.gram = self.solved.flatten(1) @ B.flatten(1).mT

    def without(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The errors at those `rows` given the rest, their variances, and the rest's BK⁻¹Bᵀ."""
        white, solved = self.white[rows], self.solved[..., rows]
        covariance = torch.linalg.inv_ex(white @ white.mT).inverse
        errors = solved @ covariance
        return (
            errors,
            covariance.diagonal().abs(),
            self.gram - errors.flatten(1) @ solved.flatten(1).mT,
        )


def has_full_gradient(data: Dataset, cells: Tensor) -> Tensor:
    """Whether each line of row numbers is a value and then each first partial, and no more."""
    d = data.dim
    if cells.shape[-1] <= d:
        return torch.zeros_like(cells[..., 0], dtype=torch.bool)
    in_order = data.axes[cells[..., 1 : d + 1]] == torch.arange(d, device=cells.device)
    return (data.orders[cells[..., 0]] == 0) & in_order.all(-1) & ((cells >= 0).sum(-1) == d + 1)


def is_reducible(system: System, cells: Tensor) -> bool:
    """Whether the rows `cells`, `(..., n, k)`, can be `Reduced`."""
    data, (n, k) = system.data, cells.shape[-2:]
    if not (system.isotropic and n < data.dim == k - 1 and has_full_gradient(data, cells).all()):
        return False
    return (form := _radial_form(system, data.points[:1])) is not None and form.per_input


def is_wide(data: Dataset) -> bool:
    """Whether only the span solver is practical, so that defaults must keep to its structure."""
    return len(data.points) < data.dim and len(data) > WIDE_ROWS


def exact_solver(system: System) -> Solver:
    return Span(system) if Span.applies(system) else Dense(system)


def _radial_form(system: System, points: Tensor) -> RadialForm | None:
    """With a ray of ones, which a per-input map turns into the diagonal of its Jacobian."""
    ones = Slot(points.new_ones(1, 1, points.shape[-1]))
    return system.covariance.radial_form(Rows(points, (ones,)))


def _basis(z: Tensor) -> Tensor:
    """Q of zᵀ = QR, turning as z does: autograd's QR fails on dependent points."""
    Q, R = _thin_qr(z.detach().mT)
    if not z.requires_grad:
        return Q
    moved = Q + (z - z.detach()).mT @ torch.linalg.pinv(R, rtol=1e-10)  # its span holds z
    moved = torch.linalg.solve(Q.mT @ moved, moved, left=False)
    return whiten(moved, torch.linalg.cholesky(moved.mT @ moved))


def _thin_qr(A: Tensor) -> tuple[Tensor, Tensor]:
    """With Q = I − VTVᵀ for the reflections V. On CUDA, torch's own loops over the batch."""
    (packed, factors), n = torch.geqrf(A), A.shape[-1]
    identity = torch.eye(*A.shape[-2:], dtype=A.dtype, device=A.device)
    V, factors = packed.tril(-1) + identity, factors[..., None]
    parts = factors * (V.mT @ V), factors * V[..., :n, :].mT
    shifts = torch.linalg.solve_triangular(*parts, upper=True, unitriangular=True)
    return identity - V @ shifts, packed[..., :n, :].triu()
