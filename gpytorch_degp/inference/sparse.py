"""A posterior that is all in a few inducing operators, whatever the data was."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.covariance import Covariance
from ..operators.rows import Rows, piece_size
from ..solvers.cholesky import cholesky, whiten
from ..solvers.solver import Factors
from .gaussian import Gaussian


class Sparse(Gaussian):
    """The prior given u = Lv, where LLᵀ is the covariance of the `inducing` rows and v ~ N(m, CCᵀ).

    With A = k*ᵀL⁻ᵀ, its mean is the prior's plus Am, and its covariance k** − AAᵀ + ACCᵀAᵀ.

    Args:
        m, C: `(M,)` and `(M, M)`.
        jitter: Added to the inducing rows' variances, as a share of each.
    """

    def __init__(
        self,
        kernel: Covariance,
        prior_mean: Callable[[Rows], Tensor],
        inducing: Rows,
        m: Tensor,
        C: Tensor,
        jitter: float,
    ) -> None:
        super().__init__(kernel, kernel)
        self.prior_mean, self.inducing, self.m, self.C = prior_mean, inducing, m, C
        K = kernel.matrix(inducing, inducing).double()  # float32 would often fail to factorise
        variances = K.diagonal().clone()
        self.L = cholesky(K, jitter * variances, variances).to(m)
        self._weights = torch.linalg.solve_triangular(self.L.mT, m[:, None], upper=True)[:, 0]

    def mean(self, rows: Rows) -> Tensor:
        return self.prior_mean(rows) + self.kernel.matrix(rows, self.inducing) @ self._weights

    def explained(self, rows: Rows) -> Factors:
        A = self._whitened(self.kernel.matrix(rows, self.inducing))
        return [(A, A), (-(spread := A @ self.C), spread)]

    def chosen_moments(self, rows: Rows, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """`moments` of just the `chosen` ones of unbatched rows, by their numbers."""
        cross, prior = self.kernel.matrix(rows, self.inducing), self.kernel.diagonal(rows)[chosen]
        A = self._whitened(cross if len(chosen) == rows.size else cross[chosen])
        unexplained = (prior - torch.linalg.vecdot(A, A)).clamp_min(0)
        variance = unexplained + torch.linalg.vecdot(spread := A @ self.C, spread)
        return self.prior_mean(rows)[chosen] + A @ self.m, variance

    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        return piece_size(self.inducing.size * rows.batch_shape.numel(), rows.X.device)

    def _whitened(self, cross: Tensor) -> Tensor:
        return whiten(cross.flatten(0, -2), self.L).reshape(cross.shape)
