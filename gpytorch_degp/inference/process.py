"""The posterior process: one interface for every method, and for whatever wraps one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.covariance import Covariance
from ..operators.rows import Rows
from ..prior.prior import Prior
from ..solvers.cholesky import cholesky, whiten
from ..solvers.solver import Factors
from .gaussian import Gaussian
from .smoothing import from_lattice
from .written_out import PointMean

Paths = Callable[[Rows], Tensor]
"""Functions drawn from a process. They give `(..., rows.size)`."""


class HeldOutValues(NamedTuple):
    """n values, each predicted without its point and that point's near repeats."""

    points: Tensor  # (n, d)
    values: Tensor  # (n,), as the prepared data has them
    mean: Tensor  # (n,), in the units of the process
    variance: Tensor  # (n,), noise included


class Process(Gaussian):
    """The posterior of a `prior` given data. Its hyperparameters no longer change."""

    updates_left = 0  # how often `condition` is still cheaper than a new process
    rounding = 0.0  # the typical rounding error of a value's mean, unless that is harmless

    def __init__(self, prior: Prior, kernel: Covariance, unexplained: Covariance) -> None:
        super().__init__(kernel, unexplained)
        self.prior, self.is_positive = prior, prior.scaling.logarithmic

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
    def traceable(self) -> Process:
        """The same process, whose mean and variance take the same steps for any points."""

    def mean_of_values(self, rows: Rows) -> Tensor:
        """`mean` where it is no step towards a derivative, and so may round in another way."""
        return self.mean(rows)

    def condition(self, rows: Rows, values: Tensor, variances: Tensor) -> Process:
        """Given `values`, `(..., size)`. Those and their `variances` are NaN where unknown."""
        stated = variances * self.prior.noise.stated_inflation
        noise = torch.where(stated.isnan(), self.noise(rows, stated_too=False), stated)
        return Conditioned(self, rows, values, noise)

    def steady_values(self, X: Tensor) -> Tensor | None:
        if not self.rounding or self.batch_shape or self.requires_grad:
            return None

        def with_slopes(nodes: Tensor) -> tuple[Tensor, Tensor]:
            pieces = nodes.split(self._rows_at_once(Rows(nodes)))
            values, slopes = zip(*map(self._with_slopes, pieces), strict=True)
            return torch.cat(values), torch.cat(slopes)

        return from_lattice(with_slopes, self.prior.scaling, X, self.rounding)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _with_slopes(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean at `X`, `(n, d)`, and its gradient."""
        values = self.mean(Rows(X := X.clone().requires_grad_()))
        return values.detach(), torch.autograd.grad(values.sum(), X)[0]

    @property
    def point_mean(self) -> PointMean | None:
        """A quick way to one point's value and gradient, if there is one."""
        return None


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

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        factors = self.explained(rows)
        shift = weighted_sums(factors[-1][0], self.surprise)
        return self.base.mean(rows) + shift, self._variance(rows, factors)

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
