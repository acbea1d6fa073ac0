"""What a posterior must give, for its means, variances and samples at any rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.covariance import Covariance
from ..operators.rows import Rows, piece_size
from ..solvers.solver import Factors

SOLVED_TOGETHER = 512  # rows; with fewer, reading a large factor takes longer than using it


class Joint(NamedTuple):
    """Of some rows, whose number is m."""

    mean: Tensor  # (..., m)
    covariance: Tensor  # (..., m, m)
    prior: Tensor  # (..., m): the variances without data, which set the rounding error


class Marginals(NamedTuple):
    """Of k operators at n points."""

    mean: Tensor  # (..., n, k)
    variance: Tensor  # (..., n, k)
    quantiles: Tensor  # with any dimensions of their probabilities in front


class Gaussian(ABC):
    """An immutable normal distribution over functions.

    Its covariance is that of `unexplained`, less what `explained` gives.

    Args:
        kernel: The prior covariance, in the same units.
        unexplained: The same, unless it already allows for some of the data.
    """

    batch_shape = torch.Size()
    requires_grad = False
    is_positive = False  # whether samples must be moved to their `quantile`
    factorises_per_point = False  # then a variance adds little to the work for a mean

    def __init__(self, kernel: Covariance, unexplained: Covariance) -> None:
        self.kernel, self.unexplained = kernel, unexplained

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"A process is immutable, and its {name} is set already.")
        super().__setattr__(name, value)

    @abstractmethod
    def mean(self, rows: Rows) -> Tensor:
        """`(..., size)`."""

    @abstractmethod
    def explained(self, rows: Rows) -> Factors:
        """What the data explains of a covariance is one set's left factors by another's right."""

    @abstractmethod
    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        """How many of `rows` to work on at once, if each point also has that many `features`."""

    def variance(self, rows: Rows) -> Tensor:
        """`(..., size)`; no smaller than the rounding error of the difference."""
        return self._variance(rows, self.explained(rows))

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The mean and the variance, which a subclass may get for less together."""
        return self.mean(rows), self.variance(rows)

    def joint(self, rows: Rows) -> Joint:
        """The same with the whole covariance."""
        prior = self.kernel.diagonal(rows).detach()
        return Joint(self.in_pieces(self.mean, rows), self.covariance(rows, rows), prior)

    def is_quick(self, rows: Rows) -> bool:
        """Whether `moments` of these cost hardly more than their mean."""
        return False

    def stacked_moments(self, rows: Rows) -> Tensor:
        """`moments` as `(2, ..., size)`, for `in_pieces`."""
        return torch.stack(torch.broadcast_tensors(*self.moments(rows)))

    def covariance(self, a: Rows, b: Rows) -> Tensor:
        """`(..., a.size, b.size)`."""
        of_a = self.explained(a)
        return self._covariance(a, b, of_a, of_a if b is a else self.explained(b))

    def covariances(self, rows: Rows, others: Rows) -> tuple[Tensor, Tensor]:
        """Those of a batch of `rows` among themselves, and with unbatched `others`."""
        own = self.explained(rows)
        cross = self._covariance(rows, others, own, self.explained(others))
        return self._covariance(rows, rows, own, own), cross

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor, noise: Tensor) -> Tensor:
        """The quantile that a normal would have at `mean` + `reach`, with that `noise` in it."""
        return mean + reach

    def marginals(self, rows: Rows, z: Tensor, noise: Tensor) -> Marginals:
        """With that `noise`, and with the quantiles that a normal has `z` deviations out."""
        mean, variance = rows.unflatten(self.in_pieces(self.stacked_moments, rows))
        variance = variance + noise
        return Marginals(mean, variance, self.quantile(rows, mean, z * variance.sqrt(), noise))

    def steady_values(self, X: Tensor) -> Tensor | None:
        """The mean as `from_lattice` gives it, `(3, ..., n)`; `None` if the plain one will do."""
        return None

    def in_pieces(self, fn: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
        """`fn`, which gives `(..., size)`, with bounded working memory."""
        whole = rows if self.batch_shape else rows.unbatched()
        result, start = rows.X.new_empty(0), 0
        for piece in whole.split(self._rows_at_once(whole)):
            part = fn(piece)
            # One array, filled in place: small results between freed pieces fragment the heap.
            result = result if start else part.new_empty(*part.shape[:-1], whole.size)
            result[..., start : start + piece.size] = part
            start += piece.size
        return result if self.batch_shape else result.unflatten(-1, (*rows.batch_shape, rows.size))

    def _rows_at_once(self, rows: Rows) -> int:
        """Fewer than `piece_rows`, as a kernel is twice as quick while its tables fit the cache."""
        most = self.piece_rows(rows)
        return min(most, max(most // 4, SOLVED_TOGETHER))

    def _variance(self, rows: Rows, factors: Factors) -> Tensor:
        """`variance`, given what `explained` returns."""
        prior = self.kernel.diagonal(rows)
        left = prior if self.unexplained is self.kernel else self.unexplained.diagonal(rows)
        explained = sum(torch.linalg.vecdot(*pair) for pair in factors)
        return torch.maximum(left - explained, torch.finfo(prior.dtype).eps * prior.detach())

    def _covariance(self, a: Rows, b: Rows, of_a: Factors, of_b: Factors) -> Tensor:
        """`covariance`, given what `explained` returns for each."""
        pieces = a.split(piece_size(b.size, a.X.device))  # a kernel needs far more than its result
        parts = [self.unexplained.matrix(piece, b) for piece in pieces]
        matrix = parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        for (left, _), (_, right) in zip(of_a, of_b, strict=True):
            matrix = matrix - torch.einsum("...ir,...jr->...ij", left, right)
        return matrix

    def _with(self, **changes: Any) -> Self:
        """A copy that has these other attributes."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed
