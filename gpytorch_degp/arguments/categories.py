"""Columns of a frame that hold categories, and the codes that stand for their names."""

from typing import Any

import numpy as np

from .arrays import ArrayLike
from .labels import labels_of

CategoryNames = dict[Any, list[Any]]
"""For each categorical column, its names in the order of their codes; none if they are numbers."""


def categories_in(X: ArrayLike, declared: list[Any] | None = None) -> CategoryNames:
    """The columns that have pandas' categorical dtype, or hold words.

    Words that seldom repeat are more likely the names of the runs. If there is a list of `declared`
    columns, by name or number, those only count if they are in it.
    """
    found = {}
    for i, (name, column) in enumerate(X.items()) if labels_of(X).columns else ():
        if column.dtype.name == "category":
            names = list(column.cat.categories)
            found[name] = [] if all(map(_is_number, names)) else names
        elif column.dtype.kind in "OTU":
            names = list(column.dropna().unique())
            meant = declared is None or name in declared or i in declared
            if names and not any(map(_is_number, names)) and (meant or 2 * len(names) <= len(X)):
                found[name] = sorted(names, key=str)
    return found


def with_codes(X: ArrayLike, categories: CategoryNames) -> ArrayLike:
    """A frame, or one point's series, with a code in place of each name."""
    present = labels_of(X, one_point=True).columns or []
    for column, names in categories.items():
        if names and column in present:
            codes = codes_of(np.atleast_1d(X[column]).tolist(), column, names)
            X = X.copy() if X.ndim == 2 else X.astype(object)
            X[column] = codes if X.ndim == 2 else codes[0]
    return X


def codes_of(values: list[Any], column: Any, names: list[Any]) -> list[float]:
    """The place of each value in `names`. A number that is none of them is a code already."""
    if unknown := [value for value in values if value not in names and not _is_number(value)]:
        raise ValueError(
            f"Column {column!r} has {unknown[0]!r}, which is no category of the training data; "
            f"expected one of {names}."
        )
    return [float(names.index(value) if value in names else value) for value in values]


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except TypeError, ValueError:
        return False
    return True
