"""What a study wants to know, and where in the inputs a model falls short of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_ndtr, logsumexp, ndtri

from ..models.multi_output import outputs_of
from ..uq.failure import FailureProbability, estimated, has_failed
from ..uq.inputs import Distribution, normals
from ..uq.limits import Limits, limits_of
from ..uq.rare import mixture_for

POOL = 2**12  # samples of the inputs at each step
# Errors beside a limit are judged as so many times the model's, which makes it look for failure
# where it only half expects any.
CAUTION = 2.0
FIRST_RADIUS = 3.5  # standard deviations, of the first runs in search of failure


class Shortfall(NamedTuple):
    """A model's standing.

    Attributes:
        error: The relative one to expect, which is to fall below the target.
        estimate: That of the probability, or NaN.
        Z: Samples of the inputs, as standard normals, `(n, width)`.
        log_losses: How much of the error lies with each of them and each output, `(n, m)`.
        untried: The limits, if the model predicts failures that no run has yet shown.
        scatter: The relative error that these few samples add to the `estimate`.
    """

    error: float
    estimate: float
    Z: NDArray
    log_losses: NDArray
    untried: Limits | None = None
    scatter: float = 0.0


@dataclass(frozen=True)
class Accuracy:
    """An RMSE under `target` times the standard deviation, for every output."""

    target: float
    PROBES = 0

    def first_spread(self, width: int) -> float:
        """That of the first runs, in the inputs' own standard deviations."""
        return 1.0

    def shortfall(self, model: Any, inputs: Distribution, rng: np.random.Generator) -> Shortfall:
        X = inputs(Z := normals(POOL, inputs.width, rng))
        found = zip(*(each.posterior(X).moments for each in outputs_of(model)), strict=True)
        mean, variance = (torch.cat(parts, -1).numpy(force=True) for parts in found)
        squares = variance / np.maximum(mean.var(0), 1e-12 * mean.mean(0) ** 2 + 1e-300)
        return Shortfall(float(np.sqrt(squares.mean(0).max())), np.nan, Z, np.log(squares))


@dataclass(frozen=True)
class Failure:
    """A probability that is known to within `target` times itself."""

    target: float
    above: Any
    below: Any
    parallel: bool
    PROBES = 4

    def probe(self, number: int, estimate: float, width: int, seed: int) -> NDArray:
        """Normals at which each input is as extreme as failure is rare, in opposite pairs.

        A model that has met one way to fail is sure of it, and gives no hint of any other.
        """
        signs = np.random.default_rng(seed).choice([-1, 1], width)
        signs[1::2] *= (-1) ** (number // 2)
        return (-1) ** number * signs * max(-ndtri(estimate), 2.0)

    def first_spread(self, width: int) -> float:
        return max(1.0, FIRST_RADIUS / width**0.5)

    def shortfall(self, model: Any, inputs: Distribution, rng: np.random.Generator) -> Shortfall:
        """The loss is the chance that a sample is put on the wrong side of a limit."""
        limits = self.limits(model, CAUTION)
        Z, weights = mixture_for(limits.limited(), inputs, rng, [POOL]).sample(POOL, rng)
        means, spreads = limits.predicted(inputs(Z), skewed=True)
        scores = (limits.margins(means) / spreads).clip(-1e3, 1e3)
        # An output only decides where the others leave that to it.
        leaving = log_ndtr(scores if self.parallel else -scores) * limits.has_limit
        logs = log_ndtr(-np.abs(scores)) + leaving.sum(-1, keepdims=True) - leaving
        logs += np.log(weights / POOL)[:, None]
        estimate = (terms := limits.fails(means) * weights).mean()
        scatter = terms.std() / POOL**0.5 / (estimate or 1)
        error = np.exp(logsumexp(logs)) / estimate if estimate else np.inf
        untried = None if has_failed(limits.limited()) or error > 1 else limits
        return Shortfall(float(error), float(estimate), Z, logs, untried, float(scatter))

    def probability(self, model: Any, inputs: Distribution, seed: int) -> FailureProbability:
        return estimated(self.limits(model), inputs, 2**17, seed)

    def limits(self, model: Any, caution: float = 1.0) -> Limits:
        models = outputs_of(model)
        return Limits(
            models, *limits_of(self.above, self.below, len(models)), self.parallel, caution
        )
