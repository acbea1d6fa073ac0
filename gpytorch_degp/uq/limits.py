"""What counts as a failure, and how near a model is to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr

from ..arguments.labels import Names
from ..arguments.outputs import output_number
from ..models.base import DerivativeModel
from .study import means_of

SURE = 3.7  # standard deviations; a point that is further from a limit is taken to be on its side


def limits_of(above: Any, below: Any, m: int, outputs: Names = None) -> tuple[NDArray, NDArray]:
    """Each output's lower and upper limit, `(m,)`; infinite where it has none."""

    def side(given: Any, name: str, default: float) -> NDArray:
        if isinstance(given, Mapping):
            numbered = {output_number(key, outputs, m, name): x for key, x in given.items()}
            given = [numbered.get(i) for i in range(m)]
        listed = list(given) if np.iterable(given) else [given] * m
        if len(listed) != m:
            raise ValueError(f"{name} has {len(listed)} limits; expected one, or {m}.")
        return np.array([default if x is None else float(x) for x in listed])

    lower, upper = side(below, "below", -np.inf), side(above, "above", np.inf)
    if (above is None and below is None) or not (lower < upper).all():
        raise ValueError(
            f"above is {above} and below is {below}; expected one of them, or both with below "
            "less than above. A failure is a result above the one, or below the other."
        )
    return lower, upper


def check_system(system: Any) -> None:
    if system not in (None, "series", "parallel"):
        raise ValueError(f'system is {system!r}; expected "series", "parallel" or None.')


@dataclass(frozen=True, eq=False)
class Limits:
    """m outputs, each of which fails outside its limits. A margin is positive where it fails.

    Attributes:
        parallel: Whether all of them must fail, and not just any.
        caution: A factor on the standard deviations.
        doubt: Another standard deviation for each output, of an error that is the same everywhere.
    """

    models: Sequence[DerivativeModel]
    lower: NDArray
    upper: NDArray
    parallel: bool = False
    caution: float = 1.0
    doubt: NDArray | float = 0.0

    @property
    def has_limit(self) -> NDArray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def limited(self) -> Limits:
        """Without the outputs that have no limit."""
        kept = np.flatnonzero(self.has_limit)
        if not len(kept):
            return self
        parts = [self.models[i] for i in kept.tolist()], self.lower[kept], self.upper[kept]
        return Limits(*parts, self.parallel, self.caution)

    def ways(self) -> list[Limits]:
        """The separate ways to fail, of which any one will do."""
        if self.parallel and len(self.models) > 1:
            return [self]
        doubts = np.broadcast_to(self.doubt, self.lower.shape)
        sides = [
            replace(
                self, models=[model], lower=np.array([lower]), upper=np.array([upper]), doubt=own[2]
            )
            for model, *own in zip(self.models, self.lower, self.upper, doubts, strict=True)
            for lower, upper in ((own[0], np.inf), (-np.inf, own[1]))
        ]
        return [each for each in sides if np.isfinite(np.r_[each.lower, each.upper]).any()]

    def margins(self, values: NDArray) -> NDArray:
        """Of the outputs' `values`, `(..., m)`, each in that output's own spread."""
        return np.maximum(values - self.upper, self.lower - values) / self._spreads

    def joined(self, margins: NDArray) -> NDArray:
        """The system's margin, `(..., m)` → `(...)`."""
        if self.parallel:
            return margins.min(-1, initial=np.inf, where=self.has_limit)
        return margins.max(-1)

    def fails(self, values: NDArray) -> NDArray:
        return self.joined(self.margins(values)) > 0

    def means(self, X: NDArray) -> NDArray:
        """`(n, d)` → `(n, m)`."""
        return np.stack([means_of(model, X) for model in self.models], -1)

    @torch.no_grad()
    def predicted(self, X: NDArray, skewed: bool = False) -> tuple[NDArray, NDArray]:
        """The means, and the standard deviations of their `margins`; `(n, m)` both.

        Args:
            skewed: Whether to measure those towards the limit, by a far quantile.
        """
        posteriors = [model.posterior(X) for model in self.models]
        tails = torch.tensor(ndtr([-SURE, SURE]))
        found = (p.marginals(tails) if skewed else p.moments for p in posteriors)
        parts = (torch.cat(same, -1).numpy(force=True) for same in zip(*found, strict=True))
        means, variances, *quantiles = parts
        reach = np.sqrt(variances)
        if skewed:
            low, high = np.abs(quantiles[0] - means) / SURE
            rises = (means - self.upper > self.lower - means) == (self.margins(means) < 0)
            reach = np.where(rises, high, low)
        return means, self.caution * np.hypot(reach, self.doubt).clip(1e-300) / self._spreads

    def scores(self, means: NDArray, spreads: NDArray) -> NDArray:
        """The system's margin in standard deviations. Φ of it is the chance of failure."""
        return self.joined(self.margins(means) / spreads)

    @cached_property
    def _spreads(self) -> NDArray:
        values = [model.train_targets.numpy(force=True) for model in self.models]
        return np.array([(np.ptp(own) if len(own) else 0) or 1.0 for own in values])
