"""The results of many outputs on the same rows, as one matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments.arrays import ArrayLike, as_tensor
from ..arguments.labels import Labels, Names, column_order, labels_of, matched
from ..data.columns import Roles
from ..data.dataset import Dataset
from ..data.observations import Observed
from ..data.tables import Table, observed_table
from ..operators import SUMS, Operator, Partial
from ..operators.rows import Rows, piece_size
from ..solvers.memory import require_memory

CONSTANT = 1e-13  # relative; an output that varies by less only has rounding error
MATRICES = 8  # of the rows by the rows, which a fit holds at once


class _Block(NamedTuple):
    """k operators at n points. Line i of `results` is `(m,)`, or `(m, k)`."""

    name: str
    X: Tensor
    operators: list[Operator]
    results: Any


@dataclass(frozen=True, eq=False)
class Fields:
    """N rows of m outputs, in the user's units.

    Attributes:
        tables: The points and operators of the rows, in order. Their own values mean nothing.
        seen: Whether each row was observed, `(N,)`. The others are zero in `matrix`.
        matrix: `(N, m)`, with `centre` taken off the values.
        centre: The mean of the first runs' values, `(m,)`; NaN for an output that is never given.
    """

    tables: list[Table]
    seen: Tensor
    matrix: Tensor
    centre: Tensor

    @staticmethod
    def read(
        X: Tensor,
        labels: Labels,
        roles: Roles,
        given: tuple[ArrayLike, ArrayLike, Iterable[Observed]],
        outputs: Names,
        earlier: Fields | None = None,
    ) -> Fields:
        """From the values, Jacobians and derivatives that are `given`, after any `earlier` rows."""
        blocks = list(_blocks(X, labels, roles, *given, outputs))
        m = len(earlier.centre) if earlier else blocks[0].results.shape[-1]
        for block in blocks:
            _check_shape(block, m)
        start = len(earlier.seen) if earlier else 0
        count = start + sum(len(block.X) * len(block.operators) for block in blocks)
        require_memory(
            count * (m + MATRICES * count), Rows(X[:1].expand(count, -1)), "fewer outputs"
        )
        matrix, place = X.new_empty(count, m), start
        for name, _, operators, results in blocks:
            for line in results:  # one run at a time, so that there is no second copy of them all
                own = matrix[place : (place := place + len(operators))]
                own.copy_(as_tensor(line, name).detach().reshape(m, -1).mT)
        tables = [_blank(block, roles) for block in blocks]
        is_value = torch.cat([t.values.isfinite().flatten() & _are_values(t) for t in tables])
        wanted = torch.cat([table.values.isfinite().flatten() for table in tables])
        seen, masked = _observed(matrix[start:], wanted, blocks, earlier)
        centre = earlier.centre if earlier else _mean(matrix, seen & is_value)
        for row in (seen & is_value).nonzero()[:, 0].tolist():
            matrix[start + row] -= centre
        matrix[start:].masked_fill_(~seen[:, None], 0).masked_fill_(masked, 0)
        if earlier is None:
            return Fields(tables, seen, matrix, centre.masked_fill(masked, torch.nan))
        matrix[:start] = earlier.matrix
        return Fields(earlier.tables + tables, torch.cat([earlier.seen, seen]), matrix, centre)

    def combined(self, weights: Tensor, centred: bool = False) -> list[Table]:
        """The data of the outputs' sum with these `weights`, `(m,)`."""
        flat = (self.matrix @ weights).masked_fill(~self.seen, torch.nan)
        offset = 0 if centred else self.centre.nan_to_num() @ weights
        parts = flat.split([table.values.numel() for table in self.tables])
        return [
            table._replace(values=part.view_as(table.values) + offset * _are_values(table))
            for table, part in zip(self.tables, parts, strict=True)
        ]

    def pieces(self) -> tuple[Tensor, ...]:
        """`matrix`, by a few outputs at a time."""
        return self.matrix.split(piece_size(len(self.matrix), self.matrix.device), -1)

    def modes(self) -> Modes:
        """Of the snapshots and the derivatives together, whatever their units."""
        listed = Dataset.listed(self.tables)
        lower, upper = listed.points.aminmax(dim=0)
        units = listed.ray_lengths((upper - lower).where(upper > lower, 1))[:, None]
        units = units.where(units > 0, 1)
        gram, scales = units.new_zeros(len(units), len(units)), []
        pieces = self.pieces()
        for piece, centre in zip(pieces, self.centre.split(pieces[0].shape[1]), strict=True):
            piece = piece / units
            norms = piece.square().sum(0).sqrt()
            scales.append((1 / norms).where(norms > CONSTANT * centre.abs(), 0))
            gram.addmm_(piece.mul_(scales[-1]), piece.mT)
        squares, vectors = (part.flip(-1) for part in torch.linalg.eigh(gram))
        rank = max(int((squares > 1e-14 * squares[0]).sum()), 1)
        # Signs that do not depend on the solver, or on the order of the runs.
        vectors = vectors[:, :rank] * (vectors[:, :rank] ** 3).sum(0).sign()
        sizes = squares[:rank].clamp_min(1e-300).sqrt()
        return Modes((vectors * units).mT, (vectors / units).mT, sizes, torch.cat(scales))

    def to(self, device: torch.device) -> Fields:
        tables = [
            Table(t.X.to(device), t.operators, *[t.values.to(device)] * 2) for t in self.tables
        ]
        return Fields(tables, *(each.to(device) for each in (self.seen, self.matrix, self.centre)))


class Modes(NamedTuple):
    """A singular value decomposition, in scaled units: matrix = `shapes`ᵀ `duals` matrix."""

    shapes: Tensor  # (r, N): each mode's coefficient on the rows, over its size
    duals: Tensor  # (r, N): these times the matrix are the basis
    sizes: Tensor  # (r,): the singular values, largest first
    scales: Tensor  # (m,): the factor that standardises each output; 0 for a constant one


def _blocks(
    X: Tensor,
    labels: Labels,
    roles: Roles,
    Y: ArrayLike,
    grad: ArrayLike,
    derivatives: Iterable[Observed],
    outputs: Names,
) -> Iterator[_Block]:
    if Y is not None:
        order = column_order(labels_of(Y).columns, "Y", outputs)
        Y = matched(Y if order is None else Y.take(order, axis=1), "Y", labels)
        yield _Block("Y", X, [Partial()], _array(Y, "Y"))
    if grad is not None:
        slopes, axes = _array(grad, "grad"), list(range(X.shape[-1]))
        if slopes.shape[-1:] == (len(axes) - len(roles.axes),):
            axes = [axis for axis in axes if axis not in roles.axes]
        yield _Block("grad", X, list(map(Partial, axes)), slopes)
    for item in derivatives if isinstance(derivatives, Iterable) else [derivatives]:
        if not isinstance(item, Observed) or item.var is not None or item.operator.group == SUMS:
            raise ValueError(
                f"derivatives holds {item}; expected an Observed with no var, and no sum."
            )
        values = item.values.reshape(len(item.X), -1) if item.values.ndim == 1 else item.values
        order = column_order(item.outputs, f"derivatives: {item}", outputs)
        points, operators, *_ = observed_table(item.without_values(), X, labels.columns, roles)
        yield _Block(f"derivatives: {item}", points, operators, values[:, order or slice(None)])


def _array(data: ArrayLike, name: str) -> Any:
    """Something with a shape, and not a copy if that can be avoided."""
    return data if isinstance(data, np.ndarray | Tensor) else as_tensor(data, name)


def _check_shape(block: _Block, m: int) -> None:
    shape, n, k = tuple(block.results.shape), len(block.X), len(block.operators)
    expected = (n, m, k) if block.name == "grad" else (n, m)
    if m and (shape == expected or (k == 1 and shape == (n, m))):
        return
    hint = ""
    if sorted(shape) == sorted(expected) or (block.name == "Y" and shape[-1:] == (n,)):
        hint = " It seems to be transposed."
    elif block.name == "grad" and shape[:2] == (n, m):
        hint = " Fill the columns that you lack with NaN."
    names = "(n, m, d)" if block.name == "grad" else "(n, m)"
    known = f"n = {n}" if block.name == "Y" and shape[:1] != (n,) else expected
    raise ValueError(f"{block.name} has shape {shape}; expected {names}, with {known}.{hint}")


def _blank(block: _Block, roles: Roles) -> Table:
    """With NaN for the rows that mean nothing, which are slopes along discrete columns."""
    values = block.X.new_tensor([torch.nan if roles.ignores(o) else 0 for o in block.operators])
    values = values.repeat(len(block.X), 1)
    return Table(block.X.detach().clone(), block.operators, values, values * torch.nan)


def _are_values(table: Table) -> bool:
    return table.operators[0].order == 0


def _observed(
    matrix: Tensor, wanted: Tensor, blocks: list[_Block], earlier: Fields | None
) -> tuple[Tensor, Tensor]:
    """Whether each row was observed, and whether each output is never given."""
    masked = torch.ones_like(matrix[0], dtype=torch.bool)
    gaps = torch.zeros_like(wanted, dtype=torch.long)
    for row, results in enumerate(matrix):
        gaps[row] = (missing := ~results.isfinite()).sum()
        masked &= missing | ~wanted[row]
    masked = earlier.centre.isnan() if earlier else masked
    seen = wanted & (gaps < len(masked))
    for row in (wanted & (gaps > 0)).nonzero()[:, 0].tolist():
        results = matrix[row]
        if len(bad := (results.isinf() | (results.isnan() & ~masked & seen[row])).nonzero()):
            places = [(b.name, i) for b in blocks for i in range(len(b.X)) for _ in b.operators]
            raise ValueError(
                f"{places[row][0]} is {results[bad[0, 0]]} at run {places[row][1]}, output "
                f"{int(bad[0, 0])}. Expected finite fields; a field that is missing must be NaN "
                "in every output, and an output that is missing must be NaN in every field."
            )
    return seen, masked


def _mean(matrix: Tensor, rows: Tensor) -> Tensor:
    """Of those `rows`. It is exact for a constant output."""
    if not len(numbers := rows.nonzero()[:, 0].tolist()):
        raise ValueError("Y has no run with results; expected some that are not NaN.")
    first = matrix[numbers[0]]
    return first + sum(matrix[row] - first for row in numbers) / len(numbers)
