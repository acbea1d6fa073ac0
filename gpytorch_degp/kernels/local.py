"""Freedom to match a few odd results, which ends halfway to their neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators.calculus import apply
from ..operators.rows import Rows
from .combinations import Mapped, Modulated
from .covariance import Covariance, Pairing
from .radial import Radial, rbf_profile

SHARPNESS = 20.0  # at a neighbour, the envelope is e to minus this


@dataclass
class Local(Covariance):
    """k = e(x) RBF(x, x′) e(x′), where e is about hⱼ in the cell of centre j, and 0 elsewhere.

    A cell is where x is nearer to its centre c than to any of its neighbours m. With the `normals`
    n = (m − c)/‖m − c‖², e = Σⱼ hⱼ√(1 + ‖(x − c)/ℓ‖²)/(1 + Σₘ exp(SHARPNESS (2(x − c)·n − 1))).
    It grows, as the odd slope might go on.
    """

    centres: Tensor  # (J, d)
    normals: Tensor  # (J, M, d)
    heights: Tensor  # (J,)
    lengths: Tensor  # (d,): the RBF's

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return Modulated(self.inner, self._product_rule).block(a, b, pairing, factor)

    @property
    def inner(self) -> Covariance:
        return rbf_with(self.lengths)

    def envelope(self, X: Tensor) -> Tensor:
        """`(..., d)` → `(..., 1)`."""
        offsets = X[..., None, :] - self.centres
        beyond = torch.einsum("...jd,jmd->...jm", offsets, self.normals)
        growth = (1 + (offsets / self.lengths).square().sum(-1)).sqrt()
        walls = (SHARPNESS * (2 * beyond - 1)).clamp_max(100).exp()
        return (self.heights * growth / (1 + walls.sum(-1))).sum(-1, keepdim=True)

    def _product_rule(self, rows: Rows) -> list[tuple[Rows, Tensor]]:
        return [(own, n * apply(self.envelope, rest)[..., 0]) for n, own, rest in rows.leibniz()]


def rbf_with(lengths: Tensor) -> Covariance:
    """An RBF with a variance of 1."""
    rbf = Radial("RBFKernel", rbf_profile, None)
    return Mapped(rbf, lambda rows: [rows.mapped(rows.X / lengths, lambda ray: ray / lengths)])
