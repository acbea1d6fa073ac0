"""The loss as an optimiser sees it, and a record of the best hyperparameters so far."""

import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.means import ConstantMean
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter
from tqdm import tqdm

from ..dataset import Dataset
from ..models.likelihood import Likelihood
from ..models.prior import Prior, misfit, negative_log_likelihood
from ..operators import MAX_ORDER
from ..solvers.solver import Evidence
from .coordinates import Coordinates

NOISE_HURDLE = 3.0  # nats that each noise level must gain
NOISE_HURDLE_PER_ROW = 0.02  # on top: many rows can show a gain too thin to improve predictions
WARP_HURDLE = 3.0  # nats that a warp must gain, beyond its prior
MIN_VARIANCE = 1e-24  # of the kernel, relative to the data's; reached if the mean fits exactly

State = dict[str, Tensor]


class Candidate(NamedTuple):
    """Hyperparameters, and their loss plus the hurdles for the noise and warp that they use."""

    score: float
    state: State
    converged: bool = False


def best_of(*candidates: Candidate) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.score)


def noise_hurdles(data: Dataset) -> Tensor:
    """The nats that noise must gain at each order, `(MAX_ORDER + 1,)`."""
    return NOISE_HURDLE + NOISE_HURDLE_PER_ROW * data.orders.bincount(minlength=MAX_ORDER + 1)


def has_equal_values(data: Dataset) -> bool:
    return len(data.values[data.orders == 0].unique()) == 1


def state_of(prior: Prior) -> State:
    return {name: value.clone() for name, value in prior.modules.state_dict().items()}


@dataclass
class Progress:
    """Counts evaluations, and holds what to fall back on if the fit is cut short."""

    bar: tqdm
    best: Candidate
    likelihood: Likelihood | None = None  # the one whose losses compete for `best`
    evaluations: int = 0

    def follow(self, likelihood: Likelihood, fallback: Candidate) -> None:
        self.likelihood, self.best = likelihood, fallback._replace(score=math.inf)


class Objective:
    """The score for the noise levels and the warp that are in use now.

    The constant mean, and the output scale of exact data, have closed-form optima. Each
    evaluation sets them, so that the optimiser need not follow the narrow ridges they make.
    """

    def __init__(
        self,
        prior: Prior,
        likelihood: Likelihood,
        progress: Progress,
        max_noise: Tensor,
        tied: Tensor | None,
    ) -> None:
        self.prior, self.likelihood, self.progress = prior, likelihood, progress
        data, mean, kernel = likelihood.data, prior.mean_module, prior.kernel
        self.constant = type(mean) is ConstantMean and _is_free(mean, "raw_constant")
        self.constant = self.constant and bool((data.orders == 0).any())
        self.scalable = type(kernel) is ScaleKernel and _is_free(kernel, "raw_outputscale")
        self.exact = not (prior.noise.active.any() or (data.variances > 0).any())
        fixed: list[Parameter] = [mean.raw_constant] if self.constant else []
        fixed += [kernel.raw_outputscale] if self.scalable and self.exact else []
        if self.scalable and has_equal_values(data) and data.max_order == 1:
            # The scale and the lengthscales could fall to zero together, for an unbounded gain.
            self.scalable, fixed = False, [*fixed, kernel.raw_outputscale]
        self.coordinates = Coordinates(prior, data.points, fixed, max_noise, tied)
        self.hurdle = float(noise_hurdles(data)[prior.noise.active].sum())
        self.hurdle += WARP_HURDLE * (prior.warp.automatic and prior.warp.enabled)
        self.best = Candidate(math.inf, state_of(prior))
        self._centre = prior.standardised(data.values[data.orders == 0].mean(), 1.0)
        self._variance = (prior.noise.size[0] / prior.scaling.y_std) ** 2

    def __call__(self, theta: NDArray, gradient: bool = True) -> tuple[float, NDArray]:
        """The score at `theta`, and its gradient. Infinite where the covariance breaks down."""
        self.coordinates.write(theta)
        self.progress.evaluations += 1
        self.progress.bar.update()
        slope = np.zeros_like(theta)
        try:
            with torch.set_grad_enabled(gradient):
                loss, shift, scale = self._loss(rescaled=self.scalable and self.exact)
        except torch.linalg.LinAlgError:
            return math.inf, slope
        if gradient:
            slope = self.coordinates.gradient(loss)
        score = loss.item() + self.hurdle
        if not (math.isfinite(score) and np.isfinite(slope).all()):
            return math.inf, np.zeros_like(theta)
        self.settle(shift, scale)
        if score < self.best.score:
            self.best = Candidate(score, state_of(self.prior))
            if self.likelihood is self.progress.likelihood:
                self.progress.best = best_of(self.progress.best, self.best)
        return score, slope

    @torch.no_grad()
    def guess_scale(self) -> None:
        """Move the output scale of noisy data toward its optimum, which has no closed form."""
        if self.scalable and not self.exact:
            with contextlib.suppress(torch.linalg.LinAlgError):  # the score will be infinite
                self.settle(*self._loss(rescaled=True)[1:])

    def _loss(self, rescaled: bool) -> tuple[Tensor, Tensor | float, Tensor | float | None]:
        """The loss with the best constant and, if `rescaled`, output scale; and those two."""
        prior, data = self.prior, self.likelihood.data
        self.settle(0.0, 1.0 if rescaled else None)
        vectors = prior.vectors(data)
        if self.constant:
            vectors = torch.cat([vectors, (data.orders == 0)[None]])
        logdet, gram, count = evidence = self.likelihood.evidence(prior, vectors)
        shift, scale = gram[0, 1] / gram[1, 1] if self.constant else 0.0, None
        if rescaled:
            scale = (misfit(gram) / count).clamp_min(MIN_VARIANCE)
            evidence = Evidence(logdet + count * scale.log(), gram / scale, count)
        loss = negative_log_likelihood(evidence) + self.likelihood.offset(prior, evidence)
        return loss + prior.penalty(), shift, scale

    @torch.no_grad()
    def settle(self, shift: Tensor | float, scale: Tensor | float | None) -> None:
        """Set the constant and the output scale, relative to the data's mean and variance."""
        if self.constant:
            self.prior.mean_module.raw_constant.copy_(self._centre + shift)
        if scale is not None:
            kernel = self.prior.kernel
            raw = kernel.raw_outputscale_constraint.inverse_transform(self._variance * scale)
            kernel.raw_outputscale.copy_(raw)


def _is_free(module: Module, name: str) -> bool:
    """Whether a parameter is trainable, with no prior and no limit but being positive."""
    limits = getattr(module, f"{name}_constraint", None)
    if limits is not None and not (
        name == "raw_outputscale" and limits.lower_bound == 0 and limits.upper_bound.isinf()
    ):
        return False
    return getattr(module, name).requires_grad and not module._priors
