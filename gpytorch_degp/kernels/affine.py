"""The covariance of random planes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators.calculus import operator_polynomials
from ..operators.rows import Rows
from .covariance import Covariance, Pairing


@dataclass
class Affine(Covariance):
    """k = 1 + x·x′."""

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return factor * pairing.dot(_applied(a), _applied(b))


def _applied(rows: Rows) -> Tensor:
    """The operators on (1, x), `(..., n, k, 1 + d)`."""
    constant, *higher = operator_polynomials(rows)
    on_x = constant * rows.X[..., None, :] + (higher[0] if higher else 0)
    return torch.cat([constant[..., :1].expand(*on_x.shape[:-1], 1), on_x], -1)
