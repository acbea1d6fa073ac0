"""The run that removes the most error for its cost.

Results with the covariance S lower the variance at x by cᵀS⁻¹c, where c is their covariance with
f(x). Summed over samples x with weights, that is the trace of S⁻¹A, where A = Σ w ccᵀ.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import softmax

from ..models.base import DerivativeModel
from ..operators import Partial
from ..operators.algebra import gradient
from ..uq.inputs import Distribution
from .goals import Shortfall

TARGETS = 512  # samples, over which the error is summed
ROWS, CANDIDATES = 1000, (16, 256)  # of the candidates together; and their least and most number
WIDER = 1.3  # the best runs often lie further out than the samples that they serve
STEPS = 0.5, 0.2  # standard deviations, of the moves that improve on the best candidates
JITTER = 1e-12  # of the prior variance


@dataclass(frozen=True)
class Costs:
    """Of a value; and beside it, of a gradient and of the slope along one input."""

    value: float = 1.0
    gradient: float = 0.0
    direction: float = np.inf

    @staticmethod
    def of(given: Any) -> Costs:
        """What it leaves out is not for sale, except the value."""
        names = {"value", "gradient", "direction"}
        if not (isinstance(given, Mapping) and given and names.issuperset(given)):
            raise ValueError(f"costs is {given!r}; expected a dict with some of {sorted(names)}.")
        prices = {"value": 1, "gradient": np.inf, "direction": np.inf} | dict(given)
        if not (
            all(isinstance(x, Real) and float(x) >= 0 for x in prices.values())
            and 0 < prices["value"] < np.inf
        ):
            raise ValueError(
                f"costs is {given!r}; expected numbers, and a positive one for a value."
            )
        return Costs(**{name: float(price) for name, price in prices.items()})

    def of_results(self, wanted: NDArray) -> NDArray:
        """For masks of the value and the slopes, `(..., 1 + d)`."""
        slopes = wanted[..., 1:].sum(-1)
        price = np.minimum(self.direction * slopes.clip(1), self.gradient)
        return self.value * wanted[..., 0] + np.where(slopes > 0, price, 0)


@dataclass
class Request:
    """A run, and whether it is to give the value and each slope."""

    point: list[float]
    wanted: list[bool]


class Chooser:
    """For one model of each output, and its `shortfall`.

    Args:
        awaited: Runs whose results the models lack. They count as known.
        offered: Which of the value and the slopes a run can give, `(1 + d,)`.
    """

    @torch.no_grad()
    def __init__(
        self,
        models: list[DerivativeModel],
        inputs: Distribution,
        shortfall: Shortfall,
        awaited: list[Request],
        offered: NDArray,
        costs: Costs,
        rng: np.random.Generator,
    ) -> None:
        self.inputs, self.offered, self.costs, self.rng = inputs, offered, costs, rng
        self._rows, self._operators = models[0]._rows, [Partial(), *gradient(inputs.dim)]
        losses, self.untried = softmax(shortfall.log_losses), shortfall.untried
        chosen = rng.choice(len(losses), TARGETS, p=losses.sum(-1))
        self.Z, shares = shortfall.Z[chosen], losses[chosen] / losses[chosen].sum(-1, keepdims=True)
        self.targets, self.processes = (
            self._rows(inputs(self.Z), None),
            [m.process() for m in models],
        )
        variances = [each.variance(self.targets) for each in self.processes]
        self.weights = torch.tensor(shares.T).to(variances[0]) / torch.stack(variances)
        if awaited:
            rows = self._rows([each.point for each in awaited], self._operators)
            unknown = ~torch.tensor([each.wanted for each in awaited]).flatten().to(rows.X.device)
            means = (each.mean(rows).masked_fill(unknown, torch.nan) for each in self.processes)
            pairs = zip(self.processes, means, strict=True)
            self.processes = [each.condition(rows, mean, mean * torch.nan) for each, mean in pairs]

    def best(self, X: NDArray, known: NDArray, failed: NDArray, latin: bool) -> Request:
        """A new run, or more slopes at an earlier one.

        Args:
            X: The distinct points so far, `(n, d)`.
            known: What was asked for at each of them, `(n, 1 + d)`.
            failed: Whether each gave nothing, `(n,)`.
            latin: Whether to prefer points of which each coordinate is new.
        """
        count, width = int(np.clip(ROWS // known.shape[1], *CANDIDATES)), np.ptp(X, axis=0)
        units, Z, found = np.where(width > 0, width, 1), self.Z[:count].copy(), []
        Z[::2] *= WIDER
        for step in (*STEPS, 0):
            rates, wanted = self._rates(
                points := self.inputs(Z), np.tile(~self.offered, (len(Z), 1))
            )
            if latin:
                rates = rates * _novelty(points / units, X / units)
            if failed.any():  # the nearer a failure than any success, the likelier another
                bad, good = (cdist(points / units, X[m] / units).min(-1) for m in (failed, ~failed))
                rates = rates * bad**6 / (bad**6 + good**6 + 1e-300)
            if self.untried and (fails := self.untried.fails(self.untried.means(points))).any():
                rates = rates * fails
            found.append((rates, points, wanted))
            leaders = Z[np.argsort(-rates)[np.arange(count // 2) % 4]]
            Z = leaders + step * self.rng.normal(size=leaders.shape)
        if (
            len(old := np.flatnonzero(~failed & ~(known | ~self.offered).all(-1)))
            and self.costs != Costs()
        ):
            old = self.rng.permutation(old)[:count]
            rates, wanted = self._rates(X[old], known[old] | ~self.offered)
            found.append((rates, X[old], wanted))
        rates, points, wanted = map(np.concatenate, zip(*found, strict=True))
        return Request(points[best := rates.argmax()].tolist(), wanted[best].tolist())

    def _rates(self, X: NDArray, closed: NDArray) -> tuple[NDArray, NDArray]:
        """At each point, the best gain for its cost, and what to buy of the rows not `closed`.

        The rows are taken one at a time: the value, and then always the most useful slope.
        """
        S, A = self._matrices(X)
        each, wanted, gain = np.arange(len(X)), np.zeros_like(closed), np.zeros(len(X))
        rates, best = np.full(len(X), -1.0), wanted.copy()
        least = JITTER * S.diagonal(0, -2, -1) + 1e-300
        for _ in range(int((~closed).sum(-1).max())):
            pivots = np.maximum(S.diagonal(0, -2, -1), least)
            gains = np.where(closed | wanted, -1, (A.diagonal(0, -2, -1) / pivots).sum(0).clip(0))
            row = np.where(gains[:, 0] >= 0, 0, gains.argmax(-1))
            wanted[each, row] |= ~closed[each, row]
            gain = gain + gains[each, row].clip(0)
            rate = gain / self.costs.of_results(wanted).clip(1e-9 * self.costs.value)
            best[rate >= rates], rates = wanted[rate >= rates], np.maximum(rate, rates)
            v = (S[:, each, row] / pivots[:, each, row, None])[..., None]
            S, A = S - v * S[:, each, row, None], A - v * A[:, each, row, None]
            A = A - A.mT[:, each, row][..., None] * v.mT
        return rates, best

    @torch.no_grad()
    def _matrices(self, X: NDArray) -> NDArray:
        """S and A for each output and point, `(2, m, n, 1 + d, 1 + d)`."""
        rows, found = self._rows(X[:, None], self._operators), []
        for process, weights in zip(self.processes, self.weights, strict=True):
            own, cross = process.covariances(rows, self.targets)
            noise = process.noise(rows, stated_too=False) + JITTER * process.kernel.diagonal(rows)
            found.append(torch.stack([own + noise.diag_embed(), cross * weights @ cross.mT]))
        return torch.stack(found, 1).numpy(force=True)


def _novelty(points: NDArray, X: NDArray) -> NDArray:
    """1 if no coordinate is within half a Latin hypercube's step of one of `X`, and else less.

    Runs that share a coordinate hide detail in that input, which the model then never learns of.
    """
    gaps = 2 * len(X) * np.abs(points[:, None] - X).min(1)
    return np.exp(2 * np.log(gaps.clip(1e-3, 1)).mean(-1))
