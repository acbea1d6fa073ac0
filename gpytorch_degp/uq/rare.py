"""Samples of the inputs that reach rare failures, in the space of standard normals.

Subset simulation (Au and Beck 2001) finds the places where the model might fail, and so do samples
that are spread far too widely. A mixture of normals at those places is then sampled, with weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import minimize
from scipy.special import log_ndtr, logsumexp, ndtr, softmax

from .inputs import Distribution, normals
from .limits import Limits

CHAINS, LINKS, LEVELS = 128, 8, 14  # each level is 1/LINKS as likely as the last
RAREST = float(LINKS) ** -LEVELS
WIDER = 1.5, 2.0, 3.0, 4.0  # standard deviations of the wide samples
RELAXING = 24  # steps, in which a chain forgets how far out it started
CENTRES = 24
LEAST_DIRECTIONS = 4  # in which the centres may differ from the origin
WIDE = 0.25  # the share of the wide normal
DEFENCE = 0.2  # the weight that is spread evenly over all the places, whatever they seem to hold

Margin = Callable[[NDArray], NDArray]


@dataclass(frozen=True, eq=False)
class Mixture:
    """Of normals with unit covariance at `centres`, `(k, width)`, and one wide one at the origin.

    That covers failures that lie all around, as no few centres can.

    Attributes:
        shares: Those of the centres, within their part.
        directions, spreads: The wide one's axes, `(width, r)`, and its standard deviations, `(r,)`.
    """

    centres: NDArray
    shares: NDArray
    directions: NDArray
    spreads: NDArray

    def sample(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Points, and their weights: the standard normal's density over its own."""
        Z, shares = (
            normals(count, 1 + self.centres.shape[1], rng),
            np.append((1 - WIDE) * self.shares, WIDE),
        )
        parts, Z = np.searchsorted(shares.cumsum()[:-1], ndtr(Z[:, 0])), Z[:, 1:]
        stretches = Z @ self.directions * (self.spreads - 1) @ self.directions.T
        Z = Z + np.where(
            parts[:, None] < len(self.centres), self.centres.take(parts, 0, mode="clip"), stretches
        )
        wide = (
            np.square(Z @ self.directions) @ (1 - self.spreads**-2) / 2 - np.log(self.spreads).sum()
        )
        logs = np.column_stack([Z @ self.centres.T - np.square(self.centres).sum(-1) / 2, wide])
        return Z, np.exp(-logsumexp(logs, -1, shares))


def mixture_for(
    limits: Limits, inputs: Distribution, rng: np.random.Generator, pilots: Sequence[int]
) -> Mixture:
    """One that covers wherever failure is both possible under the model, and likely.

    Args:
        pilots: The size of each sample to which it is fitted in turn.
    """
    places = [_clustered(np.zeros((1, inputs.width)), np.ones(1), rng)]
    for way in limits.ways():

        def margin(Z: NDArray, way: Limits = way) -> NDArray:
            """The last coordinate is the model's own error."""
            means, spreads = way.predicted(inputs(Z[:, :-1]))
            return way.joined(way.margins(means) + spreads * Z[:, -1:])

        found = np.vstack([each(margin, inputs.width + 1, rng) for each in (_subsets, _from_afar)])
        places += [_clustered(found[:, :-1], np.ones(len(found)), rng)] if len(found) else []
    centres = np.vstack([each.centres for each in places])
    mixture = even = replace(
        places[-1], centres=centres, shares=np.full(len(centres), 1 / len(centres))
    )
    for count in pilots:
        Z, weights = mixture.sample(count, rng)
        chances = log_ndtr(limits.scores(*limits.predicted(inputs(Z))).clip(-30))
        fitted = _clustered(Z, softmax(np.log(weights) + chances), rng)
        shares = np.append(DEFENCE * even.shares, (1 - DEFENCE) * fitted.shares)
        mixture = replace(fitted, centres=np.vstack([centres, fitted.centres]), shares=shares)
    return mixture


def design_point(limits: Limits, inputs: Distribution, failing: NDArray) -> NDArray:
    """The likeliest inputs at which the mean fails, from the `failing` normals, `(n, width)`."""
    start, step = failing[np.square(failing).sum(-1).argmin()], 1e-4

    def margin(Z: NDArray) -> NDArray:
        return limits.joined(limits.margins(limits.means(inputs(np.atleast_2d(Z)))))

    def slope(z: NDArray) -> NDArray:
        up, down = margin(z + step * np.vstack([each := np.eye(len(z)), -each])).reshape(2, -1)
        return (up - down) / (2 * step)

    if not (size := np.linalg.norm(slope(start))) > 0:
        return inputs(start)
    met = {"type": "ineq", "fun": lambda z: margin(z) / size, "jac": lambda z: slope(z) / size}
    found = minimize(lambda z: (z @ z / 2, z), start, (), "SLSQP", True, constraints=met).x
    is_better = found @ found < start @ start and margin(found)[0] > -step * size
    return inputs(found if is_better else start)


def _subsets(margin: Margin, width: int, rng: np.random.Generator) -> NDArray:
    """Samples of the region where `margin` is positive; none if that is rarer than `RAREST`."""
    margins = margin(Z := normals(CHAINS * LINKS, width, rng))
    for _ in range(LEVELS):
        best = np.argsort(-margins)[:CHAINS]
        if (level := margins[best[-1]]) > 0:
            break
        links = [(Z[best], margins[best])]
        while len(links) < LINKS:
            links.append(_moved(margin, *links[-1], level, rng))
        Z, margins = map(np.concatenate, zip(*links, strict=True))
    return Z[margins > 0][-2 * CHAINS :]


def _from_afar(margin: Margin, width: int, rng: np.random.Generator) -> NDArray:
    """Others, which do not depend on the margin leading to them. Each stays in its own region."""
    Z = normals(CHAINS * LINKS, width, rng) * np.resize(WIDER, CHAINS * LINKS)[:, None]
    chosen = np.flatnonzero((margins := margin(Z)) > 0)[:CHAINS]
    Z, margins = Z[chosen], margins[chosen]
    for _ in range(RELAXING if len(Z) else 0):
        Z, margins = _moved(margin, Z, margins, 0, rng)
    return Z


def _moved(
    margin: Margin, Z: NDArray, margins: NDArray, level: float, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """A Crank-Nicolson step, which keeps a standard normal above `level` in any dimension."""
    steps = np.exp(rng.uniform(np.log(0.15), np.log(0.8), (len(Z), 1)))
    tried = np.sqrt(1 - steps**2) * Z + steps * rng.normal(size=Z.shape)
    taken = (new := margin(tried)) >= level
    return np.where(taken[:, None], tried, Z), np.where(taken, new, margins)


def _clustered(Z: NDArray, masses: NDArray, rng: np.random.Generator) -> Mixture:
    """In the directions along which they stand out, since noise in the others would add up."""
    masses = masses / masses.sum()
    squares, vectors = np.linalg.eigh(Z.T * masses @ Z)
    by_chance = (1 + np.sqrt(Z.shape[1] * masses @ masses)) ** 2
    rank = max(LEAST_DIRECTIONS, np.sum(squares > 1.5 * by_chance))
    squares, vectors = squares[-rank:], vectors[:, -rank:]
    drawn = Z[rng.choice(len(Z), CHAINS * LINKS, p=masses)] @ vectors
    centres = kmeans(drawn, CENTRES, iter=1, thresh=1e-2, rng=rng)[0]
    counts = np.bincount(vq(drawn, centres)[0], minlength=len(centres))
    return Mixture(centres @ vectors.T, counts / counts.sum(), vectors, np.sqrt(squares.clip(1)))
