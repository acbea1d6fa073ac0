"""Posterior sample functions for BoTorch's `draw_matheron_paths`."""

from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..inference.kriging import FEATURES
from ..operators import Operators
from .base import DerivativeModel


class PosteriorPaths(SamplePath):
    """Functions drawn from a model's posterior, in the user's units."""

    def __init__(self, model: DerivativeModel, sample_shape: torch.Size) -> None:
        super().__init__()
        self._process = model.process(updates=False)  # each update would slow every call
        self._paths, self._rows = self._process.sample_paths(sample_shape), model._queried

    def forward(self, X: ArrayLike, operators: Operators = None) -> Tensor:
        """Each function at `X`, `(..., n, d)`. As in BoTorch, that batch broadcasts with the paths.

        Returns:
            `(*sample_shape, n)`, or `(*sample_shape, n, k)` with k `operators`.
        """
        rows = self._rows(X, operators)
        pieces = rows.split(self._process.piece_rows(rows, FEATURES))
        with torch.set_grad_enabled(rows.requires_grad and torch.is_grad_enabled()):
            table = rows.unflatten(torch.cat([self._paths(piece) for piece in pieces], -1))
        return table[..., 0] if operators is None else table

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """BoTorch's hook for fully Bayesian models, which these are not."""


@DrawMatheronPaths.register(DerivativeModel)
@torch.no_grad()
def _draw(model: DerivativeModel, *, sample_shape: torch.Size, **_: Any) -> PosteriorPaths:
    if model.batch_shape:
        raise NotImplementedError("Pathwise samples do not support a batch of fantasy models.")
    return PosteriorPaths(model, torch.Size(sample_shape))
