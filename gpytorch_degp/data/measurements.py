"""All that a model has been told, as one value that is never changed in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import Parameter

from ..operators import SUMS, Term
from .dataset import Dataset
from .graphs import is_differentiable, is_from_parameter
from .tables import Table, copied

COMPUTED = (
    "A coefficient was computed from a parameter, once, and so cannot follow it. Multiply the "
    "operator by a parameter of one number, as in -(k * Partial(0, 0)); or detach the coefficient."
)


@dataclass(frozen=True, eq=False)
class Measurements:
    """In the user's units, and in the order given.

    Attributes:
        tables: The first holds the values at the model's `train_X`.
        built: The same rows in their canonical form, with the coefficients that they had then.
        bounds: Tables whose two columns are the lower and the upper limit of one operator.
        fantasies: Tables with batch dimensions, and any that came after them.
    """

    tables: list[Table]
    built: Dataset
    bounds: list[Table]
    fantasies: list[Table]

    @staticmethod
    def of(tables: list[Table], bounds: list[Table], fantasies: list[Table]) -> Measurements:
        return Measurements(tables, Dataset.from_tables(tables), bounds, fantasies)

    @cached_property
    def coefficients(self) -> list[Parameter]:
        """The factors of the data's operators that are to be learned."""
        return list(dict.fromkeys(factor for term in self._terms for factor in term.learned))

    @property
    def data(self) -> Dataset:
        """`built`, with the `coefficients` as they are now."""
        if not self.coefficients:
            return self.built
        now = [each.item() for each in self.coefficients]
        if (last := vars(self).get("_last")) is None or last[0] != now:
            with torch.inference_mode(False):
                last = vars(self)["_last"] = now, Dataset.from_tables(self.tables)
        return last[1]

    def tracked(self, sources: Sequence[Table]) -> Dataset | None:
        """`data`, differentiable in coefficients and in the `sources` of the `tables`.

        Returns:
            `None` if none of those needs a gradient.
        """
        if any(
            is_from_parameter(t.weight) and not is_differentiable(t.weight) for t in self._terms
        ):
            raise ValueError(COMPUTED)
        attached = cache(_attached)  # shared points stay so
        tables = [
            Table(
                attached(X, own.X), operators, attached(y, own.values), attached(v, own.variances)
            )
            for (X, operators, y, v), own in zip(self.tables, sources or self.tables, strict=True)
        ]
        tensors = [each for t in tables for each in (t.X, t.values, t.variances)]
        tensors += [*self.coefficients, *(term.weight for term in self._terms)]
        needed = any(each.requires_grad for each in tensors)
        return Dataset.from_tables(tables, tracked=True) if needed else None

    def check_learnable(self) -> None:
        """Refuse a coefficient that only seems to follow a parameter."""
        if any(is_from_parameter(term.weight) for term in self._terms):
            raise ValueError(COMPUTED)

    @cached_property
    def _terms(self) -> list[Term]:
        sums = (o for table in self.tables for o in table.operators if o.group == SUMS)
        return [term for operator in sums for term in operator.terms]

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(table.batch_shape for table in self.fantasies))

    def extended(self, tables: list[Table]) -> Measurements:
        """With more `tables`, of which the first holds values."""
        joined = [self.tables[0].followed_by(tables[0]), *self.tables[1:], *tables[1:]]
        return Measurements.of(joined, self.bounds, self.fantasies)

    def to(self, device: torch.device) -> Measurements:
        tables, bounds, fantasies = (
            copied(each, device) for each in (self.tables, self.bounds, self.fantasies)
        )
        return Measurements(tables, self.built.to(device), bounds, fantasies)

    def values(self) -> tuple[Tensor, Tensor]:
        """The points that have values, `(..., n, d)`, and those values, `(..., n)`."""
        batch, points, values = self.batch_shape, [], []
        for table in (*self.tables, *self.fantasies):
            for i in (i for i, operator in enumerate(table.operators) if operator.group == 0):
                column = table.values[..., i].expand(*batch, -1)
                seen = ~column.isnan().reshape(batch.numel(), column.shape[-1]).any(0)
                points.append(table.X.expand(*batch, -1, -1)[..., seen, :])
                values.append(column[..., seen])
        return torch.cat(points, -2), torch.cat(values, -1)


def _attached(copy: Tensor, source: Tensor) -> Tensor:
    """With the graph of its `source`. That is often freed, as when it gave the data's gradients."""
    if not is_differentiable(source):
        return copy
    source = source.to(copy.device)
    if not torch.allclose(source, copy, 0, 0, equal_nan=True):
        raise ValueError(
            "Data that requires a gradient has changed since the model copied it. Build the model "
            "anew in each step, or give it detached data."
        )
    return source
