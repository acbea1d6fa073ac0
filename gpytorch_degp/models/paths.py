"""Posterior sample functions for BoTorch's `draw_matheron_paths`."""

from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from ..calculus import Function, applied_flat
from ..kernels.features import random_features
from ..rows import Rows
from ..solvers.cholesky import unwhiten, whiten
from .base import DerivativeModel
from .ensemble import Ensemble
from .nearby import Nearby
from .predictors import Conditioned, Exact, Predictor
from .unwarped import Unwarped

FEATURES = 4096


class _LatentPaths:
    """Matheron's rule: the mean, plus the error that the model would make on a prior sample."""

    def __init__(self, predictor: Predictor, sample_shape: torch.Size) -> None:
        self.predictor, noise = predictor, predictor.solver.system.noise
        self.features = random_features(predictor.kernel, predictor.data.points, FEATURES)
        amplitudes = noise.new_empty(sample_shape.numel(), FEATURES).normal_()
        sampled = [
            applied_flat(lambda X: self.features(X) @ amplitudes.mT, piece)
            for block in predictor.data.blocks
            for piece in block.split(512)
        ]
        data = torch.cat(sampled).mT
        data = data + noise.sqrt() * torch.randn_like(data)
        if isinstance(predictor, Exact):  # solved once here, and not for each point
            trend = predictor.trend
            shift = unwhiten(whiten(data @ trend.solved_basis.mT, trend.factor), trend.factor)
            data = torch.cat([predictor.solver.solve(data - shift @ trend.basis), shift], -1)
        self.weights = torch.cat([amplitudes, -data], -1).view(*sample_shape, -1)

    def __call__(self, X: Tensor) -> Tensor:
        predictor, rows = self.predictor, Rows(X)
        if isinstance(predictor, Ensemble):
            terms = [predictor.data_weights(rows.unbatched())[0].unflatten(0, X.shape[:-1])]
        else:
            terms = [
                predictor.kernel.cross(rows, predictor.data.blocks),
                predictor.prior.basis(rows),
            ]
        table = torch.cat([self.features(X), *terms], -1)
        return predictor.mean(rows) + torch.einsum("...nf,...f->...n", table, self.weights)


def _drawn(predictor: Predictor, sample_shape: torch.Size) -> Function:
    """Sample functions in the predictor's units, `(..., n, d)` → `(..., n)`."""
    if isinstance(predictor, Unwarped):
        latent = _drawn(predictor.latent, sample_shape)
        return lambda X: predictor.prior.restored(latent(X))
    if not isinstance(predictor, Conditioned):
        return _LatentPaths(predictor, sample_shape)
    base, rows = _drawn(predictor.base, sample_shape), predictor.rows
    sampled = applied_flat(lambda X: base(X).reshape(-1, len(X)).mT, rows).mT
    errors = sampled - predictor.base.mean(rows)
    errors = (errors + predictor.variances.sqrt() * torch.randn_like(errors)) * predictor.seen
    weights = (predictor.surprise - whiten(errors, predictor.factor)).view(*sample_shape, -1)

    def updated(X: Tensor) -> Tensor:
        gain = predictor.explained(Rows(X))[-1][0]
        return base(X) + torch.einsum("...nr,...r->...n", gain, weights)

    return updated


class PosteriorPaths(SamplePath):
    """Functions drawn from a model's posterior, in the user's units."""

    def __init__(self, predictor: Predictor, sample_shape: torch.Size) -> None:
        super().__init__()
        self.paths = _drawn(predictor, sample_shape)
        self.offset, self.unit = predictor.offset, predictor.unit

    def forward(self, X: Tensor) -> Tensor:
        """`(..., n, d)` → `(..., n)`. As in BoTorch, the batch broadcasts with the paths."""
        with torch.set_grad_enabled(X.requires_grad and torch.is_grad_enabled()):
            return self.offset + self.unit * self.paths(X.double())

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """BoTorch's hook for fully Bayesian models, which these are not."""


@DrawMatheronPaths.register(DerivativeModel)
@torch.no_grad()
def _draw(model: DerivativeModel, *, sample_shape: torch.Size, **_: Any) -> PosteriorPaths:
    if model.batch_shape:
        raise NotImplementedError("Pathwise samples do not support a batch of fantasy models.")
    if isinstance((predictor := model.predictor()).root, Nearby):
        raise NotImplementedError(
            'solver="vecchia" gives no pathwise samples. Use posterior(X).rsample().'
        )
    if predictor.latent is not predictor.root and not model.bounds:
        predictor = model.new_predictor(predictor.prior)  # each update would differentiate the last
    return PosteriorPaths(predictor, torch.Size(sample_shape))
