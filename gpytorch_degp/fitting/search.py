"""The moves of a search on one likelihood: vary a state, score it, descend from it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.lengthscales import lengthscales_in
from ..models.likelihood import Likelihood
from ..models.prior import Prior
from ..rows import Rows
from .objective import Candidate, Objective, Progress, State, best_of, noise_hurdles, state_of
from .optimisers import GLOBAL, descend

LENGTHSCALES = [0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0]  # times √d, as shares of the data's range
NOISE_LEVELS = [1e-1, 1e-2, 1e-3, 1e-4]
USUAL_NOISE, ANY_NOISE = 0.2, 3.0  # limits, as shares of each order's size
FAINT_NOISE, FAINT_HURDLE = 2e-3, 0.2  # a share of that size, and nats per row


@dataclass
class Search:
    """Every method takes and gives hyperparameters as states, and uses `prior` as scratch space."""

    prior: Prior
    likelihood: Likelihood
    progress: Progress
    method: str
    starts: int
    rng: np.random.Generator
    patience: int = 10
    tolerance: float = 2e-4  # nats per row
    tied: Tensor | None = None  # see `tied_lengthscales`

    def objective(self, state: State, max_noise: float = ANY_NOISE) -> Objective:
        self.prior.modules.load_state_dict(state)
        limits = torch.where(self.forced, ANY_NOISE, max_noise)
        return Objective(self.prior, self.likelihood, self.progress, limits, self.tied)

    def score(self, state: State, rescale: bool = False) -> Candidate:
        objective = self.objective(state)
        if rescale:
            objective.guess_scale()
        objective(objective.coordinates.read(), gradient=False)
        return objective.best

    def descend(
        self, state: State, max_noise: float = ANY_NOISE, curvature: NDArray | None = None
    ) -> Candidate:
        method = "L-BFGS-B" if self.method == GLOBAL else self.method
        tolerance = 1e-2 + self.tolerance * len(self.likelihood.data)
        objective = self.objective(state, max_noise)
        return self.judged(descend(objective, method, tolerance, self.patience, curvature))

    def judged(self, candidate: Candidate) -> Candidate:
        """With one more hurdle for faint noise: on exact data, it is just slack for the kernel."""
        faint = 0 < self.noise(candidate.state) < FAINT_NOISE
        hurdle = faint * FAINT_HURDLE * len(self.likelihood.data)
        return candidate._replace(score=candidate.score + hurdle)

    def screen(self, states: Iterable[State]) -> list[Candidate]:
        """`states` scored as they are, best first."""
        return sorted((self.score(state, True) for state in states), key=lambda c: c.score)

    @cached_property
    def inputs(self) -> Tensor:
        """The points, as the warp and the kernel see them."""
        return self.prior.scaling(Rows(self.likelihood.data.points)).X

    @cached_property
    def forced(self) -> Tensor:
        """The orders whose data contradicts itself."""
        return self.prior.noise.contradicted(self.likelihood.data, self.prior.scaling.span)

    @cached_property
    def optional(self) -> Tensor:
        """The other orders that may have learned noise."""
        data = self.likelihood.data
        unstated = data.orders[data.variances.isnan()].bincount(minlength=len(self.forced)) > 0
        return (
            unstated
            & ~self.forced
            & self.prior.noise.learned
            & self.prior.noise.log_level.requires_grad
        )

    def with_noise(self, state: State, level: float | None) -> State:
        """`state` with `level` at every order that may have noise, or with as little as can be."""
        noise = self.prior.noise
        self.prior.modules.load_state_dict(state)
        noise.active.copy_(self.forced if level is None else self.forced | self.optional)
        if level is not None:
            noise.log_level.data[self.optional] = math.log(level)
        return state_of(self.prior)

    def with_warp(self, state: State, enabled: bool, values: State | None = None) -> State:
        self.prior.modules.load_state_dict(state)
        self.prior.warp.enabled = enabled
        self.prior.warp.map.load_state_dict(values or {}, strict=False)
        return state_of(self.prior)

    def with_lengthscales(self, state: State, spread: float = 0.0) -> Iterator[State]:
        """`state` with each of a range of lengthscales, varied between inputs by `spread`."""
        self.prior.modules.load_state_dict(state)
        parts = lengthscales_in(self.prior.kernel, self.inputs)
        parts = [part for part in parts if part.kernel.raw_lengthscale.requires_grad]
        for share in LENGTHSCALES if parts else []:
            self.prior.modules.load_state_dict(state)
            for kernel, span, _ in parts:
                factor = span.new_tensor(self.rng.lognormal(0, spread, span.shape))
                limits = kernel.raw_lengthscale_constraint
                value = share * math.sqrt(span.numel()) * span * factor
                value = value.clamp(1.01 * limits.lower_bound, 0.99 * limits.upper_bound)
                kernel.raw_lengthscale.data.copy_(limits.inverse_transform(value))
            yield state_of(self.prior)

    def with_best_noise(self, exact: Candidate) -> Candidate | None:
        """`exact` with the one noise level that lowers its loss most, if any does."""
        best = best_of(*(self.score(self.with_noise(exact.state, s)) for s in NOISE_LEVELS))
        hurdle = noise_hurdles(self.likelihood.data)[self.optional].sum()
        return best if best.score - hurdle < exact.score - hurdle / 10 else None

    def noise(self, state: State) -> float:
        """The highest of the optional noise levels."""
        self.prior.modules.load_state_dict(state)
        return (self.prior.noise.levels * self.optional).max().item()

    def noise_limit(self, *candidates: Candidate) -> float:
        """The limit under which these were found."""
        heavy = any(self.noise(candidate.state) > 1.01 * USUAL_NOISE for candidate in candidates)
        return ANY_NOISE if heavy else USUAL_NOISE

    def warp_starts(self, state: State) -> list[State]:
        return [self.with_warp(state, True, s) for s in self.prior.warp.map.starts(self.inputs)]
