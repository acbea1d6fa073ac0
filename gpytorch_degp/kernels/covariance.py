"""The interface that every kernel is translated to: covariances between rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from functools import reduce
from itertools import product, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ..operators.calculus import Function
from ..operators.rows import Rows, Slot
from ..operators.sums import Part, Parts, Sums, sum_of

# Past third order, the chain rule has so many terms that a small block is all overhead. They are
# then computed side by side, which would take too much memory for a large one.
MANY_TERMS, SMALL_BLOCK = 25, 2**15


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


def probe_at(X: Tensor, moved: Tensor) -> Rows:
    """For `Covariance.check`. Its ray is uneven, so that no feature's slope along it cancels."""
    uneven = torch.arange(2, 2 + len(moved), dtype=X.dtype, device=X.device).sqrt()
    return Rows(X, (Slot((uneven * moved)[None, None]),) if moved.any() else ())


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

    def check(self, order: int, probe: Rows | None) -> None:
        """Refuse an order of derivative that the kernel lacks; by default, that a part of it does.

        Args:
            probe: Typical points, with a ray along all the inputs that are differentiated.
        """
        for part in self._parts:
            part.check(order, probe)

    def summed(self, a: Parts, b: Parts, pairing: Pairing, factor: Tensor | float) -> Tensor:
        """`block` of two sums, such as the chain rule gives."""
        if (count := len(a) * len(b)) > MANY_TERMS:
            rows, columns = a[0].rows, b[0].rows.size if pairing is Pairing.ALL else 1
            if count * rows.batch_shape.numel() * rows.size * columns < SMALL_BLOCK:
                return factor * self._in_one_block(sum_of(a), sum_of(b), pairing)

        def term(left: Part, right: Part) -> Tensor:
            block = self.block(left.rows, right.rows, pairing, factor)
            block = block if left.weight is None else pairing.left(left.weight) * block
            return block if right.weight is None else pairing.right(right.weight) * block

        return reduce(torch.add, starmap(term, product(a, b)))

    def copies(self, d: int) -> int:
        """About how many arrays as large as a first-order block exist while its gradient is due."""
        return sum(part.copies(d) for part in self._parts) or 8

    def radial_form(self, rows: Rows) -> RadialForm | None:
        """The structure that the fast solvers need, if the kernel has it."""
        return None

    def matrix(self, a: Rows, b: Rows) -> Tensor:
        """cov(a, b), `(..., a.size, b.size)`."""
        left, right = a.terms, b.terms
        matrix = a.collect(
            left.flatten(right.flatten(self.block(left, right, Pairing.ALL, 1.0)), -3)
        )
        return b.collect(matrix.mT).mT

    def cross(self, a: Rows, blocks: Sequence[Rows]) -> Tensor:
        """`matrix` against several blocks, side by side."""
        parts = [self.matrix(a, b) for b in blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def among(self, blocks: Sequence[Rows]) -> Tensor:
        """The whole `matrix` of several blocks."""
        return torch.cat([self.cross(rows, blocks) for rows in blocks], -2)

    def variances(self, blocks: Sequence[Rows]) -> Tensor:
        """`diagonal` of several blocks, end to end."""
        return torch.cat([self.diagonal(block) for block in blocks], -1)

    def diagonal(self, a: Rows, b: Rows | None = None) -> Tensor:
        """The diagonal of cov(a, b), `(..., a.size)`; by default the variances of `a`."""
        b = b or a
        if isinstance(a, Sums) and isinstance(b, Sums):
            a, b = a.paired(b)
        return a.totals(a.terms.flatten(self.block(a.terms, b, Pairing.DIAGONAL, 1.0)[..., 0, 0]))

    @property
    def _parts(self) -> list[Covariance]:
        return [part for part in vars(self).values() if isinstance(part, Covariance)]

    def _in_one_block(self, a: Sums, b: Sums, pairing: Pairing) -> Tensor:
        if pairing is Pairing.DIAGONAL:
            return pairing.left(self.diagonal(a, b).unflatten(-1, a.shape))
        return self.matrix(a, b).unflatten(-1, b.shape).unflatten(-3, a.shape)
