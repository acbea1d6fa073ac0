"""Posterior sample functions for BoTorch's `draw_matheron_paths`."""

from typing import Any, NoReturn

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from ..calculus import apply
from ..kernels.features import random_features
from ..rows import Rows
from ..solvers.cholesky import unwhiten, whiten
from .derivative_gp import DerivativeGP
from .multi_submodel import MultiSubmodel
from .predictors import Exact

FEATURES = 4096


class PosteriorPaths(SamplePath):
    """Matheron's rule: a prior sample g, plus the posterior mean given the data y − Lg − ε."""

    def __init__(self, exact: Exact, sample_shape: torch.Size) -> None:
        super().__init__()
        self.exact, self.sample_shape = exact, sample_shape
        data, noise, trend = exact.data, exact.solver.system.noise, exact.trend
        self.features = random_features(exact.kernel, data.points, FEATURES)
        self.amplitudes = noise.new_empty(sample_shape.numel(), FEATURES).normal_()
        sampled = [
            piece.flatten(apply(lambda X: self.features(X) @ self.amplitudes.mT, piece), -3)
            for block in data.blocks
            for piece in block.split(512)
        ]
        errors = torch.cat(sampled).mT
        errors = errors + noise.sqrt() * torch.randn_like(errors)
        shift = unwhiten(whiten(errors @ trend.solved_basis.mT, trend.factor), trend.factor)
        self.coefficients = -torch.cat(
            [exact.solver.solve(errors - shift @ trend.basis), shift], -1
        )

    def forward(self, X: Tensor) -> Tensor:
        """`(..., n, d)` → `(..., n)`. As in BoTorch, the batch broadcasts with the paths."""
        exact, rows = self.exact, Rows(X.double())
        with torch.set_grad_enabled(X.requires_grad and torch.is_grad_enabled()):
            cross = exact.kernel.cross(rows, exact.data.blocks)
            terms = torch.cat([self.features(rows.X), cross, exact.prior.basis(rows)], -1)
            weights = torch.cat([self.amplitudes, self.coefficients], -1).view(
                *self.sample_shape, -1
            )
            path = exact.mean(rows) + torch.einsum("...nf,...f->...n", terms, weights)
        return exact.prior.restored(path)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """BoTorch's hook for fully Bayesian models, which these are not."""


@DrawMatheronPaths.register(DerivativeGP)
@torch.no_grad()
def _draw(model: DerivativeGP, *, sample_shape: torch.Size, **_: Any) -> PosteriorPaths:
    if model.batch_shape:
        raise NotImplementedError("Pathwise samples do not support a batch of fantasy models.")
    if len(model.inference.data) < len(model.trusted_data):
        raise NotImplementedError(
            "Under an output warp, pathwise samples need a value beside each derivative. "
            "Fit the model again, or use posterior(X).rsample()."
        )
    exact = model.predictor().latent
    if not isinstance(exact, Exact):
        exact = model.inference.predictor(exact.prior)
    assert isinstance(exact, Exact)
    return PosteriorPaths(exact, torch.Size(sample_shape))


@DrawMatheronPaths.register(MultiSubmodel)
def _refuse(model: MultiSubmodel, **_: Any) -> NoReturn:
    model.fantasize()
