"""A BoTorch posterior in the user's units that computes only what is asked of it."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, LinearOperator
from numpy.typing import NDArray
from torch import Tensor

from ..arguments.arrays import is_transformed
from ..inference.gaussian import Gaussian, Marginals
from ..operators.rows import Rows
from ..solvers.cholesky import JITTER, factorise
from ..solvers.memory import require_memory

COPIES = 5  # of a joint covariance, while it is put together and factorised


class Normal(MultivariateNormal):
    """Without GPyTorch's floor on variances, which is absolute and so depends on the units."""

    _source: Posterior | None = None

    @classmethod
    def of(cls, posterior: Posterior) -> Normal:
        """Of one operator. The joint covariance is only computed if it is used."""
        mean = posterior.mean[..., 0]
        normal = cls(mean, DiagLinearOperator(torch.ones_like(mean)))
        del normal._covar
        normal._source = posterior
        return normal

    @cached_property
    def _covar(self) -> LinearOperator:  # type: ignore[override]
        assert self._source is not None
        return self._source.distribution.lazy_covariance_matrix

    @property
    def variance(self) -> Tensor:
        if self._source is not None:
            return self._source.variance[..., 0]
        return self.lazy_covariance_matrix.diagonal().expand(self.loc.shape)


class JointNormal(MultitaskMultivariateNormal, Normal):
    """`Normal` for several operators."""


def _lazy[T](method: Callable[[Any], T]) -> cached_property[T]:
    """Computed on first use, with a graph only if one was wanted when the posterior was made."""

    @wraps(method)
    def in_grad_mode(self: Posterior) -> T:
        with torch.set_grad_enabled(self._tracked):
            return method(self)

    return cached_property(in_grad_mode)


class Posterior(GPyTorchPosterior):
    """k operators at n points. `mean` and `variance` are `(..., n, k)`.

    `distribution` is their joint normal, point by point. A mean costs no variance, and a variance
    no joint covariance.
    """

    def __init__(self, process: Gaussian, rows: Rows, noise: Tensor) -> None:
        self._process, self._rows, self.noise = process, rows, noise
        self._batch = torch.broadcast_shapes(process.batch_shape, rows.batch_shape)
        self._is_mt, self._device, self._dtype = rows.width > 1, rows.X.device, rows.X.dtype
        self._tracked = torch.is_grad_enabled() and (
            any(thing.requires_grad for thing in (process, rows, noise)) or is_transformed(rows.X)
        )

    @_lazy
    def plain_mean(self) -> Tensor:
        """`mean` up to rounding, without the work that makes it smooth for finite differences."""
        return self._table(variance=False)

    @_lazy
    def mean(self) -> Tensor:  # type: ignore[override]
        process, rows, plain = self._process, self._rows, self.plain_mean
        X, values_only = rows.X, rows.are_values and rows.width == 1
        # Only finite differences gain from this, and on a device it would wait for the results.
        if self._tracked or is_transformed(X) or not (values_only and X.is_cpu and X.ndim == 2):
            return plain
        if not 0 < len(X) <= process.piece_rows(rows):
            return plain
        if (steady := process.steady_values(X.detach())) is None:
            return plain
        line, low, high = steady[..., None]
        return line.where((low <= plain) & (plain <= high), plain)

    @_lazy
    def variance(self) -> Tensor:  # type: ignore[override]
        return self._table(variance=True) + self.noise

    @_lazy
    def moments(self) -> tuple[Tensor, Tensor]:
        """`mean` and `variance` up to rounding, for the work of the variance alone."""
        shape = *self._batch, *self._rows.shape
        mean, variance = (self._rows.unflatten(flat).expand(shape) for flat in self._both)
        return mean, variance + self.noise

    @_lazy
    def distribution(self) -> MultivariateNormal:  # type: ignore[override]
        process, rows = self._process, self._rows
        entries = COPIES * self._batch.numel() * rows.size**2
        require_memory(entries, rows, "variances alone, draw_matheron_paths, smaller batches")
        mean, matrix, prior = process.joint(rows)
        noise = rows.flatten(self.noise)
        matrix = (matrix + matrix.mT) / 2 + noise.diag_embed()
        # Without this, GPyTorch would add an absolute jitter, which swamps small variances.
        jitter = factorise(matrix, torch.zeros_like(noise), prior, JITTER)[1] * prior
        matrix = matrix + jitter.clamp_min(torch.finfo(self._dtype).tiny).diag_embed()
        if self._tracked or rows.batch_shape:  # or else `mean` may be steadied
            vars(self).setdefault("mean", rows.unflatten(mean).expand(*self._batch, *rows.shape))
        covariance = DenseLinearOperator(matrix.expand(*self._batch, rows.size, rows.size))
        if self._is_mt:
            return JointNormal(self.mean, covariance)
        return Normal(self.mean[..., 0], covariance)

    def arrays(self, flat: bool, with_std: bool) -> NDArray | tuple[NDArray, NDArray]:
        """What `predict` gives. If `flat`, there is no axis for the operators."""
        tables = [self.mean, *([self.variance.sqrt()] if with_std else [])]
        mean, *std = ((table[..., 0] if flat else table).cpu().numpy() for table in tables)
        return (mean, std[0]) if with_std else mean

    def quantile(self, value: Tensor) -> Tensor:
        """The marginal quantiles: `(..., n, k)` for one probability, or `(Q, ..., n, k)` for Q."""
        return self.marginals(value).quantiles

    def marginals(self, probabilities: Tensor) -> Marginals:
        """`moments` and `quantile`, for the work of one."""
        z = torch.special.ndtri(torch.as_tensor(probabilities, device=self._device).double())
        z = z.view(*z.squeeze().shape, *[1] * (len(self._batch) + 2))
        with torch.set_grad_enabled(self._tracked):
            return self._process.marginals(self._rows, z, self.noise)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        return self._in_range(super().rsample(sample_shape))

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        return self._in_range(super().rsample_from_base_samples(sample_shape, base_samples))

    def _in_range(self, normal: Tensor) -> Tensor:
        """Samples of a logarithmic model are moved to their `quantile`, which is positive."""
        if not self._process.is_positive:
            return normal
        return self._process.quantile(self._rows, self.mean, normal - self.mean, self.noise)

    def _table(self, variance: bool) -> Tensor:
        """The process's mean, or its variance."""
        process = self._process
        if (process.factorises_per_point and not self._tracked) or process.is_quick(self._rows):
            flat = self._both[int(variance)]
        else:
            flat = process.in_pieces(process.variance if variance else process.mean, self._rows)
        return self._rows.unflatten(flat).expand(*self._batch, *self._rows.shape)

    @cached_property
    def _both(self) -> tuple[Tensor, ...]:
        process, rows = self._process, self._rows
        if process.is_quick(rows):
            return process.moments(rows)
        return process.in_pieces(process.stacked_moments, rows).unbind()


def transformed(posterior: Any, transform: PosteriorTransform | None, X: Tensor) -> Any:
    """After any `transform`, whose result would otherwise have GPyTorch's floor on variances."""
    found = posterior if transform is None else transform(posterior=posterior, X=X)
    if (
        type(found) is GPyTorchPosterior
        and type(normal := found.distribution) is MultivariateNormal
    ):
        return GPyTorchPosterior(Normal(normal.mean, normal.lazy_covariance_matrix))
    return found


def noise_table(variances: Tensor, rows: Rows) -> Tensor:
    """`variances`, shaped to broadcast to `(..., n, k)`."""
    n, k = rows.shape
    has_columns = n == 1 and variances.ndim > 1 + len(rows.batch_shape)
    if variances.shape[-1:] == (n,) and n != k and not has_columns:
        return variances[..., None]
    if variances.shape[-1:] not in ((), (1,), (k,)) or variances.shape[-2:-1] not in (
        (),
        (1,),
        (n,),
    ):
        raise ValueError(
            f"observation_noise has shape {tuple(variances.shape)}; expected (..., {n}, {k})."
        )
    return variances
