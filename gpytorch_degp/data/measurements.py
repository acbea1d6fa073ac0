"""All that a model has been told, as one value that is never changed in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .dataset import Dataset
from .tables import Table, copied


@dataclass(frozen=True, eq=False)
class Measurements:
    """In the user's units, and in the order given.

    Attributes:
        tables: The first holds the values at the model's `train_X`.
        data: The same rows, in their canonical form.
        bounds: Tables whose two columns are the lower and the upper limit of one operator.
        fantasies: Tables with batch dimensions, and any that came after them.
    """

    tables: list[Table]
    data: Dataset
    bounds: list[Table]
    fantasies: list[Table]

    @staticmethod
    def of(tables: list[Table], bounds: list[Table], fantasies: list[Table]) -> "Measurements":
        return Measurements(tables, Dataset.from_tables(tables), bounds, fantasies)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(table.batch_shape for table in self.fantasies))

    def extended(self, tables: list[Table]) -> "Measurements":
        """With more `tables`, of which the first holds values."""
        joined = [self.tables[0].followed_by(tables[0]), *self.tables[1:], *tables[1:]]
        return Measurements.of(joined, self.bounds, self.fantasies)

    def to(self, device: torch.device) -> "Measurements":
        tables, bounds, fantasies = (
            copied(each, device) for each in (self.tables, self.bounds, self.fantasies)
        )
        return Measurements(tables, self.data.to(device), bounds, fantasies)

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
