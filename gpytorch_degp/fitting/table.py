"""Values and first partials as one full table, in the order of `Pairs`, and its factorisation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..prior.prior import Prior
from ..solvers.cholesky import NUGGET, factorise
from .levels import Levels, Parts
from .pairs import Pairs

MISSING = 1e40  # the variance of a row that the table has, and the data lacks


def is_tabled(data: Dataset) -> Tensor:
    """Whether each row is a value or a first partial, `(N,)`."""
    return (data.orders == 0) | (data.axes >= 0)


def table_places(data: Dataset) -> Tensor:
    """The number of each such row in the table, `(N,)`."""
    return (data.axes + 1) * len(data.points) + data.point


class Shape(NamedTuple):
    """What the parameters make of the data and of the kernel, each with any batch dimension."""

    points: Tensor  # (n, d), warped
    log_stretch: Tensor  # (n, d): the warp's slopes
    latent: Tensor  # (N,)
    noise: Tensor  # (N,)
    V: Tensor  # (d, rank)
    related: Tensor  # as from `Discrete.weights`
    weights: Tensor  # as for `Mixture`
    ratios: Tensor
    alpha: Tensor


class Factored(NamedTuple):
    """The table's covariance, in the warped inputs."""

    shape: Shape
    pairs: Pairs
    parts: Parts | None  # with discrete columns
    stretch: Tensor  # of each row
    noise: Tensor
    L: Tensor
    nugget: Tensor


class Table:
    """Its methods read whatever parameters the `prior` has at the time.

    Attributes:
        places: Each of the data's rows' number in it.
        is_present: Whether the data has each of its rows.
    """

    def __init__(self, prior: Prior, data: Dataset) -> None:
        self.prior, self.data, self.levels = prior, data, None
        self.places = table_places(data)
        self.is_present = self.of(torch.ones_like(data.values)) > 0
        if (discrete := prior.discrete) is not None:
            quadratic = self.of(self.of(discrete.quadratic.among(data.blocks)).mT)
            self.levels = Levels.of(data.points, discrete.axes, quadratic)

    def of(self, rows: Tensor, missing: float = 0.0) -> Tensor:
        """From the data's `rows`, `(..., N)`."""
        size = len(self.data.points) * (self.data.dim + 1)
        return rows.new_full((*rows.shape[:-1], size), missing).index_copy(-1, self.places, rows)

    def shape(self) -> Shape:
        prior, data = self.prior, self.data
        terms, form, X, one = prior.terms, prior.form, data.points, data.points.new_ones(1)
        main, related = terms.main(prior.kernel, prior.warp, form), one
        if prior.discrete and self.levels:
            X, related = self.levels.points, prior.discrete.weights(self.levels.examples)
        W, stretch = prior.warp.derivatives(X, 1) if prior.warp else (X, one)
        latent, noise = prior.output.forward(data)[0], prior.row_noise(data, prior.covariance)
        profile = *(main.scales() if main.scales else (one, one)), main.tail() if main.tail else one
        V = terms.projection(form)
        return Shape(W, stretch.log().expand_as(W), latent, noise, V, related, *profile)

    @torch.no_grad()
    def factored(self) -> Factored:
        prior, shape, parts = self.prior, self.shape(), None
        stretch = torch.nn.functional.pad(shape.log_stretch, (1, 0)).mT.flatten().exp()
        if self.levels:
            parts = Parts(prior, self.levels, shape.related, shape.points, shape.V, stretch)
        pairs = parts.main if parts else Pairs.of(prior, shape.points, shape.V)
        noise, K = self.of(shape.noise, MISSING) / stretch**2, (parts or pairs).matrix()
        factor = factorise(K, noise, K.diagonal().clone(), NUGGET)
        return Factored(shape, pairs, parts, stretch, noise, *factor)
