"""Covariances built from other covariances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import starmap

import torch
from torch import Tensor

from ..operators.rows import Rows
from ..operators.sums import Part, Parts
from .covariance import Covariance, Pairing, RadialForm


@dataclass
class Scaled(Covariance):
    """c·k, where `scale()` gives c, `(*batch,)`."""

    inner: Covariance
    scale: Callable[[], Tensor]

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return self.inner.block(a, b, pairing, factor * self.scale()[..., None, None, None, None])

    def summed(self, a: Parts, b: Parts, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return self.inner.summed(a, b, pairing, factor * self.scale()[..., None, None, None, None])

    def radial_form(self, rows: Rows) -> RadialForm | None:
        if (form := self.inner.radial_form(rows)) is None:
            return None
        return form._replace(profile=lambda s: self.scale() * form.profile(s))


@dataclass
class Mapped(Covariance):
    """k(g(x), g(x′)), where `push` is the chain rule through g."""

    inner: Covariance
    push: Callable[[Rows], list[Rows]]
    per_input: bool = False

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        whole = [Part(a)]
        return self.summed(whole, whole if b is a else [Part(b)], pairing, factor)

    def summed(self, a: Parts, b: Parts, pairing: Pairing, factor: Tensor | float) -> Tensor:
        def pushed(parts: Parts) -> Parts:
            return [Part(term, weight) for rows, weight in parts for term in self.push(rows)]

        lefts = pushed(a)
        return self.inner.summed(lefts, lefts if b is a else pushed(b), pairing, factor)

    def check(self, order: int, probe: Rows | None) -> None:
        self.inner.check(order, probe and self.push(probe)[0])

    def image(self, X: Tensor) -> Tensor:
        """g(X)."""
        return self.push(Rows(X))[0].X

    def radial_form(self, rows: Rows) -> RadialForm | None:
        if (form := self.inner.radial_form(self.push(rows)[0])) is None:
            return None
        return form._replace(per_input=form.per_input and self.per_input)


@dataclass
class Weighted(Covariance):
    """(w(x)·w(x′)) k, for `weights` w, `(..., n, r)`, along which nothing is differentiated."""

    inner: Covariance
    weights: Callable[[Tensor], Tensor]

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        left = self.weights(a.X)[..., None, :]
        right = left if b is a else self.weights(b.X)[..., None, :]
        return self.inner.block(a, b, pairing, factor * pairing.dot(left, right))


@dataclass
class _Binary(Covariance):
    first: Covariance
    second: Covariance


class Sum(_Binary):
    """k₁ + k₂."""

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return self.first.block(a, b, pairing, factor) + self.second.block(a, b, pairing, factor)

    def summed(self, a: Parts, b: Parts, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return self.first.summed(a, b, pairing, factor) + self.second.summed(a, b, pairing, factor)


class Product(_Binary):
    """k₁·k₂, by the product rule on both sides."""

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        terms = (
            self.first.block(a1, b1, pairing, factor) * self.second.block(a2, b2, pairing, i * j)
            for i, a1, a2 in a.leibniz()
            for j, b1, b2 in b.leibniz()
        )
        return reduce(torch.add, terms)


@dataclass
class Modulated(Covariance):
    """g(x) k(x, x′) g(x′), where `linearised` gives rows on g·z as weighted rows on z."""

    inner: Covariance
    linearised: Callable[[Rows], list[tuple[Rows, Tensor]]]

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        lefts = list(starmap(Part, self.linearised(a)))
        rights = lefts if b is a else list(starmap(Part, self.linearised(b)))
        return self.inner.summed(lefts, rights, pairing, factor)
