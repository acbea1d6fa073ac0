"""The posterior process: one interface for every method, and for whatever wraps one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.covariance import Covariance
from ..operators.rows import Rows, piece_size
from ..prior.prior import Prior
from ..solvers.cholesky import cholesky, whiten
from ..solvers.solver import Factors
from .point_mean import PointMean
from .smoothing import from_lattice

Paths = Callable[[Rows], Tensor]
"""Functions drawn from a process. They give `(..., rows.size)`."""


class HeldOutValues(NamedTuple):
    """n values, each predicted without its point and that point's near repeats."""

    points: Tensor  # (n, d)
    values: Tensor  # (n,), as the prepared data has them
    mean: Tensor  # (n,), in the units of the process
    variance: Tensor  # (n,), noise included


class Process(ABC):
    """An immutable posterior, whose hyperparameters no longer change.

    Its covariance is that of `unexplained`, less what `explained` gives.

    Args:
        kernel: The prior covariance, in the units of this process.
        unexplained: The same, unless it already allows for some of the data.
    """

    batch_shape = torch.Size()
    requires_grad = False
    updates_left = 0  # how often `condition` is still cheaper than a new process
    rounding = 0.0  # the typical rounding error of a value's mean, unless that is harmless
    factorises_per_point = False  # then a variance adds little to the work for a mean

    def __init__(self, prior: Prior, kernel: Covariance, unexplained: Covariance) -> None:
        self.prior, self.kernel, self.unexplained = prior, kernel, unexplained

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
    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        """The variance of new measurements, `(..., size)`: as learned, or as like data has."""

    @abstractmethod
    def sample_paths(self, shape: torch.Size) -> Paths:
        """Functions from the posterior. Their `shape` broadcasts with the batch of the rows."""

    @abstractmethod
    def held_out(self) -> HeldOutValues:
        """The values of the method's own data. What came by `condition` plays no part."""

    @abstractmethod
    def traceable(self) -> "Process":
        """The same process, whose mean and variance take the same steps for any points."""

    @abstractmethod
    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        """How many of `rows` to work on at once, if each point also has that many `features`."""

    def variance(self, rows: Rows) -> Tensor:
        """`(..., size)`; no smaller than the rounding error of the difference."""
        return self._variance(rows, self.explained(rows))

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The mean and the variance, which a subclass may get for less together."""
        return self.mean(rows), self.variance(rows)

    def stacked_moments(self, rows: Rows) -> Tensor:
        """`moments` as `(2, ..., size)`, for `in_pieces`."""
        return torch.stack(torch.broadcast_tensors(*self.moments(rows)))

    def covariance(self, a: Rows, b: Rows) -> Tensor:
        """`(..., a.size, b.size)`."""
        of_a = self.explained(a)
        return self._covariance(a, b, of_a, of_a if b is a else self.explained(b))

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor, noise: Tensor) -> Tensor:
        """The quantile that a normal would have at `mean` + `reach`, with that `noise` in it."""
        return mean + reach

    def condition(self, rows: Rows, values: Tensor, variances: Tensor) -> "Process":
        """Given `values`, `(..., size)`. Those and their `variances` are NaN where unknown."""
        stated = variances * self.prior.noise.stated_inflation
        noise = torch.where(stated.isnan(), self.noise(rows, stated_too=False), stated)
        return Conditioned(self, rows, values, noise)

    def steady_values(self, X: Tensor) -> Tensor | None:
        """The mean as `from_lattice` gives it, `(3, ..., n)`; `None` if the plain one will do."""
        if not self.rounding or self.batch_shape or self.requires_grad:
            return None
        return from_lattice(self.mean, self.prior.scaling, X, self.rounding)

    @property
    def point_mean(self) -> PointMean | None:
        """A quick way to one point's value and gradient, if there is one."""
        return None

    def in_pieces(self, fn: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
        """`fn`, which gives `(..., size)`, with bounded working memory."""
        whole = rows if self.batch_shape else rows.unbatched()
        result, start = rows.X.new_empty(0), 0
        for piece in whole.split(self.piece_rows(whole)):
            part = fn(piece)
            # One array, filled in place: small results between freed pieces fragment the heap.
            result = result if start else part.new_empty(*part.shape[:-1], whole.size)
            result[..., start : start + piece.size] = part
            start += piece.size
        return result if self.batch_shape else result.unflatten(-1, (*rows.batch_shape, rows.size))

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


class Wrapper(Process):
    """A process that is made from any other, `base`."""

    def __init__(self, base: Process, kernel: Covariance, unexplained: Covariance) -> None:
        super().__init__(base.prior, kernel, unexplained)
        self.base, self.factorises_per_point = base, base.factorises_per_point

    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        return self.base.piece_rows(rows, features)


class Conditioned(Wrapper):
    """`base` given more data. Its factor stays, and gains a small Schur complement.

    Args:
        values: `(..., rows.size)`; NaN if not observed.
        noise: Their variances.
    """

    def __init__(self, base: Process, rows: Rows, values: Tensor, noise: Tensor) -> None:
        super().__init__(base, base.kernel, base.unexplained)
        self.rows, self.values, self.variances = rows, values, noise
        self.rounding, self.updates_left = base.rounding, base.updates_left - 1
        self.batch_shape = torch.broadcast_shapes(
            base.batch_shape, rows.batch_shape, values.shape[:-1]
        )
        self.requires_grad = any(thing.requires_grad for thing in (base, rows, values, noise))
        seen = ~values.isnan()
        self.seen = values.new_ones(1) if seen.all() else seen.to(values)
        with torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled()):
            self.of_rows = base.explained(rows)
            matrix = base._covariance(rows, rows, self.of_rows, self.of_rows)
            matrix = matrix * self.seen[..., None] * self.seen[..., None, :]
            noise, prior = noise * self.seen, self.kernel.diagonal(rows) * self.seen
            matrix = matrix + torch.zeros_like(noise)[..., None]  # the noise may add a batch
            self.factor = cholesky(matrix, noise, prior)
            surprise = (values.nan_to_num() - base.mean(rows)) * self.seen
            self.surprise = whiten(surprise[..., None, :], self.factor)[..., 0, :]

    def mean(self, rows: Rows) -> Tensor:
        return self.base.mean(rows) + self._shift(rows, self.surprise)

    def explained(self, rows: Rows) -> Factors:
        factors = self.base.explained(rows)
        cross = self.base._covariance(rows, self.rows, factors, self.of_rows)
        gain = whiten(cross * self.seen[..., None, :], self.factor)
        return [*factors, (gain, gain)]

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        return self.base.noise(rows, stated_too)

    def sample_paths(self, shape: torch.Size) -> Paths:
        paths, given = self.base.sample_paths(shape), self.rows
        errors = paths(given).reshape(-1, given.size) - self.base.mean(given)
        errors = (errors + self.variances.sqrt() * torch.randn_like(errors)) * self.seen
        surprises = (self.surprise - whiten(errors, self.factor)).view(*shape, -1)
        return lambda rows: paths(rows) + self._shift(rows, surprises)

    def held_out(self) -> HeldOutValues:
        return self.base.held_out()

    def traceable(self) -> Process:
        return Conditioned(self.base.traceable(), self.rows, self.values, self.variances)

    def _shift(self, rows: Rows, surprise: Tensor) -> Tensor:
        return weighted_sums(self.explained(rows)[-1][0], surprise)


def weighted_sums(table: Tensor, weights: Tensor) -> Tensor:
    """`(..., n, r)` by `(..., r)`, without copying either for the other's batch."""
    return torch.einsum("...nr,...r->...n", table, weights)
