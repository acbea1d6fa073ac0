"""The kernel of a model with discrete columns, K = Σₚ Wₚ ∘ Kₚ, as a table in the warped inputs.

Its three parts are the main kernel's `Pairs`, and the discrepancies' RBF and quadratic. W depends
only on the levels of the two points.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..prior.prior import Prior
from ..prior.terms import Form
from ..prior.terms.term import MainKernel
from .pairs import Pairs


class Levels(NamedTuple):
    """What no parameter changes."""

    examples: Tensor  # (c, d): a point with each combination of levels
    kinds: Tensor  # (n,): each point's combination
    quadratic: Tensor  # (N, N): in the given inputs, and without its weights

    @classmethod
    def of(cls, points: Tensor, axes: list[int], quadratic: Tensor) -> Levels:
        found, kinds = points[:, axes].unique(dim=0, return_inverse=True)
        examples = points.new_zeros(len(found), points.shape[-1])
        examples[:, axes] = found
        return cls(examples, kinds, quadratic)


class Parts:
    """For `weights` W between the combinations, `(3, c, c)`, and each row's `stretch`, `(N,)`."""

    def __init__(
        self, prior: Prior, levels: Levels, weights: Tensor, W: Tensor, V: Tensor, stretch: Tensor
    ) -> None:
        self.kinds, size = levels.kinds, prior.kernel.outputscale
        weights = weights[:, self.kinds[:, None], self.kinds]
        rbf = MainKernel(prior.discrete, prior.warp)  # type: ignore[arg-type]
        self.main = Pairs.of(prior, W, V, weights[0])
        self.rbf = Pairs(prior.terms, Form(), rbf, size * weights[1], W, V[:, :0])
        self.quadratic = levels.quadratic * (size * weights[2]).tile([W.shape[-1] + 1] * 2)
        self.quadratic.div_(stretch).div_(stretch[:, None])
        self.matrices = [self.main.matrix(), self.rbf.matrix(), self.quadratic]

    def matrix(self) -> Tensor:
        return torch.add(*self.matrices[:2]).add_(self.quadratic)

    def changes(self, alpha: Tensor, Q: Tensor) -> Callable[[Tensor], Tensor]:
        """From one relative change δW/W, `(3, c, c)`, to its column as `Changes` has it."""
        n, members = len(self.kinds), torch.nn.functional.one_hot(self.kinds).to(Q)
        applied, traced = (
            torch.stack([(K * factor).view(-1, n, len(K) // n, n).sum(2) for K in self.matrices])
            @ members
            for factor in (alpha, Q)
        )

        def column(shares: Tensor) -> Tensor:
            shares = shares[:, None, self.kinds]
            rows, trace = (shares * applied).sum((0, 3)), (shares * traced).sum()
            return torch.cat([rows.flatten(), trace[None] / 2])[:, None]

        return column
