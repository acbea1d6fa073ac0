"""All observations in one canonical form, whatever their order or spelling."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from .observations import Table
from .operators import Directional, Operator, Partial
from .rows import Rows, Slot, axis_rays

NO_RAY = -1
SINGLE_BLOCK_ROWS = 256  # below this, padding costs less than a second block


@dataclass(frozen=True, eq=False)
class Dataset:
    """N observations at P distinct points. Rows are in the order of `blocks`."""

    points: Tensor  # (P, d), sorted
    rays: Tensor  # (R, d): the distinct rays that are not along an axis
    point: Tensor  # (N,): each row's point
    directions: Tensor  # (N, order): an axis, d + a row of `rays`, or NO_RAY (these come last)
    values: Tensor  # (N,)
    variances: Tensor  # (N,); NaN if not stated

    @staticmethod
    def from_tables(tables: Sequence[Table]) -> "Dataset":
        """Drop what was not observed and exact repeats, and sort the rest."""
        own_points = {id(table.X): table.X.detach() for table in tables}
        points, inverse = torch.cat(list(own_points.values())).unique(dim=0, return_inverse=True)
        lengths = [len(X) for X in own_points.values()]
        point_of = dict(zip(own_points, inverse.split(lengths), strict=True))
        order = max(operator.order for table in tables for operator in table.operators)

        rays = [points[:0]]
        point, directions = [], []
        for table in tables:
            columns = [_directions(op, table.X, order, rays) for op in table.operators]
            directions.append(torch.stack(columns, 1).flatten(0, 1))
            point.append(point_of[id(table.X)].repeat_interleave(len(columns)))
        values = torch.cat([table.values.detach().flatten() for table in tables])
        variances = torch.cat([table.variances.detach().flatten() for table in tables])
        data = Dataset(
            points, torch.cat(rays), torch.cat(point), torch.cat(directions), values, variances
        )
        return data._take(~values.isnan())._with_canonical_rays()._without_repeats().select(None)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def dim(self) -> int:
        return self.points.shape[-1]

    @cached_property
    def orders(self) -> Tensor:
        """Each row's order of derivative, `(N,)`."""
        return (self.directions != NO_RAY).sum(-1)

    @cached_property
    def axes(self) -> Tensor:
        """The input of each row that is a first partial, and −1 for the other rows, `(N,)`."""
        first = self.directions[:, 0] if self.max_order else self.orders
        return torch.where((self.orders == 1) & (first < self.dim), first, -1)

    @cached_property
    def valued_points(self) -> int:
        """How many points have a value."""
        return len(self.point[self.orders == 0].unique())

    @cached_property
    def value_rows(self) -> Tensor:
        """For each row, the number of the value at its point, or −1; a value has its own."""
        rows, is_value = torch.arange(len(self), device=self.point.device), self.orders == 0
        first = torch.full_like(self.points[:, 0], -1, dtype=torch.long).scatter_reduce(
            0, self.point[is_value], rows[is_value], "amin", include_self=False
        )
        return torch.where(is_value, rows, first[self.point])

    def lower_rows(self, slots: tuple[int, ...]) -> Tensor:
        """For each row, the number of the one at its point along just its rays `slots`, or −1."""
        if slots not in (known := self.__dict__.setdefault("_lower_rows", {})):
            wanted = torch.full_like(self.directions, NO_RAY)
            wanted[:, : len(slots)] = self.directions[:, list(slots)]
            keys = (torch.column_stack([self.point, rays]) for rays in (wanted, self.directions))
            known[slots] = find_rows(*keys)
        return known[slots]

    @property
    def max_order(self) -> int:
        return self.directions.shape[-1]

    @cached_property
    def blocks(self) -> list[Rows]:
        """The rows as a few tables of points × operators; mostly just one."""
        cells = self.cells(torch.arange(len(self), device=self.point.device))
        blocks = [replace(self.rows(c), present=None if (c >= 0).all() else c >= 0) for c in cells]
        return blocks or [Rows(self.points[:0])]

    def to(self, device: torch.device) -> "Dataset":
        return Dataset(*(getattr(self, field.name).to(device) for field in fields(self)))

    def gradients(self) -> Tensor:
        """The first partials, `(P, d)`, with NaN where there is none."""
        slopes, partial = torch.full_like(self.points, torch.nan), self.axes >= 0
        slopes[self.point[partial], self.axes[partial]] = self.values[partial]
        return slopes

    def measurements(self, places: Tensor) -> Tensor:
        """A label for each row, equal for the same operator in the same of `places`, `(N,)`."""
        labels = places
        for direction in self.directions.unbind(-1):
            keys = labels * (self.dim + len(self.rays) + 1) + direction + 1
            labels = keys.unique(return_inverse=True)[1]
        return labels

    def selection(self, mask: Tensor) -> Tensor:
        """The numbers of the rows in `mask`, in the order that `select` gives them."""
        rows = mask.nonzero()[:, 0]
        rows = rows[self.point[rows].argsort(stable=True)]
        return rows[_block_keys(self.point[rows], self.orders[rows]).argsort(stable=True)]

    def select(self, mask: Tensor | None) -> "Dataset":
        """The rows in `mask` (all, for None), without the points that are left with none."""
        data = self._take(self.selection(self.point >= 0 if mask is None else mask))
        used, point = data.point.unique(return_inverse=True)
        order = int(data.orders.max()) if len(data) else 0
        return replace(
            data, points=data.points[used], point=point, directions=data.directions[:, :order]
        )

    def sample(self, max_rows: int, max_points: int | None = None) -> Tensor:
        """A mask of all the rows at a repeatable random choice of two or more points."""
        device = self.point.device
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self.points), generator=generator, device="cpu").to(device)
        fitting = int((self.point.bincount()[order].cumsum(0) <= max_rows).sum())
        return torch.isin(self.point, order[: max(fitting, 2)][:max_points])

    def subset(self, max_rows: int, max_points: int | None = None) -> "Dataset":
        """The rows of `sample`."""
        mask = self.sample(max_rows, max_points)
        return self if mask.all() else self.select(mask)

    def ray_lengths(self, unit: Tensor) -> Tensor:
        """Each row's product of ray lengths, `(N,)`, with inputs measured in `unit`, `(d,)`."""
        lengths = torch.cat([1 / unit, (self.rays / unit).norm(dim=-1), unit.new_ones(1)])
        return lengths[self.directions].prod(-1)

    def cells(self, subset: Tensor) -> list[Tensor]:
        """Row numbers `subset` as tables, points × operators, padded with −1.

        Points with about as many rows, and the same highest order, share a table.
        """
        subset = subset[self.point[subset].argsort(stable=True)]
        keys = _block_keys(self.point[subset], self.orders[subset])
        return [
            pad_by(self.point[subset[keys == key]], subset[keys == key]) for key in keys.unique()
        ]

    def rows(self, cells: Tensor) -> Rows:
        """The operators at a table of row numbers, `(..., n, k)`. Padding repeats a real row."""
        real = cells.flatten(0, -2)[(cells[..., 0] >= 0).flatten()]
        first = cells[..., :1]
        cells = torch.where(cells >= 0, cells, torch.where(first >= 0, first, real[0]))
        cells = torch.where(cells >= 0, cells, real[0, 0])
        directions = self.directions[cells]
        if (directions == directions.flatten(0, -3)[0]).all():
            directions = directions.flatten(0, -3)[:1]
        slots = []
        for index in directions.unbind(-1)[: int(self.orders[cells].max())]:
            ray, custom, idle = axis_rays(index, self.points), index >= self.dim, index == NO_RAY
            ray[custom] = self.rays[index[custom] - self.dim]
            slots.append(Slot(ray, idle.to(ray) if idle.any() else None))
        return Rows(self.points[self.point[cells[..., 0]]], tuple(slots), cells.shape[-1])

    def _take(self, index: Tensor) -> "Dataset":
        rows = (self.point, self.directions, self.values, self.variances)
        return Dataset(self.points, self.rays, *(column[index] for column in rows))

    def _with_canonical_rays(self) -> "Dataset":
        """Merge equal rays, and spell a ray along an axis as that axis."""
        if not len(self.rays):
            return self
        rays, inverse = self.rays.unique(dim=0, return_inverse=True)
        on_axis = (self.rays != 0).sum(-1) == 1
        axes = torch.arange(self.dim, device=rays.device)
        renamed = torch.where(on_axis, self.rays.abs().argmax(-1), self.dim + inverse)
        renamed = torch.cat([axes, renamed, axes.new_tensor([NO_RAY])])
        factors = torch.where(on_axis, self.rays.sum(-1), 1)
        factors = torch.cat([rays.new_ones(self.dim), factors, rays.new_ones(1)])
        factor = factors[self.directions].prod(-1)
        directions = renamed[self.directions]
        return Dataset(
            self.points,
            rays,
            self.point,
            directions,
            self.values / factor,
            self.variances / factor**2,
        )

    def _without_repeats(self) -> "Dataset":
        """A result that is repeated exactly says nothing new, unless it has a stated variance."""
        data = replace(self, directions=self.directions.sort(-1, descending=True).values)
        keys = [data.variances.nan_to_num(-1), data.values, *data.directions.unbind(-1), data.point]
        order = torch.arange(len(data), device=data.point.device)
        for key in keys:
            order = order[key[order].argsort(stable=True)]
        repeated = torch.zeros_like(order, dtype=torch.bool)
        repeated[1:] = torch.stack([key[order].diff() == 0 for key in keys]).all(0)
        return data._take(order[~repeated | (data.variances[order] > 0)])


def pad_by(labels: Tensor, items: Tensor) -> Tensor:
    """`items` as a table with one line per label, padded with −1. `labels` must be sorted."""
    _, line, counts = labels.unique_consecutive(return_inverse=True, return_counts=True)
    position = torch.arange(len(labels), device=labels.device) - (counts.cumsum(0) - counts)[line]
    table = items.new_full((len(counts), int(counts.max()), *items.shape[1:]), -1)
    table[line, position] = items
    return table


def find_rows(X: Tensor, among: Tensor) -> Tensor:
    """For each row of `X`, the number of the first equal row of `among`, or −1."""
    label = torch.cat([among, X]).unique(dim=0, return_inverse=True)[1]
    numbers = torch.arange(len(among), device=X.device)
    first = torch.full_like(label, -1)
    first.scatter_reduce_(0, label[: len(among)], numbers, "amin", include_self=False)
    return first[label[len(among) :]]


def _block_keys(point: Tensor, orders: Tensor) -> Tensor:
    _, point, counts = point.unique(return_inverse=True, return_counts=True)
    if not len(point) or len(counts) * counts.max() <= SINGLE_BLOCK_ROWS:
        return torch.zeros_like(point)
    highest = torch.zeros_like(counts).scatter_reduce(0, point, orders, "amax")
    halvings = (counts.max() / counts).log2().long()
    return (64 * highest + halvings)[point]


def _directions(operator: Operator, X: Tensor, order: int, rays: list[Tensor]) -> Tensor:
    """The operator's `directions` at each point, `(n, order)`. Its own rays join `rays`."""
    n, d = X.shape
    directions = torch.full((n, order), NO_RAY, device=X.device)
    if isinstance(operator, Partial):
        directions[:, : operator.order] = directions.new_tensor(operator.axes)
    elif isinstance(operator, Directional):
        for i, ray in enumerate(operator.rays):
            start = d + sum(map(len, rays))
            rays.append(ray.detach().to(X).reshape(-1, d))
            directions[:, i] = start + torch.arange(len(rays[-1]), device=X.device)
    return directions
