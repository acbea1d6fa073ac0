"""The interface that every kernel is translated to: covariances between rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..calculus import Function
from ..rows import Rows


class Pairing(Enum):
    """Which rows of two sets meet: all pairs `(n, k, m, l)`, or like with like `(n, k, 1, 1)`."""

    ALL = 0
    DIAGONAL = 1

    def left(self, table: Tensor) -> Tensor:
        return table[..., None, None]

    def right(self, table: Tensor) -> Tensor:
        return table[..., None, None, :, :] if self is Pairing.ALL else self.left(table)

    def dot(self, u: Tensor, v: Tensor) -> Tensor:
        """Inner products of vectors `(..., n, k, d)` on the left and `(..., m, l, d)`."""
        if self is Pairing.DIAGONAL:
            return self.left((u * v).sum(-1))
        flat = u.flatten(-3, -2) @ v.flatten(-3, -2).mT
        return flat.reshape(*flat.shape[:-2], *u.shape[-3:-1], *v.shape[-3:-1])


class RadialForm(NamedTuple):
    """A kernel as profile(‖z − z′‖²), with first-order rows moved to the coordinates z."""

    profile: Function
    rows: Rows
    per_input: bool  # whether each coordinate of z depends on its own input alone


class Covariance(ABC):
    """A kernel that knows the covariances of its derivatives."""

    @abstractmethod
    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        """`factor` × cov(a, b), broadcastable to the pairing's shape.

        The factor is handed down so that it multiplies something smaller than the block.
        """

    @abstractmethod
    def check(self, order: int, X: Tensor | None) -> None:
        """Refuse an order of derivative that the kernel lacks. `X` are typical points."""

    def radial_form(self, rows: Rows) -> RadialForm | None:
        """The structure that the fast solvers need, if the kernel has it."""
        return None

    def matrix(self, a: Rows, b: Rows) -> Tensor:
        """cov(a, b), `(..., a.size, b.size)`."""
        return a.flatten(b.flatten(self.block(a, b, Pairing.ALL, 1.0)), -3)

    def cross(self, a: Rows, blocks: Sequence[Rows]) -> Tensor:
        """`matrix` against several blocks, side by side."""
        parts = [self.matrix(a, b) for b in blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def variances(self, blocks: Sequence[Rows]) -> Tensor:
        """`diagonal` of several blocks, end to end."""
        return torch.cat([self.diagonal(block) for block in blocks], -1)

    def diagonal(self, a: Rows, b: Rows | None = None) -> Tensor:
        """The diagonal of cov(a, b), `(..., a.size)`; by default the variances of `a`."""
        return a.flatten(self.block(a, b or a, Pairing.DIAGONAL, 1.0)[..., 0, 0])
