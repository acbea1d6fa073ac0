"""The exact solver for full gradients at fewer points than there are inputs."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..dataset import NO_RAY, Dataset
from ..kernels.covariance import RadialForm
from ..kernels.radial import Radial, profile_derivatives, squared_distances
from ..operators import Partial, gradient
from ..rows import Rows, Slot, rows_for
from .cholesky import (
    NUGGET,
    cholesky,
    factorise,
    gaussian_terms,
    gram_factor,
    log_determinant,
    unwhiten,
    whiten,
)
from .dense import Dense
from .memory import require_memory
from .solver import Evidence, HeldOut, Solver, System

WIDE_ROWS = 3000  # past this, a search cannot afford the dense matrix


class _Parts(NamedTuple):
    slopes: Tensor  # (n, d): ∂z/∂x, where z are the kernel's coordinates
    basis: Tensor  # (d, n): orthonormal, and spanning the differences between the points
    inside: tuple[Tensor, Tensor, Tensor]  # K, noise and diagonal of values and slopes in the span
    outside: Tensor  # (n, n): the factor for slopes along any one direction outside it


class Span(Solver):
    """O(n²d + n⁶) time (de Roos, Gessner and Hennig 2021).

    Under a radial kernel, slopes at right angles to the span of the points are independent of
    the values and of each other, and share one n×n covariance.
    """

    @staticmethod
    def applies(system: System) -> bool:
        data = system.data
        n, d = data.points.shape
        if not (0 < n < d and len(data) == n * (d + 1) and data.max_order == 1):
            return False
        if data.has_sums or system.noise.ndim > 1:  # a batch is small, and so dense
            return False
        layout = torch.arange(NO_RAY, d, device=data.points.device).repeat(n)
        complete = system.isotropic and torch.equal(data.directions[:, 0], layout)
        return complete and (form := _radial_form(system)) is not None and form.per_input

    def evidence(self, B: Tensor) -> Evidence:
        parts = self._parts()
        d, n = parts.basis.shape
        inside, outside = _split(B, parts)
        logdet, gram = gaussian_terms(*parts.inside, inside)
        white = whiten(outside.flatten(0, 1), parts.outside).reshape(len(B), -1)
        logdet = (
            logdet + (d - n) * log_determinant(parts.outside) + parts.slopes.square().log().sum()
        )
        return Evidence(logdet, gram + white @ white.mT, B.shape[-1])

    def solve(self, B: Tensor) -> Tensor:
        parts, L = self._factors
        inside, outside = _split(B, parts)
        inside = unwhiten(whiten(inside, L), L).unflatten(-1, (len(parts.slopes), -1))
        flat = unwhiten(whiten(outside.flatten(0, 1), parts.outside), parts.outside)
        outside = flat.reshape(outside.shape).mT
        # Rounding leaves a trace of the span in `outside`, which the solve has magnified.
        slopes = outside + (inside[..., 1:] - outside @ parts.basis) @ parts.basis.mT
        return torch.cat([inside[..., :1], slopes / parts.slopes], -1).flatten(1)

    def held_out(self, vectors: Tensor, folds: Tensor) -> HeldOut:
        """For wide data, the values alone, each by a solver without its fold's points."""
        system, data = self.system, self.system.data
        if not is_wide(data):
            return Dense(system).held_out(vectors, folds)
        result = HeldOut(*torch.full_like(vectors[0], torch.nan).repeat(3, 1))
        for row in ((data.orders == 0) & (folds >= 0)).nonzero()[:, 0]:
            rest = ~torch.isin(data.point, data.point[folds == folds[row]])
            if rest.any():
                result.errors[row], result.variances[row] = self._kriged(vectors, row, rest)
        return result._replace(misfits=result.errors.square() / result.variances)

    def _kriged(self, vectors: Tensor, row: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The error and its variance of one value, given the rows in `mask` and a free trend."""
        system, data = self.system, self.system.data
        rest, point = data.select(mask), Rows(data.points[data.point[row], None])
        solver = exact_solver(replace(system, data=rest, noise=system.noise[mask]))
        B = torch.cat([system.covariance.cross(point, rest.blocks), vectors[:, mask]])
        gram = B @ solver.solve(B).mT
        gaps, factor = vectors[:, row] - gram[0, 1:], gram_factor(gram[2:, 2:])
        white = whiten(torch.stack([gaps[1:], gram[1, 2:]]), factor)
        prior = system.covariance.diagonal(point)[0]
        variance = (prior - gram[0, 0]).clamp_min(NUGGET * prior) + white[0] @ white[0]
        return gaps[0] - white[0] @ white[1], variance + system.noise[row]

    @cached_property
    @torch.no_grad()
    def _factors(self) -> tuple[_Parts, Tensor]:
        parts = self._parts()
        return parts, factorise(*parts.inside, NUGGET)[0]

    def _parts(self) -> _Parts:
        form = _radial_form(self.system)
        assert form is not None
        z = form.rows.X - form.rows.X.mean(0)
        n, d = z.shape
        require_memory(8 * (n * (n + 1)) ** 2, self.system.data, "a MultiSubmodel")
        slopes = form.rows.slots[0].ray[:, 0].expand(n, d)
        basis = _basis(z)
        rows = rows_for(z @ basis, [Partial(), *gradient(n)])
        K = Radial("", form.profile, None).matrix(rows, rows)
        noise = self.system.noise.view(n, d + 1)
        slope_noise = (noise[:, 1:] / slopes.square()).mean(-1)
        noise = torch.cat([noise[:, :1], slope_noise[:, None].expand(n, n)], -1).flatten()
        C = -profile_derivatives(form.profile, squared_distances(z, z), 1)[1]
        outside = cholesky(C, slope_noise, C.diagonal().clone())
        return _Parts(slopes, basis, (K, noise, K.diagonal().clone()), outside)


def is_wide(data: Dataset) -> bool:
    """Whether only the span solver is practical, so that defaults must keep to its structure."""
    return len(data.points) < data.dim and len(data) > WIDE_ROWS


def exact_solver(system: System) -> Solver:
    return Span(system) if Span.applies(system) else Dense(system)


def _radial_form(system: System) -> RadialForm | None:
    """With a ray of ones, which a per-input map turns into the diagonal of its Jacobian."""
    points = system.data.points
    ones = Slot(points.new_ones(1, 1, points.shape[-1]))
    return system.covariance.radial_form(Rows(points, (ones,)))


def _basis(z: Tensor) -> Tensor:
    """Q of zᵀ = QR, with its first-order change: autograd's QR fails on dependent points."""
    Q, R = torch.linalg.qr(z.detach().mT)
    change = (z - z.detach()).mT @ torch.linalg.pinv(R, rtol=1e-10)
    return Q + change - Q @ (Q.mT @ change)


def _split(B: Tensor, parts: _Parts) -> tuple[Tensor, Tensor]:
    """B's values and slopes in the span, `(c, n(n + 1))`, and its other slopes, `(c, d, n)`."""
    table = B.unflatten(-1, (len(parts.slopes), -1))
    slopes = table[..., 1:] / parts.slopes
    inside = slopes @ parts.basis
    outside = slopes - inside @ parts.basis.mT
    return torch.cat([table[..., :1], inside], -1).flatten(1), outside.mT
