"""Posterior sample functions for BoTorch's `draw_matheron_paths`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from ..arrays import ArrayLike
from ..calculus import applied_flat
from ..kernels.features import random_features
from ..operators import Operator
from ..rows import Rows, piece_size
from ..solvers.cholesky import unwhiten, whiten
from .base import DerivativeModel
from .ensemble import Ensemble
from .nearby import Nearby
from .predictors import Conditioned, Exact, Predictor
from .unwarped import Unwarped, composition

FEATURES = 4096

Paths = Callable[[Rows], Tensor]
"""Sample functions in a predictor's units. They give `(..., rows.size)`."""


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

    def __call__(self, rows: Rows) -> Tensor:
        predictor, plain = self.predictor, rows.terms
        if isinstance(predictor, Ensemble):
            linear = predictor.data_weights(plain.unbatched())[0]
            terms = [rows.collect(linear.unflatten(0, (*plain.batch_shape, plain.size)))]
        else:
            terms = [
                predictor.kernel.cross(rows, predictor.data.blocks),
                predictor.prior.basis(rows),
            ]
        table = torch.cat([applied_flat(self.features, rows), *terms], -1)
        return predictor.mean(rows) + _by_path(table, self.weights)


class _NearbyPaths:
    """The same, with the prior sample only evaluated at each point's neighbours."""

    def __init__(self, predictor: Nearby, sample_shape: torch.Size) -> None:
        self.predictor, like = predictor, predictor.residual
        self.features = random_features(predictor.kernel, predictor.data.points, FEATURES)
        self.weights = like.new_empty(*sample_shape, FEATURES + predictor.trend.size).normal_()
        self.noise = like.new_empty(sample_shape.numel(), len(like)).normal_()
        self.paths = torch.arange(len(self.noise), device=like.device).view(*sample_shape, 1, 1)

    def __call__(self, rows: Rows) -> Tensor:
        predictor, plain = self.predictor, rows.terms
        estimate = predictor.estimate(plain)
        errors = applied_flat(self.features, plain)
        errors = errors - estimate.applied(applied_flat(self.features, estimate.rows))
        table = torch.cat([rows.collect(errors), *(w for _, w in predictor.explained(rows))], -1)
        noise = estimate.noise @ self.noise[self.paths, estimate.numbers, None]
        return predictor.mean(rows) + _by_path(table, self.weights) - rows.totals(noise.flatten(-3))


def _by_path(table: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("...nf,...f->...n", table, weights)


def _drawn(predictor: Predictor, sample_shape: torch.Size) -> Paths:
    if isinstance(predictor, Unwarped):
        latent, restored = _drawn(predictor.latent, sample_shape), predictor.prior.restored
        return lambda rows: rows.totals(
            rows.terms.flatten(composition(restored, latent, rows.terms, 0)(rows.terms))
        )
    if isinstance(predictor, Nearby):
        return _NearbyPaths(predictor, sample_shape)
    if not isinstance(predictor, Conditioned):
        return _LatentPaths(predictor, sample_shape)
    base, given = _drawn(predictor.base, sample_shape), predictor.rows
    errors = base(given).reshape(-1, given.size) - predictor.base.mean(given)
    errors = (errors + predictor.variances.sqrt() * torch.randn_like(errors)) * predictor.seen
    weights = (predictor.surprise - whiten(errors, predictor.factor)).view(*sample_shape, -1)
    return lambda rows: base(rows) + _by_path(predictor.explained(rows)[-1][0], weights)


class PosteriorPaths(SamplePath):
    """Functions drawn from a model's posterior, in the user's units."""

    def __init__(self, model: DerivativeModel, sample_shape: torch.Size) -> None:
        super().__init__()
        predictor = model.predictor()
        if predictor.latent is not predictor.root and not model.bounds:
            predictor = model.new_predictor(predictor.prior)  # each update would slow every call
        self._paths, self._rows = _drawn(predictor, sample_shape), model._rows
        self._offset, self._unit = predictor.offset, predictor.unit
        root = predictor.root
        self._columns = (
            FEATURES * root.count if isinstance(root, Nearby) else FEATURES + len(root.data)
        )

    def forward(
        self, X: ArrayLike, operators: Operator | Iterable[Operator] | None = None
    ) -> Tensor:
        """Each function at `X`, `(..., n, d)`. As in BoTorch, that batch broadcasts with the paths.

        Returns:
            `(*sample_shape, n)`, or `(*sample_shape, n, k)` with k `operators`.
        """
        rows = self._rows(X, operators)
        size = piece_size(self._columns * rows.batch_shape.numel(), rows.X.device)
        with torch.set_grad_enabled(rows.requires_grad and torch.is_grad_enabled()):
            flat = torch.cat([self._paths(piece) for piece in rows.split(size)], -1)
            table = self._unit * rows.unflatten(flat) + self._offset * rows.value_part()
        return table[..., 0] if operators is None else table

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """BoTorch's hook for fully Bayesian models, which these are not."""


@DrawMatheronPaths.register(DerivativeModel)
@torch.no_grad()
def _draw(model: DerivativeModel, *, sample_shape: torch.Size, **_: Any) -> PosteriorPaths:
    if model.batch_shape:
        raise NotImplementedError("Pathwise samples do not support a batch of fantasy models.")
    return PosteriorPaths(model, torch.Size(sample_shape))
