"""What each column of X holds: a number, a category's code, or a level of fidelity."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..arguments.categories import CategoryNames
from ..arguments.labels import Names, labels_of
from ..operators import Directional, Operator, Partial


@dataclass(frozen=True)
class Roles:
    """The discrete columns, by their numbers.

    Attributes:
        names: For each column of a frame that held text, the names that the codes stand for.
    """

    categorical: tuple[int, ...] = ()
    fidelity: int | None = None
    names: CategoryNames = field(default_factory=dict)

    @staticmethod
    def of(cat_dims: Any, fidelity_dim: Any, X: ArrayLike, d: int, found: CategoryNames) -> Roles:
        """From the constructor's arguments, and the categorical columns `found` in `X`."""
        columns = labels_of(X).columns
        fidelity = (
            None
            if fidelity_dim is None
            else column_number("fidelity_dim", fidelity_dim, columns, d)
        )
        categorical = {column_number("cat_dims", each, columns, d) for each in as_list(cat_dims)}
        if fidelity in categorical:
            raise ValueError(f"Column {fidelity} is in cat_dims and is fidelity_dim; expected one.")
        categorical |= {(columns or []).index(column) for column in found} - {fidelity}
        names = {column: own for column, own in found.items() if own}
        named = fidelity is not None and columns and columns[fidelity] in names
        if named and not getattr(X.dtypes.iloc[fidelity], "ordered", False):
            raise ValueError(
                "fidelity_dim holds names in no known order; expected numbers, or an ordered "
                "pandas Categorical that ends with the real thing."
            )
        return Roles(tuple(sorted(categorical)), fidelity, names)

    @property
    def axes(self) -> list[int]:
        return sorted([*self.categorical, *([] if self.fidelity is None else [self.fidelity])])

    def described(self, points: Tensor, columns: Names) -> dict[str, str]:
        """Lines for a model's summary."""

        def levels(axis: int) -> str:
            name = columns[axis] if columns else f"x{axis}"
            return f"{name} ({len(points[:, axis].unique())} levels)"

        lines = {"categories": ", ".join(map(levels, self.categorical))} if self.categorical else {}
        return lines | ({} if self.fidelity is None else {"fidelity": levels(self.fidelity)})

    def ignores(self, operator: Operator) -> bool:
        """Whether it is a partial along a discrete column. Other such derivatives are refused."""
        if isinstance(operator, Partial):
            return bool(set(operator.axes) & set(self.axes))
        rays = [ray for _, o, *_ in operator.terms if isinstance(o, Directional) for ray in o.rays]
        partials = [o for _, o, *_ in operator.terms if isinstance(o, Partial)]
        if any(ray[..., self.axes].any() for ray in rays) or any(map(self.ignores, partials)):
            raise ValueError(
                f"{operator} differentiates along one of the columns {self.axes}, which hold "
                "categories or a fidelity; expected rays that are zero there."
            )
        return False


def as_list(cat_dims: Any) -> list[Any]:
    """One column, several, or none."""
    cat_dims = cat_dims.tolist() if hasattr(cat_dims, "tolist") else cat_dims
    several = isinstance(cat_dims, Iterable) and not isinstance(cat_dims, str)
    return list(cat_dims) if several else [] if cat_dims is None else [cat_dims]


def column_number(argument: str, given: Any, columns: Names, d: int) -> int:
    """From the number or the name that was `given`."""
    if isinstance(given, Integral) and not isinstance(given, bool) and -d <= int(given) < d:
        return int(given) % d
    if columns and given in columns:
        return columns.index(given)
    expected = f"a column number below {d}" + (f", or one of {columns}" if columns else "")
    raise ValueError(f"{argument} has {given!r}; expected {expected}.")
