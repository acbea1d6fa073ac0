"""Operators at points, as tensors: the rows and columns of every covariance matrix."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, product
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments.arrays import is_transformed
from .algebra import Directional, Operator, Partial, check_operator


class Slot(NamedTuple):
    """One factor, `idle + ray·∇`, of each operator.

    An operator of lower order than its neighbours fills its spare slots with `idle` = 1 and a
    zero ray, so that operators of all orders share one tensor.
    """

    ray: Tensor  # (..., n or 1, k, d)
    idle: Tensor | None = None  # (..., n or 1, k); None is zero


@dataclass(frozen=True, eq=False)
class Rows:
    """`width` operators at each of n points. Flat, they run point by point."""

    X: Tensor  # (..., n, d)
    slots: tuple[Slot, ...] = ()
    width: int = 1
    present: Tensor | None = None  # (n, k); False marks padding, which flat rows leave out

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[-2], self.width

    @cached_property
    def size(self) -> int:
        """The number of flat rows."""
        return self.X.shape[-2] * self.width if self.present is None else len(self._kept)

    @cached_property
    def _kept(self) -> Tensor:
        assert self.present is not None
        return self.present.flatten().nonzero()[:, 0]

    def flatten(self, table: Tensor, dim: int = -2) -> Tensor:
        """Merge the point axis `dim` (negative) and the operator axis after it into flat rows."""
        shape = list(table.shape)
        shape[dim], shape[dim + 1] = self.shape
        flat = table.expand(shape).flatten(dim, dim + 1)
        return flat if self.present is None else flat.index_select(dim + 1, self._kept)

    def unflatten(self, flat: Tensor) -> Tensor:
        """`(..., size)` to `(..., n, k)`, with zero for padding."""
        if self.present is not None:
            padded = flat.new_zeros(*flat.shape[:-1], self.present.numel())
            flat = padded.index_copy(-1, self._kept, flat)
        return flat.unflatten(-1, self.shape)

    @property
    def terms(self) -> Rows:
        """The products of slots that these rows are sums of: for plain rows, themselves."""
        return self

    @property
    def are_values(self) -> bool:
        return self.terms is self and not self.slots

    def collect(self, matrix: Tensor) -> Tensor:
        """From a line for each of the `terms`, `(..., terms.size, c)`, to `(..., size, c)`."""
        return matrix

    def totals(self, vector: Tensor) -> Tensor:
        """`collect` for a vector, `(..., terms.size)`."""
        return vector

    def picked(self, operators: Tensor) -> Rows:
        """Only those operators, by their numbers."""
        slots = [
            Slot(ray[..., operators, :], None if idle is None else idle[..., operators])
            for ray, idle in self.slots
        ]
        return Rows(self.X, tuple(slots), len(operators))

    def value_part(self) -> Tensor:
        """The operators applied to the constant 1, `(..., n, k)`."""
        part = self.X.new_ones(*self.X.shape[:-1], self.width)
        for slot in self.slots:
            part = part * (0 if slot.idle is None else slot.idle)
        return part

    def mapped(self, X: Tensor, linear: Callable[[Tensor], Tensor]) -> Rows:
        """The same operators in new coordinates `X`, where `linear` maps the rays."""
        return replace(self, X=X, slots=tuple(Slot(linear(s.ray), s.idle) for s in self.slots))

    def on_columns(self, columns: Tensor) -> Rows:
        """The same operators with only those inputs, in that order."""
        return self.mapped(self.X[..., columns], lambda ray: ray[..., columns])

    def moved(self) -> Tensor:
        """Whether any of the operators differentiates along each input, `(d,)`."""
        rays = [self.X.new_zeros(1, self.X.shape[-1]), *(s.ray.flatten(0, -2) for s in self.slots)]
        return torch.cat(rays).any(0)

    @property
    def is_high_order(self) -> bool:
        """Whether this is one fixed operator with so many slots that it pays to compare them."""
        fixed = not any(ray.requires_grad or is_transformed(ray) for ray, _ in self.slots)
        plain = all(idle is None for _, idle in self.slots)
        return len(self.slots) > 3 and self.width == 1 and fixed and plain

    def slot_kinds(self) -> list[int]:
        """For each slot, the number of the first that is known to equal it."""
        if not self.is_high_order:
            return list(range(len(self.slots)))
        return [[torch.equal(a.ray, b.ray) for b in self.slots].index(True) for a in self.slots]

    def leibniz(self) -> Iterator[tuple[int, Rows, Rows]]:
        """The product rule: these rows on f·g are the sum of count·(first on f)·(second on g)."""
        kinds = self.slot_kinds()
        choices = product((True, False), repeat=len(kinds))
        for chosen, count in Counter(tuple(sorted(compress(kinds, c))) for c in choices).items():
            rest = sorted((Counter(kinds) - Counter(chosen)).elements())
            first, second = (self.slots[i] for i in chosen), (Slot(self.slots[i].ray) for i in rest)
            yield count, replace(self, slots=tuple(first)), replace(self, slots=tuple(second))

    def combined(self, weights: Tensor) -> Rows:
        """For first-order rows: c sums by `weights`, `(..., n, c, k)`, each as one operator."""
        ((ray, idle),) = self.slots
        ray = weights @ (ray[0] if ray.shape[:-2] == (1,) else ray)
        idle = None if idle is None else (weights * idle[..., None, :]).sum(-1)
        return Rows(self.X, (Slot(ray, idle),), weights.shape[-2])

    @property
    def batch_shape(self) -> torch.Size:
        others = [slot.ray.shape[:-3] for slot in self.slots if slot.ray.ndim > 3]
        return torch.broadcast_shapes(self.X.shape[:-2], *others) if others else self.X.shape[:-2]

    @property
    def requires_grad(self) -> bool:
        return self.X.requires_grad or any(slot.ray.requires_grad for slot in self.slots)

    def unbatched(self) -> Rows:
        """The points of all batches as one list. For rows whose `idle` is shared, as users' are."""
        if not (batch := self.batch_shape):
            return self
        n, d = self.X.shape[-2:]

        def flat(ray: Tensor) -> Tensor:
            return (ray if ray.shape[:-2].numel() == 1 else ray.expand(*batch, n, -1, d)).flatten(
                0, -3
            )

        return self.mapped(self.X.expand(*batch, n, d).flatten(0, -2), flat)

    def from_unbatched(self, matrix: Tensor) -> Tensor:
        """From a line for each row of `terms.unbatched()` to `(..., size, c)`."""
        return self.collect(matrix.unflatten(0, (*self.terms.batch_shape, self.terms.size)))

    def split(self, max_size: int) -> list[Rows]:
        """Consecutive pieces of even length, each with at most about `max_size` rows."""
        (n, k), everything = self.shape, slice(None)
        if n * k <= max_size:
            return [self]
        if k <= max_size:
            return [self._piece(points, everything) for points in _slices(n, max_size // k)]
        return [self._piece(i, j) for i in _slices(n, 1) for j in _slices(k, max_size)]

    def _piece(self, points: slice, operators: slice) -> Rows:
        cut = partial(cut_table, points, operators)
        slots = tuple(
            Slot(cut(ray), None if idle is None else cut(idle[..., None])[..., 0])
            for ray, idle in self.slots
        )
        present = None if self.present is None else self.present[points, operators]
        return Rows(self.X[..., points, :], slots, len(range(self.width)[operators]), present)


def cut_table(points: slice, operators: slice, table: Tensor) -> Tensor:
    """A part of `table`, `(..., n or 1, k, ·)`."""
    return table[..., points if table.shape[-3] > 1 else slice(None), operators, :]


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Joined along the last dimension, with the others broadcast."""
    shape = torch.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    return torch.cat([left.expand(*shape, -1), right.expand(*shape, -1)], -1)


def _slices(length: int, max_step: int) -> list[slice]:
    count = -(-length // max_step)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def piece_size(columns: int, device: torch.device) -> int:
    """How many rows of `columns` entries to compute at once, to bound working memory."""
    return max(1, (2**21 if device.type == "cpu" else 2**26) // max(columns, 1))


def axis_rays(axes: Tensor, like: Tensor) -> Tensor:
    """Unit rays `(..., d)` along `axes`; zero where an axis is not in 0..d − 1."""
    return (axes[..., None] == torch.arange(like.shape[-1], device=axes.device)).to(like.dtype)


def rows_for(X: Tensor, operators: Sequence[Operator]) -> Rows:
    """All of `operators`, none of them a sum, at each point of `X`, `(..., n, d)`."""
    for operator in operators:
        check_operator(operator, X.shape)
    slots = []
    for i in range(max(operator.order for operator in operators)):
        axes = [o.axes[i] if isinstance(o, Partial) and i < o.order else -1 for o in operators]
        ray = axis_rays(torch.tensor([axes], device=X.device), X)
        if any(isinstance(operator, Directional) for operator in operators):
            columns = [
                o.rays[i].to(X) if isinstance(o, Directional) and i < o.order else axis
                for o, axis in zip(operators, ray.unbind(-2), strict=True)
            ]
            ray = torch.stack(torch.broadcast_tensors(X.new_zeros(1, 1), *columns)[1:], -2)
        idle = [i >= operator.order for operator in operators]
        slots.append(Slot(ray, X.new_tensor([idle]) if any(idle) else None))
    return Rows(X, tuple(slots), len(operators))
