"""Chooses among starting points, noise levels and warps on one likelihood."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.lengthscales import lengthscales_in
from ..models.base import Likelihood
from ..models.prior import Prior
from ..rows import Rows
from .objective import NOISE_HURDLE, Candidate, Objective, Progress, State, best_of, state_of
from .optimisers import GLOBAL, descend, evolve

LENGTHSCALES = [0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0]  # times √d, as shares of the data's range
NOISE_LEVELS = [1e-1, 1e-2, 1e-3, 1e-4]
USUAL_NOISE, ANY_NOISE = 0.2, 3.0  # limits, as shares of each order's size
HEAVY_NOISE_HURDLE = 40.0  # nats over the exact fit, for noise past the usual limit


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

    def choose(self, initial: State) -> Candidate:
        """The best of exact and noisy, and of plain and warped."""
        warp, quiet = self.prior.warp, self.with_noise(initial, None)
        if warp.automatic:
            plain = self._choose_noise([self.with_warp(quiet, False)], initial, self.starts)
            if not self.likelihood.data.max_order <= 2:
                return plain
            warps = self._warp_starts(plain.state, initial)
            return best_of(plain, self._choose_noise(warps, None, 1))
        states = self._warp_starts(quiet, initial) if warp.enabled else [quiet]
        return self._choose_noise(states, initial, self.starts)

    def objective(self, state: State, max_noise: float = ANY_NOISE) -> Objective:
        self.prior.modules.load_state_dict(state)
        limits = torch.where(self.forced, ANY_NOISE, max_noise)
        return Objective(self.prior, self.likelihood, self.progress, limits)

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
        tolerance = 1e-2 + 2e-4 * len(self.likelihood.data)
        return descend(
            self.objective(state, max_noise), method, tolerance, self.patience, curvature
        )

    def screen(self, states: Iterable[State]) -> list[Candidate]:
        """`states` scored as they are, best first."""
        return sorted((self.score(state, True) for state in states), key=lambda c: c.score)

    def on(self, likelihood: Likelihood) -> "Search":
        return replace(self, likelihood=likelihood)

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
        points = self.prior.scaling(Rows(self.likelihood.data.points)).X
        self.prior.modules.load_state_dict(state)
        parts = lengthscales_in(self.prior.kernel, points)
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

    def pruned(self, candidate: Candidate) -> Candidate:
        """`candidate` without the noise levels that do not earn their hurdle."""
        for order in self.optional.nonzero()[:, 0].tolist():
            self.prior.modules.load_state_dict(candidate.state)
            if self.prior.noise.active[order]:
                self.prior.noise.active[order] = False
                trial = self.score(state_of(self.prior))
                if trial.score < candidate.score + NOISE_HURDLE:
                    candidate = best_of(
                        candidate, self.descend(trial.state, self._limit(candidate))
                    )
        return candidate

    def _limit(self, candidate: Candidate) -> float:
        self.prior.modules.load_state_dict(candidate.state)
        heavy = (self.prior.noise.levels[self.optional] > 1.001 * USUAL_NOISE).any()
        return ANY_NOISE if heavy else USUAL_NOISE

    def _warp_starts(self, state: State, initial: State) -> list[State]:
        self.prior.modules.load_state_dict(initial)
        earlier = [initial] if self.prior.warp.enabled else []
        points = self.prior.scaling(Rows(self.likelihood.data.points)).X
        return earlier + [
            self.with_warp(state, True, v) for v in self.prior.warp.map.starts(points)
        ]

    def _choose_noise(self, states: list[State], initial: State | None, starts: int) -> Candidate:
        """Stay exact unless noise gains its hurdles, and keep it modest unless it gains far more."""
        quiet = [self.with_noise(state, None) for state in states]
        pool = [other for state in quiet for other in (state, *self.with_lengthscales(state))]
        ranked = self.screen(pool)[: (starts + 1) // 2]
        if starts > 1:
            ranked += self.screen(self.with_lengthscales(ranked[0].state, 1.0))[: starts // 2]
        if self.method == GLOBAL:
            ranked.append(evolve(self.objective(ranked[0].state), self.rng))
        exact = best_of(*(self.descend(start.state) for start in ranked))
        if not self.optional.any():
            return exact

        near = self.screen(self.with_noise(exact.state, level) for level in NOISE_LEVELS)[0]
        loud = self.with_noise(exact.state, NOISE_LEVELS[0])
        far = self.screen(
            [*self.with_lengthscales(loud), *(s for s in states if self._is_noisy(s))] or [loud]
        )[0]
        hurdle = NOISE_HURDLE * int(self.optional.sum())
        tried = [far] + [near] * (near.score < exact.score + hurdle - 0.5)
        noisy = best_of(*(self.descend(start.state, USUAL_NOISE) for start in tried))
        self.prior.modules.load_state_dict(noisy.state)
        if (self.prior.noise.levels[self.optional] > 0.99 * USUAL_NOISE).any():
            heavy = self.descend(noisy.state)
            noisy = heavy if heavy.score < exact.score - HEAVY_NOISE_HURDLE else noisy
        return best_of(exact, self.pruned(noisy) if noisy.score < exact.score + hurdle else noisy)

    def _is_noisy(self, state: State) -> bool:
        self.prior.modules.load_state_dict(state)
        return bool((self.prior.noise.active & self.optional).any())
