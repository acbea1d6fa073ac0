"""The weights of an ensemble's submodels, as smooth functions of the point."""

from dataclasses import replace

import torch
from torch import Tensor

from ..data.spacing import spacing
from ..kernels.combinations import Mapped, Product
from ..kernels.covariance import Covariance
from ..kernels.radial import Radial, rbf_profile
from ..operators.calculus import apply, chain_rule
from ..operators.rows import Rows, Slot
from ..solvers.cholesky import NUGGET, factorise, unwhiten, whiten
from ..solvers.submodels import Partition

TOLERANCE = 1e-9  # on the weights at the data
TAPERS = [2 ** (-i / 2) for i in range(40)]  # lengthscales, in spacings of the points


class Weights:
    """Each group's sum of ordinary-kriging weights, flattened at 0 and scaled to sum to 1.

    Flat weights leave only a point's own submodel to shape the surface there, so that the surface
    matches its derivatives. The kernel is tapered by an RBF as long as the points' spacing: smooth
    kernels would give large weights to distant submodels. The taper shortens further if kriging
    is too ill-conditioned to give 1 and 0 at the data.
    """

    def __init__(self, covariance: Covariance, partition: Partition, span: Tensor) -> None:
        data = partition.data
        self.points = Rows(data.points)
        self.softness = 0.1 / partition.count
        # At a point with no value the submodels differ in value, which takes one more order.
        valueless = len(data.point[partition.values].unique()) < len(data.points)
        self.power = max(3, data.max_order + 1 + valueless) | 1
        targets = partition.labels == torch.arange(partition.count, device=span.device)[:, None]
        step = span * spacing(((data.points - data.points[0]) / span).cpu().numpy())
        for taper in TAPERS:
            self.kernel = _tapered(covariance, taper * step)
            if self._interpolate(targets.to(span)) < TOLERANCE:
                break

    def __call__(self, rows: Rows) -> Tensor:
        """`rows`, whose slots are plain rays, applied to the weights: `(size, M)`."""

        def along(rays: list[Tensor]) -> Tensor:
            part = replace(rows, slots=tuple(map(Slot, rays)))
            return (self.kernel.matrix(part, self.points) @ self.coefficients).unflatten(
                0, rows.shape
            )

        raw = self.kernel.matrix(Rows(rows.X), self.points) @ self.coefficients + self.constants
        terms = [apply(self._flattened, part) for part in chain_rule(rows, raw, along)]
        return rows.flatten(sum(terms[1:], terms[0]), -3)

    def _flattened(self, raw: Tensor) -> Tensor:
        even = raw ** (self.power - 1)
        flat = raw * even / (even + self.softness ** (self.power - 1))
        return flat / flat.sum(-1, keepdim=True)

    def _interpolate(self, targets: Tensor) -> float:
        """Krige `targets`, `(M, P)`, and return the largest error at the data."""
        K = self.kernel.matrix(self.points, self.points)
        L, _ = factorise(K, torch.zeros_like(K[0]), K.diagonal().clone(), NUGGET)
        ones, white = whiten(torch.ones_like(K[:1]), L), whiten(targets, L)
        constants = white @ ones.mT / ones.square().sum()
        self.constants, self.coefficients = constants.mT, unwhiten(white - constants * ones, L).mT
        return float((K @ self.coefficients + self.constants - targets.mT).abs().max())


def _tapered(covariance: Covariance, lengthscale: Tensor) -> Covariance:
    def push(rows: Rows) -> list[Rows]:
        return [rows.mapped(rows.X / lengthscale, lambda ray: ray / lengthscale)]

    return Product(covariance, Mapped(Radial("taper", rbf_profile, None), push))
