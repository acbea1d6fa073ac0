"""Rows that are weighted sums of other rows at the same point."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from .algebra import SUMS, Operator, Partial, Term, check_operator
from .rows import Rows, Slot, cut_table, rows_for


@dataclass(frozen=True, eq=False, kw_only=True)
class Sums(Rows):
    """k sums of T terms each. They have no slots of their own: whatever is linear in an operator
    is worked out for the `terms`, and then collected."""

    inner: Rows  # of width k·T, sum by sum
    weights: Tensor  # (..., n or 1, k, T)
    summed: Tensor  # (..., n or 1, k); False for a plain operator, which is the first term

    @property
    def terms(self) -> Rows:
        return self.inner

    @property
    def first_terms(self) -> Rows:
        return self.inner.picked(self._numbers[:, 0])

    def collect(self, matrix: Tensor) -> Tensor:
        table = matrix.unflatten(-2, (self.shape[0], *self.weights.shape[-2:]))
        return self.flatten((table * self.weights[..., None]).sum(-2), -3)

    def totals(self, vector: Tensor) -> Tensor:
        return self.collect(vector[..., None])[..., 0]

    def paired(self, other: Sums) -> tuple[Sums, Rows]:
        """Each term beside each term of the same sum of `other`, with the weights of both."""
        left, right = torch.broadcast_tensors(self._numbers[..., None], other._numbers[:, None])
        weights = (self.weights[..., None] * other.weights[..., None, :]).flatten(-2)
        own = replace(self, inner=self.inner.picked(left.flatten()), weights=weights)
        return own, other.inner.picked(right.flatten())

    def value_part(self) -> Tensor:
        return (self.inner.value_part().unflatten(-1, (self.width, -1)) * self.weights).sum(-1)

    def mapped(self, X: Tensor, linear: Callable[[Tensor], Tensor]) -> Sums:
        return replace(self, X=X, inner=self.inner.mapped(X, linear))

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.inner.batch_shape, self.weights.shape[:-3])

    @property
    def requires_grad(self) -> bool:
        return self.inner.requires_grad or self.weights.requires_grad

    def unbatched(self) -> Sums:
        if not (batch := self.batch_shape):
            return self
        inner = replace(self.inner, X=self.X.expand(*batch, -1, -1)).unbatched()
        weights = self.weights.expand(*batch, self.shape[0], -1, -1).flatten(0, -3)
        return replace(self, X=inner.X, inner=inner, weights=weights)

    def split(self, max_size: int) -> list[Rows]:
        return super().split(max(1, max_size // self.weights.shape[-1]))

    def _piece(self, points: slice, operators: slice) -> Sums:
        own, cut = super()._piece(points, operators), partial(cut_table, points, operators)
        inner = self.inner._piece(points, slice(None)).picked(self._numbers[operators].flatten())
        weights, summed = cut(self.weights), cut(self.summed[..., None])[..., 0]
        return Sums(own.X, (), own.width, own.present, inner=inner, weights=weights, summed=summed)

    @property
    def _numbers(self) -> Tensor:
        """Of each sum's terms, `(k, T)`."""
        return torch.arange(self.inner.width, device=self.X.device).view(self.width, -1)


def sums_for(X: Tensor, operators: Sequence[Operator]) -> Rows:
    """`rows_for` of any operators."""
    if not any(summed := [operator.group == SUMS for operator in operators]):
        return rows_for(X, operators)
    for operator in operators:
        check_operator(operator, X.shape)
    count, nothing = max(len(o.terms) for o in operators), Term(X.new_zeros(()), Partial())
    terms = [term for o in operators for term in (o.terms + [nothing] * count)[:count]]
    weights = torch.broadcast_tensors(X.new_zeros(1), *(term.coefficient(X) for term in terms))[1:]
    return Sums(
        X,
        width=len(operators),
        inner=rows_for(X, [term.operator for term in terms]),
        weights=torch.stack(weights, -1).unflatten(-1, (-1, count)),
        summed=torch.tensor([summed], device=X.device),
    )


class Part(NamedTuple):
    """One term of a sum of plain rows that all have the same points and width."""

    rows: Rows
    weight: Tensor | None = None  # (..., n, k or 1); None is 1


Parts = Sequence[Part]


def sum_of(parts: Parts) -> Sums:
    """With any padding of the rows kept as rows."""
    X, width = parts[0].rows.X, parts[0].rows.width
    zeros = X.new_zeros(1, width)

    def stacked(tables: Iterable[Tensor | None], default: Tensor, dim: int) -> Tensor:
        given = (default if table is None else table for table in tables)
        return torch.stack(torch.broadcast_tensors(default, *given)[1:], dim)

    slots, spare = [], Slot(zeros[..., None], zeros + 1)
    for column in zip_longest(*(part.rows.slots for part in parts), fillvalue=spare):
        rays, idles = zip(*column, strict=True)
        ray, idle = stacked(rays, spare.ray, -2), stacked(idles, zeros, -1)
        slots.append(Slot(ray.flatten(-3, -2), idle.flatten(-2)))
    inner, weights = Rows(X, tuple(slots), width * len(parts)), (part.weight for part in parts)
    return Sums(
        X, width=width, inner=inner, weights=stacked(weights, zeros + 1, -1), summed=zeros == 0
    )
