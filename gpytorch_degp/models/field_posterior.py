"""The joint distribution of whole fields, as BoTorch samples it."""

from functools import cached_property

import torch
from botorch.posteriors import Posterior
from botorch.sampling import IIDNormalSampler, MCSampler, SobolQMCNormalSampler
from botorch.sampling.get_sampler import GetSampler
from torch import Tensor

from ..inference.field import FieldProcess, Weights
from ..operators.rows import Rows
from ..solvers.cholesky import cholesky


class FieldPosterior(Posterior):
    """k operators of m outputs at n points: `(..., n, m·k)`, output by output.

    A sample is a random sum of the observed fields, so it is a coherent field itself.
    """

    def __init__(
        self,
        process: FieldProcess,
        rows: Rows,
        noisy: bool = False,
        outputs: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`outputs` is the matrix and the centre, if they are not the process's own."""
        self._process, self._rows, self._noisy, self._is_whole = process, rows, noisy, not outputs
        self._matrix, self._centre = outputs or (process.fields.matrix, process.fields.centre)

    @property
    def device(self) -> torch.device:
        return self._matrix.device

    @property
    def dtype(self) -> torch.dtype:
        return self._matrix.dtype

    @cached_property
    def mean(self) -> Tensor:
        weights = vars(self).get("_weights")
        weights = weights.mean if weights else self._process.mean_weights(self._rows)
        return self._shaped(self._means(weights))

    @cached_property
    def variance(self) -> Tensor:
        scales = self._process.scales if self._is_whole else self._root.square().sum(0)
        return self._shaped(self._weights.variances(self._matrix, scales) + 0 * self._centre)

    def quantile(self, value: Tensor) -> Tensor:
        """As for `DerivativeGP`."""
        z = torch.special.ndtri(torch.as_tensor(value).to(self._matrix)).squeeze()
        return self.variance.sqrt() * z.view(*z.shape, *[1] * self.mean.ndim) + self.mean

    @property
    def base_sample_shape(self) -> torch.Size:
        """For each row, a number for each row of B's root; and one for each member."""
        count = len(self._process.root) + len(self._process.members)
        return torch.Size([*self._rows.batch_shape, self._rows.size, count])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -2

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        shape = torch.Size([1] if sample_shape is None else sample_shape)
        normals = self._matrix.new_empty(shape + self.base_sample_shape).normal_()
        return self.rsample_from_base_samples(shape, normals)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        for axis in range(len(sample_shape), base_samples.ndim - 2):
            if not base_samples.stride(axis):  # a sampler gives the whole batch the same numbers
                base_samples = base_samples.narrow(axis, 0, 1)
        mean, gaps, covariance = self._process.weights(self._rows, True, self._noisy)
        root, prior = self._process.root, covariance.diagonal(dim1=-2, dim2=-1)
        L = cholesky(covariance, torch.zeros_like(prior), prior)
        errors = base_samples[..., : len(root)] @ root @ self._matrix
        found = self._means(mean) + torch.einsum("...ij,...jm->...im", L, errors)
        for member, gap in enumerate(gaps.unbind(-3), len(root)):
            found.addcmul_(base_samples[..., :1, member, None], gap @ self._matrix)
        return self._shaped(found)

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        n, k = self._rows.shape
        return torch.Size([*sample_shape, *self._rows.batch_shape, n, k * len(self._centre)])

    @cached_property
    def _weights(self) -> Weights:
        return self._process.weights(self._rows, noisy=self._noisy)

    @property
    def _root(self) -> Tensor:
        return self._process.root @ self._matrix

    def _means(self, weights: Tensor) -> Tensor:
        is_value = self._rows.flatten(self._rows.value_part())
        return (weights @ self._matrix).addcmul_(is_value[..., None], self._centre)

    def _shaped(self, flat: Tensor) -> Tensor:
        """`(..., n·k, m)` → `(..., n, m·k)`."""
        return flat.unflatten(-2, self._rows.shape).mT.flatten(-2)


@GetSampler.register(FieldPosterior)
def _sampler(
    posterior: FieldPosterior, sample_shape: torch.Size, *, seed: int | None = None
) -> MCSampler:
    is_small = posterior.base_sample_shape[-2:].numel() <= torch.quasirandom.SobolEngine.MAXDIM
    return (SobolQMCNormalSampler if is_small else IIDNormalSampler)(sample_shape, seed)
