"""The kernel of a model with discrete columns, K = Σₚ Wₚ ∘ Kₚ, as a table in the warped inputs.

Its three parts are the main kernel's `Pairs`, and the discrepancies' RBF and quadratic. W depends
only on the levels of the two points.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..prior.prior import Prior
from ..prior.terms import Form
from ..prior.terms.term import MainKernel
from .pairs import Changes, Pairs


class Levels(NamedTuple):
    """What no parameter changes."""

    points: Tensor  # (n, d): all with the same levels, which the kernels then cannot see
    examples: Tensor  # (c, d): a point with each combination of levels
    kinds: Tensor  # (n,): each point's combination
    quadratic: Tensor  # (N, N): in the given inputs, and without its weights

    @classmethod
    def of(cls, points: Tensor, axes: list[int], quadratic: Tensor) -> Levels:
        found, kinds = points[:, axes].unique(dim=0, return_inverse=True)
        alike, examples = points.clone(), points.new_zeros(len(found), points.shape[-1])
        alike[:, axes], examples[:, axes] = found[0], found
        return cls(alike, examples, kinds, quadratic)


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


class LevelChanges:
    """As `Changes`, for what the `parts` add to the main kernel.

    Attributes:
        rbf: The `Changes` of the discrepancies' RBF.
        slopes: tr(Q δK)/2 per unit of the log of each weight, `(3, c, c)`.
    """

    def __init__(self, parts: Parts, alpha: Tensor, Q: Tensor) -> None:
        self.kinds, n, self.rbf = parts.kinds, len(parts.kinds), Changes(parts.rbf, alpha, Q)
        members = torch.nn.functional.one_hot(self.kinds).to(Q)
        self.applied, traced = (
            torch.stack([(K * factor).view(-1, n, len(K) // n, n).sum(2) for K in parts.matrices])
            @ members
            for factor in (alpha, Q)
        )
        self.slopes = members.mT @ traced.sum(1) / 2

    def reweighted(self, shares: Tensor) -> Tensor:
        """For one relative change δW/W, `(3, c, c)`, which is NaN where W stays zero."""
        shares = shares.nan_to_num(0, 0, 0)
        rows = (shares[:, None, self.kinds] * self.applied).sum((0, 3))
        return torch.cat([rows.flatten(), (shares * self.slopes).sum()[None]])[:, None]
