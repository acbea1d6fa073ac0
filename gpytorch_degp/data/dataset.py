"""All observations in one canonical form, whatever their order or spelling."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from ..operators import SUMS, Directional, Operator, Partial
from ..operators.calculus import partitions
from ..operators.rows import Rows, Slot, axis_rays
from ..operators.sums import Sums
from .tables import Table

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
    # Only if some rows are sums of operators. Those have no `directions` of their own.
    terms: Tensor | None = None  # (N, T, order): the directions of each term
    weights: Tensor | None = None  # (N, T); zero for rows that are no sums

    @staticmethod
    def from_tables(tables: Sequence[Table], tracked: bool = False) -> Dataset:
        """Drop what was not observed and exact repeats, and sort the rest.

        Args:
            tracked: Whether it is differentiable in the tables' numbers and coefficients.
        """
        data = Dataset.listed(tables, tracked)
        observed = data._take(~data.values.isnan())._with_canonical_rays()
        return observed._without_repeats()[0].select(None)

    @staticmethod
    def origins(tables: Sequence[Table]) -> tuple[Tensor, Tensor]:
        """Each row of `from_tables` is a `listed` one times a factor. Gives numbers and factors."""
        data = Dataset.listed(tables)
        observed = data._take(numbers := (~data.values.isnan()).nonzero()[:, 0])
        distinct, kept = observed._with_canonical_rays()._without_repeats()
        kept = kept[distinct.selection(distinct.point >= 0)]
        ones = replace(observed, values=torch.ones_like(observed.values))
        return numbers[kept], ones._with_canonical_rays().values[kept]

    @staticmethod
    def listed(tables: Sequence[Table], tracked: bool = False) -> Dataset:
        """Every entry, in the order given. A sum whose coefficients are all zero gets NaN."""
        with torch.set_grad_enabled(tracked):
            return Dataset._listed(tables)

    @staticmethod
    def _listed(tables: Sequence[Table]) -> Dataset:
        own_points = {id(table.X): table.X for table in tables}
        points, inverse = _distinct(list(own_points.values()))
        lengths = [len(X) for X in own_points.values()]
        point_of = dict(zip(own_points, inverse.split(lengths), strict=True))
        order = max(operator.order for table in tables for operator in table.operators)
        count = max(len(o.terms) * (o.group == SUMS) for table in tables for o in table.operators)

        rays = [points[:0]]
        point, directions, sums = [], [], []
        for table in tables:
            columns = [_directions(op, table.X, order, rays) for op in table.operators]
            directions.append(torch.stack(columns, 1).flatten(0, 1))
            point.append(point_of[id(table.X)].repeat_interleave(len(columns)))
            if count:
                parts = [_terms(op, table.X, count, order, rays) for op in table.operators]
                sums.append([torch.stack(p, 1).flatten(0, 1) for p in zip(*parts, strict=True)])
        values = torch.cat([table.values.flatten() for table in tables])
        variances = torch.cat([table.variances.flatten() for table in tables])
        data = Dataset(
            points, torch.cat(rays), torch.cat(point), torch.cat(directions), values, variances
        )
        if not count:
            return data
        terms, weights = map(torch.cat, zip(*sums, strict=True))
        data = replace(data, terms=terms, weights=weights)
        groups = [
            data.point.new_tensor([operator.group for operator in table.operators]).repeat(
                len(table.X)
            )
            for table in tables
        ]
        empty = (torch.cat(groups) == SUMS) & (data.orders != SUMS)
        return replace(data, values=values.masked_fill(empty, torch.nan))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def dim(self) -> int:
        return self.points.shape[-1]

    @cached_property
    def orders(self) -> Tensor:
        """Each row's order of derivative, or `SUMS`, `(N,)`."""
        return self.degrees if self.weights is None else self.degrees.where(self._is_plain, SUMS)

    @cached_property
    def degrees(self) -> Tensor:
        """As `orders`, but with the highest order of its terms for a sum."""
        own = (self.directions != NO_RAY).sum(-1)
        return own if self.terms is None else own + (self.terms != NO_RAY).sum(-1).amax(-1)

    @cached_property
    def value_part(self) -> Tensor:
        """Each row's operator applied to the constant 1, `(N,)`."""
        part = (self.orders == 0).to(self.values)
        if self.terms is None or self.weights is None:
            return part
        return part + (self.weights * (self.terms == NO_RAY).all(-1)).sum(-1)

    @cached_property
    def moved(self) -> Tensor:
        """Whether any row differentiates along each input, `(d,)`."""
        used = self.directions.flatten()
        used = (used if self.terms is None else torch.cat([used, self.terms.flatten()])).unique()
        along = torch.isin(torch.arange(self.dim, device=used.device), used)
        return along | self.rays[used[used >= self.dim] - self.dim].any(0)

    @property
    def tracked(self) -> list[Tensor]:
        """Those of the tensors in its covariance that need gradients."""
        return [
            each for each in (self.points, self.weights) if each is not None and each.requires_grad
        ]

    @property
    def has_sums(self) -> bool:
        return self.weights is not None

    @property
    def _is_plain(self) -> Tensor:
        assert self.weights is not None
        return ~self.weights.any(-1)

    @cached_property
    def _kinds(self) -> Tensor:
        """A label for each row, equal for equal sums and for all plain rows."""
        if self.terms is None or self.weights is None or not len(self):
            return torch.zeros_like(self.point)
        keys = torch.column_stack([self.terms.flatten(1), self.weights])
        return keys.unique(dim=0, return_inverse=True)[1]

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

    @cached_property
    def rows_by_point(self) -> Tensor:
        """The numbers of each point's rows, `(P, most)`, padded with −1."""
        return pad_by(*self.point.sort(stable=True))

    @cached_property
    def composable(self) -> Tensor:
        """Whether each row has the value and the lower derivatives that a warp of f needs."""
        complete = (self.value_rows >= 0) & (self.orders != SUMS)
        for order in range(2, self.max_order + 1):
            for part in {part for parts in partitions(order) for part in parts}:
                complete &= (self.orders != order) | (self.lower_rows(part) >= 0)
        return complete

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

    def to(self, device: torch.device) -> Dataset:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return Dataset(**{name: t.to(device) for name, t in parts.items() if t is not None})

    def gradients(self) -> Tensor:
        """The first partials, `(P, d)`, with NaN where there is none."""
        slopes, partial = torch.full_like(self.points, torch.nan), self.axes >= 0
        slopes[self.point[partial], self.axes[partial]] = self.values[partial]
        return slopes

    def measurements(self, places: Tensor) -> Tensor:
        """A label for each row, equal for the same operator in the same of `places`, `(N,)`."""
        labels = (places * (len(self) + 1) + self._kinds).unique(return_inverse=True)[1]
        for direction in self.directions.unbind(-1):
            keys = labels * (self.dim + len(self.rays) + 1) + direction + 1
            labels = keys.unique(return_inverse=True)[1]
        return labels

    def selection(self, mask: Tensor) -> Tensor:
        """The numbers of the rows in `mask`, in the order that `select` gives them."""
        rows = mask.nonzero()[:, 0]
        rows = rows[self.point[rows].argsort(stable=True)]
        return rows[_block_keys(self.point[rows], self.orders[rows]).argsort(stable=True)]

    def select(self, mask: Tensor | None) -> Dataset:
        """The rows in `mask` (all, for None), without the points that are left with none."""
        data = self._take(self.selection(self.point >= 0 if mask is None else mask))
        used, point = data.point.unique(return_inverse=True)
        order = int(data.degrees.max()) if len(data) else 0
        terms, weights = None, None
        if data.terms is not None and (data.orders == SUMS).any():
            terms, weights = data.terms[..., :order], data.weights
        directions = data.directions[:, :order]
        rows = point, directions, data.values, data.variances
        return Dataset(data.points[used], data.rays, *rows, terms, weights)

    def sample(
        self, max_rows: int, max_points: int | None = None, among: Tensor | None = None
    ) -> Tensor:
        """A mask of all the rows, or those `among`, at two or more seeded random points."""
        among = self.point >= 0 if among is None else among
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self.points), generator=generator, device="cpu").to(among.device)
        counts = self.point[among].bincount(minlength=len(order))[order]
        order, fitting = order[counts > 0], int((counts[counts > 0].cumsum(0) <= max_rows).sum())
        return among & torch.isin(self.point, order[: max(fitting, 2)][:max_points])

    def subset(self, max_rows: int, max_points: int | None = None) -> Dataset:
        """The rows of `sample`."""
        mask = self.sample(max_rows, max_points)
        return self if mask.all() else self.select(mask)

    def ray_lengths(self, unit: Tensor) -> Tensor:
        """Each row's product of ray lengths, `(N,)`, with inputs measured in `unit`, `(d,)`.

        For a sum, it is the norm of its `weights_in` that unit.
        """
        own = self._lengths(self.directions, unit)
        return (
            own.where(self._is_plain, self.weights_in(unit).norm(dim=-1)) if self.has_sums else own
        )

    def weights_in(self, unit: Tensor) -> Tensor:
        """The `weights`, for terms whose rays have length 1 with inputs measured in `unit`."""
        assert self.terms is not None and self.weights is not None
        return self.weights * self._lengths(self.terms, unit)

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
        X, order = self.points[self.point[cells[..., 0]]], int(self.degrees[cells].max())
        summed = self.orders[cells] == SUMS
        if self.terms is None or self.weights is None or not summed.any():
            return self._rows(X, self.directions[cells][..., :order])
        terms, weights = self.terms[cells], self.weights[cells]
        terms[..., 0, :] = terms[..., 0, :].maximum(self.directions[cells])
        weights[..., 0] += ~summed
        inner = self._rows(X, terms.flatten(-3, -2)[..., :order])
        return Sums(X, width=cells.shape[-1], inner=inner, weights=weights, summed=summed)

    def _rows(self, X: Tensor, directions: Tensor) -> Rows:
        if (directions == directions.flatten(0, -3)[0]).all():
            directions = directions.flatten(0, -3)[:1]
        slots = []
        for index in directions.unbind(-1):
            ray, custom, idle = axis_rays(index, self.points), index >= self.dim, index == NO_RAY
            ray[custom] = self.rays[index[custom] - self.dim]
            slots.append(Slot(ray, idle.to(ray) if idle.any() else None))
        return Rows(X, tuple(slots), directions.shape[-2])

    def _lengths(self, directions: Tensor, unit: Tensor) -> Tensor:
        lengths = torch.cat([1 / unit, (self.rays / unit).norm(dim=-1), unit.new_ones(1)])
        return lengths[directions].prod(-1)

    def _take(self, index: Tensor) -> Dataset:
        rows = (self.point, self.directions, self.values, self.variances)
        sums = (column[index] for column in (self.terms, self.weights) if column is not None)
        return Dataset(self.points, self.rays, *(column[index] for column in rows), *sums)

    def _with_canonical_rays(self) -> Dataset:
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
        sums = []
        if self.terms is not None and self.weights is not None:
            sums = [renamed[self.terms], self.weights * factors[self.terms].prod(-1)]
        results = self.values / factor, self.variances / factor**2
        return Dataset(self.points, rays, self.point, renamed[self.directions], *results, *sums)

    def _without_repeats(self) -> tuple[Dataset, Tensor]:
        """And the rows kept. An exact repeat says nothing new, unless it has a stated variance."""
        data = replace(self, directions=self.directions.sort(-1, descending=True).values)
        operators = *data.directions.unbind(-1), data._kinds
        keys = [data.variances.nan_to_num(-1), data.values, *operators, data.point]
        order = torch.arange(len(data), device=data.point.device)
        for key in keys:
            order = order[key[order].argsort(stable=True)]
        repeated = torch.zeros_like(order, dtype=torch.bool)
        repeated[1:] = torch.stack([key[order].diff() == 0 for key in keys]).all(0)
        kept = order[~repeated | (data.variances[order] > 0)]
        return data._take(kept), kept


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


def _distinct(tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The distinct points, and the number of each given one. Equal points share their gradient."""
    X = torch.cat(tables)
    points, inverse = X.detach().unique(dim=0, return_inverse=True)
    if not X.requires_grad:
        return points, inverse
    moves = torch.cat([X.new_full((len(each), 1), each.requires_grad) for each in tables])
    counts = torch.zeros_like(points).index_add(0, inverse, moves.expand_as(X)).clamp_min(1)
    return points.index_add(0, inverse, (X - X.detach()) / counts[inverse]), inverse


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


def _terms(
    operator: Operator, X: Tensor, count: int, order: int, rays: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The operator's `terms` and `weights` at each point, padded to `count`."""
    terms = torch.full((len(X), count, order), NO_RAY, device=X.device)
    weights = X.new_zeros(len(X), count)
    for i, term in enumerate(operator.terms if operator.group == SUMS else ()):
        terms[:, i], weights[:, i] = _directions(term.operator, X, order, rays), term.coefficient(X)
    return terms, weights
